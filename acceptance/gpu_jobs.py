"""Each library as it is set up for GPUs: bfloat16, activation checkpointing, a fused optimizer, and DDP or FSDP2."""

import hashlib
import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint as recomputed
from torch.utils.data import DataLoader

from flytekitplugins_elastic import ElasticSampler, checkpoint, resumable

DEVICE = os.environ.get("GPU_TEST_DEVICE", "cuda")
"""With "cpu", the libraries still take the branches that they take for GPUs, as far as a CPU can follow."""
IS_CUDA = DEVICE == "cuda"
STEPS, LAST_STEP_BEFORE_THE_KILL, BATCH, WORDS = 8, 5, 2, 64


def die_once() -> None:
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def join() -> torch.device:
    device = torch.device(DEVICE, int(os.environ["LOCAL_RANK"])) if IS_CUDA else torch.device(DEVICE)
    if IS_CUDA:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if IS_CUDA else "gloo")
    return device


def take_the_branches_of_gpus() -> None:
    """On a CPU, Accelerate ignores FSDP, and no library gives DDP `device_ids`."""
    from accelerate import DistributedType, PartialState

    make_ddp, make_state = nn.parallel.DistributedDataParallel.__init__, PartialState.__init__

    def ddp(self, module, device_ids=None, output_device=None, **options):
        make_ddp(self, module, **options)
        self.device_ids = [0]  # Its constructor refuses them for a CPU, and its forward pass does not.

    def state(self, *args, **options):
        make_state(self, *args, **options)
        self.distributed_type = DistributedType.MULTI_GPU

    nn.parallel.DistributedDataParallel.__init__, PartialState.__init__ = ddp, state


class Fault:
    """It is told of each step as that begins."""

    def __init__(self, dies: bool, waits_for: str = "") -> None:
        self.dies, self.waits_for, self.first_step = dies, waits_for, None

    def __call__(self, step: int) -> None:
        self.first_step = step if self.first_step is None else self.first_step
        if self.dies and step > LAST_STEP_BEFORE_THE_KILL:
            while self.waits_for and not os.path.exists(self.waits_for):
                time.sleep(0.05)
            die_once()


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64))

    def forward(self, hidden):
        return hidden + recomputed(super().forward, hidden, use_reentrant=False)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.blocks, self.head = nn.Embedding(WORDS, 64), nn.Sequential(Block(), Block()), nn.Linear(64, 64)

    def forward(self, rows):
        return nn.functional.cross_entropy(self.head(self.blocks(self.words(rows))).flatten(0, 1), rows.flatten())

    def shard(self, mesh) -> None:
        for module in (*self.blocks, self):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def fused(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 0.01, fused=True)


def rows() -> torch.Tensor:
    return torch.randint(WORDS, (STEPS * BATCH * int(os.environ["WORLD_SIZE"]), 16))


def loader() -> DataLoader:
    return DataLoader(rows(), BATCH, shuffle=True, pin_memory=IS_CUDA)


def digest(model: nn.Module) -> str:
    tensors = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values())
    return hashlib.sha256(b"".join(each.float().cpu().numpy().tobytes() for each in tensors)).hexdigest()


def with_transformers(fault: Fault, is_sharded: bool) -> str:
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            fault(state.global_step)

    transformers.set_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    shape = transformers.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0, attn_implementation="eager")
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            bf16=True,
            activation_checkpointing=True,
            optim="adamw_torch_fused",
            fsdp=is_sharded or None,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not IS_CUDA,
        )
        model, data = transformers.GPT2LMHeadModel(shape), [{"input_ids": row, "labels": row} for row in rows()]
        resumable(transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Callback()])).train()
    assert hasattr(model, "reshard") == is_sharded
    return digest(model)


def with_lightning(fault: Fault, is_sharded: bool) -> str:
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.network = Network()
            if is_sharded:
                self.network.shard(self.device_mesh["data_parallel"])

        def training_step(self, batch):
            fault(self.global_step)
            return self.network(batch)

        def configure_optimizers(self):
            return fused(self)

        def on_train_end(self):
            self.digest = digest(self)  # Lightning then moves the weights to the CPU, where NCCL cannot gather them.

    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        strategy=ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1) if is_sharded else "auto",
        precision="bf16-mixed",
        max_epochs=1,
        barebones=True,
    )
    resumable(trainer).fit(module := Module(), loader())
    return module.digest


def with_accelerate(fault: Fault, is_sharded: bool) -> str:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    torch.manual_seed(0)
    sharding = FullyShardedDataParallelPlugin(fsdp_version=2) if is_sharded else None
    accelerator, model = Accelerator(mixed_precision="bf16", cpu=not IS_CUDA, fsdp_plugin=sharding), Network()
    model, optimizer, batches = accelerator.prepare(model, fused(model), loader())
    assert hasattr(model, "reshard") == is_sharded
    return own_loop(fault, {"run": resumable(accelerator)}, model, optimizer, batches, accelerator.backward)


def with_fabric(fault: Fault, is_sharded: bool) -> str:
    import lightning

    torch.manual_seed(0)
    fabric = lightning.Fabric(accelerator=DEVICE, devices=int(os.environ["WORLD_SIZE"]), precision="bf16-mixed")
    fabric.launch()
    model = fabric.setup_module(Network())
    optimizer, batches = fabric.setup_optimizers(fused(model)), fabric.setup_dataloaders(loader())
    return own_loop(fault, {"run": resumable(fabric)}, model, optimizer, batches, fabric.backward)


def with_torch(fault: Fault, is_sharded: bool) -> str:
    device = join()
    torch.manual_seed(0)
    model, sampler = Network().to(device), ElasticSampler(data := rows())
    model.shard(dist.init_device_mesh(DEVICE, (dist.get_world_size(),)))

    def batches():
        for batch in DataLoader(data, BATCH, sampler=sampler):
            sampler.advance(len(batch))
            torch.manual_seed(sampler.state_dict()["done"])  # For dropout.
            yield batch.to(device)

    state = {"model": model, "optimizer": fused(model), "sampler": sampler}
    return own_loop(fault, state, model, state["optimizer"], batches(), torch.Tensor.backward)


def own_loop(fault, state, model, optimizer, batches, backward) -> str:
    state["step"] = 0
    checkpoint.load(into=state)
    for step, batch in enumerate(batches, state["step"]):
        fault(step)
        backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
        checkpoint.save(state | {"step": step + 1}, step=step)
    return digest(model)


JOBS = {
    "Transformers, DDP": with_transformers,
    "Transformers, FSDP2": with_transformers,
    "Lightning, DDP": with_lightning,
    "Lightning, FSDP2": with_lightning,
    "Accelerate, DDP": with_accelerate,
    "Accelerate, FSDP2": with_accelerate,
    "Fabric, DDP": with_fabric,
    "torch, FSDP2": with_torch,
}


def train(name: str, dies: bool, waits_for: str = "") -> tuple[str, int]:
    """Gives a digest of the weights, and the step at which the last round began. The kill may wait for a file."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    if not IS_CUDA:
        take_the_branches_of_gpus()
    return JOBS[name](fault := Fault(dies, waits_for), name.endswith("FSDP2")), fault.first_step
