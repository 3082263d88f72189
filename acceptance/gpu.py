"""Checks the CUDA and NCCL paths with one worker for each GPU, and prints one line for each. See `make gpu-test`."""

import argparse
import dataclasses
import logging
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic, checkpoint, log_metrics, resumable

from . import gpu_jobs
from .gpu_jobs import DEVICE, IS_CUDA, die_once, join

CONFIG = Elastic(nproc_per_node="gpu" if IS_CUDA else 3, max_restarts=1, preload=["transformers.trainer"])
WITH_STANDBYS = "Transformers, DDP", "Lightning, DDP", "torch, FSDP2"
PINNED_COPY_ON_AN_H100 = 0.079


def used_mib() -> int:
    """Asked from outside, so that asking makes no context."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(command).split())) if IS_CUDA else 0


@task(task_config=CONFIG)
def train_ddp(start: torch.Tensor, dies: bool) -> tuple[float, float]:
    """Gives a sum over the weights, and the seconds that a restart took."""
    assert start.device.type == "cpu", f"the input arrived on {start.device}"
    device = join()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    ballast = torch.ones(2**28 if IS_CUDA else 1, device=device)  # 1 GiB, which must be free again after a kill.
    state = {"model": model, "optimizer": optimizer, "step": 0, "times": [0.0]}
    checkpoint.load(into=state)
    first, took = state["step"], 0.0
    for step in range(first, 20):
        optimizer.zero_grad()
        (loss := (model(start.to(device)) - ballast[0]).square().mean()).backward()
        optimizer.step()
        log_metrics({"loss": loss}, step)
        dist.all_reduce(now := torch.tensor(time.time(), dtype=torch.float64, device=device), dist.ReduceOp.MAX)
        took = now.item() - state["times"][0] if step == first > 0 else took
        checkpoint.save(state | {"step": step + 1, "times": [now.item()]}, step=step)
        if dies and step == 10:
            dist.barrier()
            die_once()
    return sum(each.double().sum().item() for each in model.parameters()), took


@task(task_config=Elastic())
def save_large(gib: float) -> tuple[float, float]:
    """Gives the seconds of a save, and of a plain copy to pinned memory."""

    def timed(action: Callable[[int], object]) -> float:
        times = []
        for turn in range(7):
            began = time.perf_counter()
            action(turn)
            times.append(time.perf_counter() - began)
        return statistics.median(times[3:])  # The first saves map and pin their memory.

    weights = torch.rand(int(gib * 2**28), device=DEVICE)
    host = torch.empty(weights.shape, pin_memory=IS_CUDA)
    copy, save = timed(lambda _: host.copy_(weights)), timed(lambda step: checkpoint.save({"w": weights}, step=step))
    checkpoint.load(into={"w": (restored := torch.zeros_like(weights))})
    assert torch.equal(restored, weights), "load(into=) gave other values"
    return save, copy


@task(task_config=CONFIG)
def train_with(library: str, dies: bool, waits_for: str = "") -> tuple[str, int]:
    return gpu_jobs.train(library, dies, waits_for)


@cache
def undisturbed_weights(library: str) -> str:
    return train_with(library=library, dies=False)[0]


@task(task_config=CONFIG)
def resume_lightning(gib: float) -> float:
    """Gives the host memory that a rank takes at the peak of a resume, beyond what it has before and after."""
    import lightning

    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not resumed.wait(0.002):
            sizes.append(private_bytes())

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.ones(int(gib * 2**28) // 3))  # AdamW keeps twice as much.

        def setup(self, stage):
            sizes.append(private_bytes())
            threading.Thread(target=watch, daemon=True).start()

        def train_dataloader(self):
            return [0] * 3

        def on_train_batch_start(self, *_):
            if not resumed.is_set():
                resumed.set()
                sizes.append(private_bytes())

        def training_step(self, batch):
            if self.global_step == 2:
                die_once()
            return self.weights.sum()

        def configure_optimizers(self):
            return gpu_jobs.fused(self)

    sizes, resumed = [], threading.Event()
    trainer = lightning.Trainer(accelerator=DEVICE, max_steps=3, barebones=True)
    resumable(trainer).fit(Module())
    return (max(sizes) - max(sizes[0], sizes[-1])) / 2**30


def check_restart() -> str:
    before, start = used_mib(), torch.ones(8, 256)
    (expected, _), (weights, took) = train_ddp(start=start, dies=False), train_ddp(start=start, dies=True)
    assert took > 0 and abs(weights - expected) < 1e-4, f"the weights sum to {weights}, not {expected}"
    assert not torch.cuda.is_initialized(), "the caller has started CUDA"
    deadline = time.monotonic() + 10
    while (left := used_mib() - before) > 64:
        assert time.monotonic() < deadline, f"{left} MiB of the devices' memory is still in use"
        time.sleep(0.2)
    return f"restarted in {took:.2f} s with the same weights, and the devices' memory is free again"


def check_save(gib: float) -> str:
    save, copy = save_large(gib=gib)
    return f"{gib:g} GiB stall {save:.3f} s, a pinned copy {copy:.3f} s (4 GiB on an H100: {PINNED_COPY_ON_AN_H100} s)"


def check_library(name: str) -> str:
    expected, (weights, first) = undisturbed_weights(name), train_with(library=name, dies=True)
    assert first > 0, "it started afresh"
    assert weights == expected, f"resumed at step {first}, and ended with other weights"
    return f"resumed at step {first}, with the same weights"


class StandbyLog(logging.Handler):
    """Makes a file once the standbys have paused, or have failed."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file, self.lines = file, []

    def emit(self, record: logging.LogRecord) -> None:
        if "standby" in (line := record.getMessage()):
            self.lines.append(line)
            if line.startswith(("the standby workers", "there are no standby workers")):
                self.file.touch()


def check_standbys(name: str) -> str:
    expected, logger = undisturbed_weights(name), logging.getLogger("flytekitplugins_elastic")
    with tempfile.TemporaryDirectory() as folder:
        logger.addHandler(log := StandbyLog(Path(folder, "paused")))
        try:
            job = train_with.with_config(dataclasses.replace(CONFIG, standby=True))
            weights, first = job(library=name, dies=True, waits_for=str(log.file))
        finally:
            logger.removeHandler(log)
    assert first > 0 and "round 2 starts from standby workers" in log.lines, "; ".join(log.lines)
    assert weights == expected, f"standbys went on from step {first}, and ended with other weights"
    return "the same weights; " + next(line for line in log.lines if line.startswith("the standby workers take"))


def check_lightnings_memory(gib: float) -> str:
    extra = resume_lightning(gib=gib)
    found = f"{extra:.3f} GiB more host memory for each rank, for a state of {gib:g} GiB"
    assert extra < gib / 5, found
    return found


def check_caller() -> str:
    _, took = train_ddp(start=torch.ones(8, 256, device=DEVICE), dies=True)
    assert took > 0, "there was no restart"
    return f"restarted in {took:.2f} s"


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-test", description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the size of the large states")
    parser.add_argument("--only", default="", help="a word in the names of the checks to run")
    options = parser.parse_args()
    if IS_CUDA and not torch.cuda.device_count():
        parser.error(f"torch {torch.__version__} finds no GPU")
    checks = {
        "warm workers": check_restart,
        "save and load": lambda: check_save(options.gib),
        **{name: partial(check_library, name) for name in gpu_jobs.JOBS},
        **{f"{name}, standby": partial(check_standbys, name) for name in WITH_STANDBYS},
        "Lightning's memory": lambda: check_lightnings_memory(options.gib),
        "caller with CUDA": check_caller,
    }
    lines = []
    for name, check in ((name, check) for name, check in checks.items() if options.only in name):
        try:
            lines.append(f"ok       {name:27} {check()}")
        except Exception as error:
            lines.append(f"failed   {name:27} {error}")
    print(*lines, sep="\n")
    return int(any(line.startswith("failed") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
