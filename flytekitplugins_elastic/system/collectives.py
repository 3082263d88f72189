"""Small collectives of our own, in the program's default process group."""

from __future__ import annotations

import torch
import torch.distributed as dist

from . import cuda


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def largest(numbers: list[float]) -> list[float]:
    """Of each number, over all ranks."""
    if world_size() == 1:
        return numbers
    tensor = torch.tensor(numbers, dtype=torch.float64, device=device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def device() -> torch.device:
    gpus = [] if "gloo" in str(dist.get_backend()) else cuda.gpus_in_use()
    return gpus[0] if gpus else torch.device("cpu")
