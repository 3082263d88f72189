"""Loses a worker, then a whole node, and carries on from the last step each time.

`python examples/fault_tolerant.py` simulates two nodes on this machine.
"""

import os
import signal

import torch
import torch.distributed as dist
from flytekit import task, workflow
from torch import nn

from flytekitplugins_elastic import Elastic, ElasticSampler, checkpoint

HELD_OUT, GLOBAL_BATCH = 360, 64


@task
def prepare() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    return torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(digits)[order]


def sabotage(step: int) -> None:
    """What a real cluster does by itself."""
    if dist.get_rank() == dist.get_world_size() - 1 and step in (150, 300):
        os.kill(os.getpid() if step == 150 else int(os.environ["FLYTE_ELASTIC_AGENT_PID"]), signal.SIGKILL)


@task(task_config=Elastic(nnodes=2, nproc_per_node=2, max_restarts=3, hang_timeout=60), enable_deck=True)
def train(images: torch.Tensor, labels: torch.Tensor, epochs: int) -> float:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    sampler = ElasticSampler(images[:-HELD_OUT])

    state = {"model": model, "optimizer": optimizer, "sampler": sampler, "step": 0}
    if checkpoint.load(into=state) and dist.get_rank() == 0:
        print(f"resumed after step {state['step']}")

    for epoch in range(sampler.epoch, epochs):
        sampler.set_epoch(epoch)
        for batch in torch.utils.data.BatchSampler(sampler, GLOBAL_BATCH // dist.get_world_size(), drop_last=False):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            sampler.advance(len(batch))
            state["step"] += 1
            checkpoint.save(state, step=state["step"])
            sabotage(state["step"])
    return (network(images[-HELD_OUT:]).argmax(dim=1) == labels[-HELD_OUT:]).float().mean().item()


@workflow
def digits(epochs: int = 20) -> float:
    images, labels = prepare()
    return train(images=images, labels=labels, epochs=epochs)


if __name__ == "__main__":
    print(f"held-out accuracy: {digits():.1%}")
