"""Trains a small network on handwritten digits with DDP: `python examples/workflow.py`."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from flytekit import FlyteFile, current_context, task, workflow
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from flytekitplugins_elastic import Elastic


class Split(NamedTuple):
    training: FlyteFile
    held_out: FlyteFile


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def save(value: object, name: str) -> FlyteFile:
    path = os.path.join(current_context().working_directory, name)
    torch.save(value, path)
    return FlyteFile(path)


@task
def prepare() -> Split:
    from sklearn.datasets import load_digits  # Here, because each worker imports this file.

    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(digits)[order]
    return Split(save((images[360:], labels[360:]), "training.pt"), save((images[:360], labels[:360]), "held_out.pt"))


@task(task_config=Elastic(nproc_per_node=2))
def train(data: FlyteFile, epochs: int) -> FlyteFile:
    # NCCL needs a GPU for each worker.
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

    torch.manual_seed(0)
    model = DistributedDataParallel(network().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    dataset = TensorDataset(*torch.load(data.download()))
    sampler = DistributedSampler(dataset)
    for epoch in range(1, epochs + 1):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(dataset, batch_size=32, sampler=sampler):
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}/{epochs}: loss {loss.item():.3f}")
    return save(model.module.cpu().state_dict(), f"weights-{dist.get_rank()}.pt")


@task
def evaluate(weights: FlyteFile, data: FlyteFile) -> float:
    model = network().eval()
    model.load_state_dict(torch.load(weights.download()))
    images, labels = torch.load(data.download())
    return (model(images).argmax(dim=1) == labels).float().mean().item()


@workflow
def digits(epochs: int = 20) -> float:
    data = prepare()
    return evaluate(weights=train(data=data.training, epochs=epochs), data=data.held_out)


if __name__ == "__main__":
    print(f"held-out accuracy: {digits():.1%}")
