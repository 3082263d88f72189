"""FSDP2: each rank saves its own shards, and loads them back after a worker is killed."""

import os
import signal

import torch
import torch.distributed as dist
from flytekit import task
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from flytekitplugins_elastic import Elastic, checkpoint


@task(task_config=Elastic(nnodes="2:4", max_restarts=1))
def train(steps: int) -> float:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    if saved := checkpoint.load(into=state(0)):
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        print(f"resumed after step {saved['step']}")
    for step in range(saved["step"] + 1 if saved else 0, steps):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        if (step, dist.get_rank(), saved) == (40, 1, None):
            os.kill(os.getpid(), signal.SIGKILL)  # What a real cluster does by itself.
        optimizer.step()
        checkpoint.save(state(step), step=step)
    return loss.item()


if __name__ == "__main__":
    print(f"loss: {train(steps=80):.3f}")
