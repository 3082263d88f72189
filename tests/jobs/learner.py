"""Real training, whose final weights show whether any step was lost, repeated or changed."""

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
from torch import nn

from flytekitplugins_elastic import Elastic, ElasticSampler, checkpoint

SAMPLES, GLOBAL_BATCH = 240, 12


def strike(folder, step):
    """A file `STEP-RANK-WHAT` scripts one fault, and `hold-STEP` keeps the job from going further."""
    for fault in folder.glob(f"{step}-{dist.get_rank()}-*"):
        fault.unlink()
        victim = int(os.environ["FLYTE_ELASTIC_AGENT_PID"]) if fault.name.endswith("node") else os.getpid()
        # Some way into the step, or into its save.
        threading.Timer(step % 5 / 1000, os.kill, (victim, signal.SIGKILL)).start()
    while (folder / f"hold-{step}").exists():
        time.sleep(0.02)


@task(task_config=Elastic())
def learn(folder: str, steps: int, sharded: bool = False, dropout: float = 0.2, pause: float = 0.0) -> str:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs, targets = torch.randn(SAMPLES, 8), torch.randn(SAMPLES, 3)
    network = nn.Sequential(nn.Linear(8, 15), nn.Dropout(dropout), nn.Tanh(), nn.Linear(15, 3))
    if sharded:
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        # Without this, DDP lays its buckets out anew after a first step, and sums in another order.
        model = nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    sampler = ElasticSampler(range(SAMPLES))
    torch.manual_seed(1 + dist.get_rank())

    def state(step):
        both = get_state_dict(model, optimizer) if sharded else (network.state_dict(), optimizer.state_dict())
        return {"model": both[0], "optimizer": both[1], "sampler": sampler.state_dict(), "step": step}

    saved = checkpoint.load(into=state(-1))
    if saved and sharded:
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    elif saved:
        optimizer.load_state_dict(saved["optimizer"])
    if saved:
        sampler.load_state_dict(saved["sampler"])
    if (generator := checkpoint.load_per_rank()) is not None:
        torch.set_rng_state(generator)

    batch_size = GLOBAL_BATCH // dist.get_world_size()
    for step in range(saved["step"] + 1 if saved else 0, steps):
        strike(Path(folder), step)
        sampler.set_epoch(step * GLOBAL_BATCH // SAMPLES)
        batch = list(sampler)[:batch_size]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        sampler.advance(batch_size)
        if dist.get_rank() == 0:
            with open(f"{folder}/steps", "a") as log:
                log.write(f"{step} {dist.get_world_size()}\n")
        checkpoint.save(state(step), step=step, per_rank=torch.get_rng_state())
        time.sleep(pause)
    weights = torch.cat([(p.full_tensor() if sharded else p).detach().flatten() for p in network.parameters()])
    return json.dumps({"digest": hashlib.sha256(weights.numpy().tobytes()).hexdigest(), "weights": weights.tolist()})


def steps_taken(folder):
    """Each as its number and its world size."""
    path = folder / "steps"
    return [tuple(map(int, line.split())) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
