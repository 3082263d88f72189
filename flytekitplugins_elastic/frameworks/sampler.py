"""A sampler that resumes mid-epoch, at any world size."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sized

import torch
from torch.utils.data import Sampler


class ElasticSampler(Sampler[int]):
    """Deals an epoch's samples out to the ranks in turn, starting after those that are done.

    So that every rank takes as many steps, the end of an epoch is padded with up to
    `world_size - 1` samples from its start.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._size, self._shuffle, self._seed = len(dataset), shuffle, seed
        self._rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        self._world_size = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
        if not 0 <= self._rank < self._world_size:
            raise ValueError(f"rank={self._rank} is not valid: it must be below world_size={self._world_size}.")
        self.epoch = 0
        self._done = 0

    def set_epoch(self, epoch: int) -> None:
        """The epoch that was resumed keeps its position."""
        if epoch != self.epoch:
            self.epoch, self._done = epoch, 0

    def advance(self, samples: int) -> None:
        """Call it after each step with this rank's batch size. Iterating does not count, since loaders read ahead."""
        self._done = min(self._size, self._done + samples * self._world_size)

    def state_dict(self) -> dict[str, int]:
        """The same on every rank."""
        return {"epoch": self.epoch, "done": self._done, "size": self._size, "seed": self._seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["size"] != self._size:
            raise ValueError(f"The sampler was saved with {state['size']} samples, and the dataset has {self._size}.")
        self.epoch, self._done, self._seed = state["epoch"], state["done"], state["seed"]

    def __len__(self) -> int:
        return -(-(self._size - self._done) // self._world_size)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self.epoch)
        order = torch.randperm(self._size, generator=generator) if self._shuffle else torch.arange(self._size)
        places = self._done + self._rank + self._world_size * torch.arange(len(self))
        return iter(order[places % max(1, self._size)].tolist())
