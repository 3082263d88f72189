"""FSDP2: each rank saves its own shards, and loads them back after a worker is killed."""

import os
import signal

import torch
import torch.distributed as dist
from flytekit import task
from torch import nn
from torch.distributed.fsdp import fully_shard

from flytekitplugins_elastic import Elastic, checkpoint


@task(task_config=Elastic(nnodes="2:4", max_restarts=1))
def train(steps: int) -> float:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resumed := checkpoint.load(into=state):
        print(f"resumed after step {state['step'] - 1}")
    for step in range(state["step"], steps):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        if (step, dist.get_rank(), resumed) == (40, 1, None):
            os.kill(os.getpid(), signal.SIGKILL)  # What a real cluster does by itself.
        optimizer.step()
        checkpoint.save(state | {"step": step + 1}, step=step)
    return loss.item()


if __name__ == "__main__":
    print(f"loss: {train(steps=80):.3f}")
