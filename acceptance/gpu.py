"""Checks the CUDA and NCCL paths with one worker for each GPU, and prints one line for each. See `make gpu-test`."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic, checkpoint, log_metrics, resumable

DEVICE = os.environ.get("GPU_TEST_DEVICE", "cuda")
"""With "cpu", the same steps check this script itself."""
IS_CUDA = DEVICE == "cuda"
CONFIG = Elastic(nproc_per_node="gpu" if IS_CUDA else 2, max_restarts=1)
PINNED_COPY_ON_AN_H100 = 0.079


def join() -> torch.device:
    device = torch.device(DEVICE, int(os.environ["LOCAL_RANK"])) if IS_CUDA else torch.device(DEVICE)
    if IS_CUDA:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if IS_CUDA else "gloo")
    return device


def die_once() -> None:
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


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
def train_trainer(dies: bool) -> tuple[float, int]:
    """Gives a sum over the weights, and the step at which its last round began."""
    import transformers

    class Fault(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.first = state.global_step

        def on_step_end(self, args, state, control, **_):
            if dies and state.global_step == 30:
                die_once()

    transformers.set_seed(0)
    shape = transformers.GPT2Config(
        vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, eos_token_id=0, bos_token_id=0
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 16))]
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "max_steps": 40,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": not IS_CUDA,
        }
        model, arguments = transformers.GPT2LMHeadModel(shape), transformers.TrainingArguments(folder, **options)
        resumable(transformers.Trainer(model, arguments, train_dataset=data, callbacks=[fault := Fault()])).train()
    return sum(each.double().abs().sum().item() for each in model.parameters()), fault.first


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


def check_trainer() -> str:
    (expected, _), (weights, first) = train_trainer(dies=False), train_trainer(dies=True)
    assert first > 0 and abs(weights / expected - 1) < 1e-5, f"from step {first}, it got {weights}, not {expected}"
    return f"resumed at step {first}, with the same weights"


def check_caller() -> str:
    _, took = train_ddp(start=torch.ones(8, 256, device=DEVICE), dies=True)
    assert took > 0, "there was no restart"
    return f"restarted in {took:.2f} s"


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-test", description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the size of the large save")
    options = parser.parse_args()
    if IS_CUDA and not torch.cuda.device_count():
        parser.error(f"torch {torch.__version__} finds no GPU")
    checks = {
        "warm workers": check_restart,
        "save and load": lambda: check_save(options.gib),
        "Trainer": check_trainer,
        "caller with CUDA": check_caller,
    }
    lines = []
    for name, check in checks.items():
        try:
            lines.append(f"ok       {name:17} {check()}")
        except Exception as error:
            lines.append(f"failed   {name:17} {error}")
    print(*lines, sep="\n")
    return int(any(line.startswith("failed") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
