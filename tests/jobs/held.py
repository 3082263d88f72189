"""Training that must not depend on the number of nodes: no dropout, samples of uneven length, a short last step."""

import importlib
import json
import os
import signal
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import task
from torch import nn
from torch.distributed import get_world_size
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from flytekitplugins_elastic import Elastic, ElasticSampler, checkpoint, resumable

SIZE = 27
"""On three ranks, with micro-batches of 2, that is five batches. The last is padded or short, and alone in its step."""


class StoppedError(Exception):
    pass


class Tokens(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        tokens = (torch.arange(6) * (range(SIZE)[index] + 1) + index) % 50
        return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(6) > 1 + index % 5, -100)}


class Stream(IterableDataset):
    def __iter__(self):
        return (Tokens()[index] for index in range(SIZE))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 50))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def weights_of(model):
    tensors = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in tensors]).tolist()


def with_transformers(prepare, at_step, variant="", **arguments):
    import transformers
    from accelerate import PartialState

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            at_step(state.global_step)

    class MeanLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    class OwnLoss(transformers.Trainer):
        """It scales as the Trainer does, and asks for the number of ranks in a different way in each step."""

        def compute_loss(self, model, inputs, num_items_in_batch):
            ways = get_world_size, lambda: PartialState().num_processes, lambda: training_arguments.world_size
            ranks = ways[self.state.global_step % 3]()
            if variant == "exchanges":
                dist.all_reduce(num_items_in_batch := inputs["labels"].ne(-100).sum())
            return model(**inputs, num_items_in_batch=num_items_in_batch).loss * ranks

    transformers.set_seed(0)
    # Two ranks and three divide these. With uneven shards, plain FSDP2 here gives other gradients than DDP does.
    sizes = {"vocab_size": 54, "n_positions": 6, "n_embd": 12, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model, folder = transformers.GPT2LMHeadModel(config), tempfile.mkdtemp(dir=".")
    if variant == "FSDP2":
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        model.generation_config.save_pretrained(folder)
        plan = {"fsdp_size": int(os.environ["WORLD_SIZE"]), "fsdp_plan": {"transformer.h.*": "free_full_weight"}}
        model = type(model).from_pretrained(folder, config=config, distributed_config=plan).train()
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",  # Adam would hide a gradient of the wrong size, and so would clipping.
        "max_grad_norm": 0,
        "learning_rate": 0.1,
        "logging_steps": 2,
        "include_num_input_tokens_seen": "all",
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    if variant == "SFT":
        trainer = fine_tuner(model, folder, defaults | arguments)
    else:
        kind = {"mean": MeanLoss, "own loss": OwnLoss, "exchanges": OwnLoss}.get(variant, transformers.Trainer)
        training_arguments = transformers.TrainingArguments(folder, **defaults | arguments)
        trainer = kind(model, training_arguments, train_dataset=Stream() if variant == "stream" else Tokens())
        if kind is OwnLoss and not dist.is_initialized():  # On a single CPU, Accelerate makes no group.
            dist.init_process_group("gloo")
    trainer.add_callback(Watch)
    prepare(trainer).train()
    keys = "step", "epoch", "loss", "learning_rate", "num_input_tokens_seen"
    logs = [entry[key] for entry in trainer.state.log_history if "loss" in entry for key in keys]
    logs += [entry["num_tokens"] for entry in trainer.state.log_history if "num_tokens" in entry]
    return {"weights": weights_of(model), "steps": trainer.state.global_step, "logs": logs}


def fine_tuner(model, folder, arguments):
    """TRL's, which gathers its metrics from all ranks in every pass."""
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    rows = [{"input_ids": Tokens()[index]["input_ids"][: 2 + index % 5].tolist()} for index in range(SIZE)]
    args = trl.SFTConfig(folder, **arguments | {"bf16": False, "include_num_input_tokens_seen": "non_padding"})
    return trl.SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)


def with_lightning(prepare, at_step, variant="", loader=None, **arguments):
    import torchmetrics

    lightning = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.automatic_optimization = network(), variant != "manual"
            self.sum, self.all = torchmetrics.SumMetric(), torchmetrics.CatMetric()

        def configure_model(self):
            if variant == "FSDP2":
                torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def on_train_batch_start(self, batch, batch_idx):
            if variant == "mixes":
                batch["input_ids"].add_(1)

        def training_step(self, batch, batch_idx):
            loss = loss_of(self.network, batch) * (1 + batch_idx // self.trainer.accumulate_grad_batches)
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=batch["labels"].numel())
            tokens = batch["labels"].ne(-100).sum().float()
            if variant == "exchanges":
                loss = loss * tokens / self.all_gather(tokens).sum()
            self.log("tokens", tokens, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="sum")
            self.sum(tokens)
            self.all.update(tokens)
            return loss * (self.trainer.world_size if variant == "exchanges" or batch_idx % 2 else get_world_size()) / 3

        def on_before_optimizer_step(self, optimizer):
            at_step(self.global_step)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    lightning.seed_everything(0, verbose=False)
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if variant == "FSDP2":
        defaults["strategy"] = lightning.strategies.ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)
    if variant == "scheduled":
        defaults["callbacks"] = [lightning.callbacks.GradientAccumulationScheduler({0: 2, 1: 3})]
    else:
        defaults["accumulate_grad_batches"] = 1 if variant == "manual" else 2
    order = {"sampler": WeightedRandomSampler(range(1, SIZE + 1), SIZE)} if variant == "weighted" else {"shuffle": True}
    data = DataLoader(Stream(), 2) if variant == "stream" else DataLoader(Tokens(), 2, **order | (loader or {}))
    trainer, module = lightning.Trainer(**defaults | arguments), Module()
    prepare(trainer).fit(module, [data, data] if variant == "two" else data)
    logs = [trainer.callback_metrics[name].item() for name in ("loss", "tokens")]
    logs += [module.sum.compute().item(), module.all.compute().sum().item()]
    return {"weights": weights_of(module), "steps": trainer.global_step, "logs": logs}


def with_own_loop(_, at_step, variant="", **options):
    model, state = network(), {"step": 0}
    optimizer, backward = torch.optim.SGD(model.parameters(), 0.1), torch.Tensor.backward
    if variant == "accelerate":
        import accelerate

        runner = accelerate.Accelerator(cpu=True)
        model, optimizer = runner.prepare(model, optimizer)
    elif variant == "fabric":
        import lightning

        runner = lightning.Fabric(accelerator="cpu", strategy="ddp", num_nodes=int(os.environ["GROUP_WORLD_SIZE"]))
        runner.launch()
        model, optimizer = runner.setup(model, optimizer)
    else:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        state |= {"model": model, "optimizer": optimizer}
    if variant:
        state["run"], backward = resumable(runner), runner.backward
    sampler = state["sampler"] = ElasticSampler(Tokens(), global_batch=10)
    loader = DataLoader(Tokens(), batch_sampler=sampler, **options)
    checkpoint.load(into=state)
    for epoch in range(sampler.epoch, 2):
        sampler.set_epoch(epoch)
        for step in sampler.steps(loader):
            for batch, weight in step:
                backward(loss_of(model, batch) * weight)
            at_step(state["step"])
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            checkpoint.save(state, step=state["step"])
    return {"weights": weights_of(model), "steps": state["step"], "logs": []}


@task(task_config=Elastic(), enable_deck=True)
def train(folder: str, library: str, options: str, nodes: int, stop_at: int) -> str:
    """It fails in the step `stop_at`, so that another job can go on with it."""
    if int(os.environ["GROUP_WORLD_SIZE"]) < nodes:
        signal.pause()  # Until the others join.
    settings = json.loads(options)
    hold_batch = settings.pop("hold_batch", True)
    os.chdir(Path(folder))
    torch.set_num_threads(1)

    def at_step(step):
        if step == stop_at:
            if dist.is_initialized():
                dist.barrier()
            raise StoppedError

    run = {"transformers": with_transformers, "lightning": with_lightning, "own": with_own_loop}[library]
    return json.dumps(run(lambda trainer: resumable(trainer, every=1, hold_batch=hold_batch), at_step, **settings))
