"""Real training, whose final weights show whether any step was lost, repeated or changed."""

import contextlib
import hashlib
import json
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import task
from large_parts import MidSave, assert_filled, filled
from torch import nn

from flytekitplugins_elastic import Elastic, ElasticSampler, checkpoint

SAMPLES, GLOBAL_BATCH = 240, 12
WIDTH = 4099
"""Wide enough that the state, and each of four uneven shards, is copied into the agent's memory as a real one is."""


def strike(folder, step):
    """A file `STEP-RANK-worker` or `-node` scripts one kill, and `hold-STEP` keeps the job from going further."""
    for fault in folder.glob(f"{step}-{dist.get_rank()}-*"):
        threading.Timer(step % 5 / 1000, carry_out, [fault]).start()  # Some way into the step.
    while (folder / f"hold-{step}").exists():
        (folder / f"held-{step}-{dist.get_rank()}").touch()
        time.sleep(0.02)


def strike_in_save(folder, step):
    """`save-STEP-RANK-WHAT` strikes with a part half copied. With `stall`, the test strikes from outside."""
    fault = next(folder.glob(f"save-{step}-{dist.get_rank()}-*"), None)
    return MidSave(lambda: carry_out(fault)) if fault else contextlib.nullcontext()


def carry_out(fault):
    fault.unlink()
    if not fault.name.endswith("stall"):
        victim = int(os.environ["FLYTE_ELASTIC_AGENT_PID"]) if fault.name.endswith("node") else os.getpid()
        os.kill(victim, signal.SIGKILL)
    threading.Event().wait()


@task(task_config=Elastic())
def learn(folder: str, steps: int, sharded: bool = False, dropout: float = 0.2, pause: float = 0.0) -> str:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs, targets = torch.randn(SAMPLES, 8), torch.randn(SAMPLES, 3)
    network = nn.Sequential(nn.Linear(8, WIDTH), nn.Dropout(dropout), nn.Tanh(), nn.Linear(WIDTH, 3))
    if sharded:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        # Without this, DDP lays its buckets out anew after a first step, and sums in another order.
        model = nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001, eps=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    sampler = ElasticSampler(range(SAMPLES))
    torch.manual_seed(1 + dist.get_rank())

    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler, "step": -1}
    checkpoint.load(into=state)
    if (own := checkpoint.load_per_rank()) is not None:
        assert_filled(own["buffer"], state["step"] * 100 + dist.get_rank())
        torch.set_rng_state(own["generator"])

    batch_size = GLOBAL_BATCH // dist.get_world_size()
    for step in range(state["step"] + 1, steps):
        strike(Path(folder), step)
        sampler.set_epoch(step * GLOBAL_BATCH // SAMPLES)
        batch = list(sampler)[:batch_size]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()
        sampler.advance(batch_size)
        if dist.get_rank() == 0:
            with open(f"{folder}/steps", "a") as log:
                log.write(f"{step} {dist.get_world_size()}\n")
        own = {"generator": torch.get_rng_state(), "buffer": filled(step * 100 + dist.get_rank())}
        with strike_in_save(Path(folder), step):
            checkpoint.save(state | {"step": step}, step=step, per_rank=own)
        time.sleep(pause)
    weights = torch.cat([(p.full_tensor() if sharded else p).detach().flatten() for p in network.parameters()])
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    return json.dumps({"digest": digest, "weights": weights[::100].tolist()})


def steps_taken(folder):
    """Each as its number and its world size."""
    path = folder / "steps"
    return [tuple(map(int, line.split())) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
