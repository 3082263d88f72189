"""Training under each library, with dropout, shuffling, random loading and accumulation. `strike` sees each batch."""

import hashlib
import json
import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from flytekit import task
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from flytekitplugins_elastic import Elastic, checkpoint, resumable

BATCH, ACCUMULATION = 2, 2


class Tokens(Dataset):
    """The first token of a sample is its index."""

    def __init__(self, size, is_random=True):
        self.size, self.is_random = size, is_random

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        index = range(self.size)[index]
        rest = torch.randint(100, (3,)) if self.is_random else torch.arange(3) + index % 7
        tokens = torch.cat([torch.tensor([index]), rest])
        return {"input_ids": tokens, "labels": tokens}


class Stream(IterableDataset):
    def __init__(self, size):
        self.tokens = Tokens(size)

    def __iter__(self):
        return (self.tokens[index] for index in range(len(self.tokens)))


def dataset(size, data):
    if data.startswith("datasets"):
        from streamed import tokens

        return tokens(size, is_split="split" in data)
    return Stream(size) if data == "stream" else Tokens(size, is_random=data != "workers")


def loader_of(size, data):
    options = {
        "stream": {},
        "datasets": {},
        "datasets, split": {"num_workers": 2},
        "workers": {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        "unordered": {"num_workers": 2, "in_order": False},
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    }
    return DataLoader(dataset(size, data), BATCH, **options.get(data, {"shuffle": True}))


def network(n=64):
    layers = nn.Embedding(100, n), nn.Flatten(), nn.Linear(4 * n, 2 * n), nn.BatchNorm1d(2 * n), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(2 * n, 100))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"][:, 0])


def digest(model):
    tensors = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values())
    return hashlib.sha256(b"".join(tensor.double().numpy().tobytes() for tensor in tensors)).hexdigest()


def gpt2(folder):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100, n_positions=8, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def with_transformers(prepare, strike, base, size=20, data="plain", variant="", start_from=None, **arguments):
    import transformers

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            strike(self.state.global_step, inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    def distance(_):
        return {"distance": abs(trainer.state.global_step - 2)}

    transformers.set_seed(0)
    sharding = (
        {"fsdp_size": int(os.environ["WORLD_SIZE"]), "fsdp_plan": {"transformer.h.*": "free_full_weight"}}
        if variant == "FSDP2"
        else None
    )
    model = transformers.GPT2LMHeadModel.from_pretrained(base, distributed_config=sharding).train()
    if variant == "PEFT":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
    defaults = {
        "output_dir": tempfile.mkdtemp(dir=base),
        "num_train_epochs": 2,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(**defaults | arguments)
    trainer = Trainer(model, args, train_dataset=dataset(size, data), eval_dataset=Tokens(4), compute_metrics=distance)
    output = prepare(trainer).train(start_from)
    logs = [(entry["step"], entry["epoch"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    return {"weights": digest(model), "steps": output.global_step, "loss": output.training_loss, "logs": logs}


def with_lightning(prepare, strike, size=20, data="plain", variant="", start_from=None, **arguments):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.validations = network(2 if variant == "small" else 64), 0

        def configure_model(self):
            if variant == "FSDP2":
                torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            batch = batch[0] if data == "two" else batch
            strike(self.global_step, batch["input_ids"][:, 0].tolist())
            loss = loss_of(self.network, batch)
            self.log("loss", loss, on_epoch=True, on_step=False, batch_size=BATCH, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.validations += not self.trainer.sanity_checking
            self.log("held_out", loss_of(self.network, batch), batch_size=BATCH, sync_dist=True)

        def on_save_checkpoint(self, saved):
            saved["validations"] = self.validations

        def on_load_checkpoint(self, saved):
            self.validations = saved["validations"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
            decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
            return [optimizer], [{"scheduler": plateau, "monitor": "loss"}, {"scheduler": decay, "interval": "step"}]

    lightning.seed_everything(0, verbose=False)
    module = Module()
    defaults = {
        "accelerator": "cpu",
        "strategy": ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1) if variant == "FSDP2" else "auto",
        "max_epochs": 3,
        "accumulate_grad_batches": ACCUMULATION,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(**defaults | arguments)
    loader = [loader_of(size, data), loader_of(6, data)] if data == "two" else loader_of(size, data)
    prepare(trainer).fit(module, loader, DataLoader(Tokens(4), BATCH), ckpt_path=start_from)
    best = [scheduler.scheduler.state_dict().get("best") for scheduler in trainer.lr_scheduler_configs]
    return {"weights": digest(module), "steps": trainer.global_step, "validations": module.validations, "best": best}


def with_own_loop(strike, library, size=20, data="plain", saves="steps"):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    if library == "accelerate":
        import accelerate

        runner = accelerate.Accelerator(cpu=True)
        model, optimizer, loader, schedule = runner.prepare(model, optimizer, loader_of(size, data), schedule)
        state = {"run": resumable(runner)}
    else:
        import lightning

        workers, nodes = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"))
        runner = lightning.Fabric(accelerator="cpu", devices=workers, num_nodes=nodes)
        runner.launch()
        model, optimizer = runner.setup(model, optimizer)
        state = {"run": resumable(runner), "schedule": schedule}
        loader = runner.setup_dataloaders(loader_of(size, data))
    state |= {"epoch": 0, "step": 0}
    checkpoint.load(into=state)
    step = state["step"]
    for epoch in range(state["epoch"], 3):
        for batch in loader:
            strike(step, batch["input_ids"][:, 0].tolist())
            runner.backward(loss_of(model, batch))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            step += 1
            if saves == "steps":
                checkpoint.save(state | {"epoch": epoch, "step": step}, step=step)
        if saves == "epochs":
            checkpoint.save(state | {"epoch": epoch + 1, "step": step}, step=step)
    return {"weights": digest(model), "steps": step}


@task(task_config=Elastic())
def train(folder: str, library: str, options: str = "{}") -> str:
    """A file `STEP-RANK-worker` or `-node` scripts one kill, and `hold-STEP` keeps the job from going further."""
    here, rank, settings = Path(folder), os.environ["RANK"], json.loads(options)
    pause, prepare = (
        settings.pop("pause", 0),
        partial(resumable, **{name: settings.pop(name) for name in settings.keys() & {"hold_batch", "every"}}),
    )

    def strike(step, samples):
        while (here / f"hold-{step}").exists():
            (here / f"held-{step}-{rank}").touch()
            time.sleep(0.02)
        for fault in here.glob(f"{step}-{rank}-*"):
            fault.unlink()
            os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]) if "node" in fault.name else os.getpid(), signal.SIGKILL)
            time.sleep(1000)
        with open(here / "batches", "a") as log:
            print(json.dumps([step, int(os.environ["WORLD_SIZE"]), int(rank), samples]), file=log)
        time.sleep(pause)

    if library == "transformers":
        return json.dumps(with_transformers(prepare, strike, **settings))
    if library == "lightning":
        return json.dumps(with_lightning(prepare, strike, **settings))
    return json.dumps(with_own_loop(strike, library, **settings))


def batches_taken(folder):
    """Each as its step, world size, rank and samples."""
    return [json.loads(line) for line in (folder / "batches").read_text().splitlines()]
