"""A sampler that resumes mid-epoch, at any world size."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Sized
from itertools import islice
from types import FrameType

import torch
from torch.utils.data import Sampler

_MISUSED = (
    "This ElasticSampler is in a loader of Accelerate, Fabric or Lightning, which {}: "
    "use a plain DataLoader(shuffle=True) there, with resumable(...) to keep the position."
)
_COUNT_EPOCHS = ("accelerate.", "lightning.fabric.wrappers", "lightning_fabric.wrappers")
_SHARD_AGAIN = {"BatchSamplerShard", "DataLoaderDispatcher", "_DatasetSamplerWrapper"}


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
        if epoch < self.epoch and _caller().startswith(_COUNT_EPOCHS):
            raise ValueError(_MISUSED.format("sets its epoch back"))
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
        if self._world_size > 1 and _is_sharded_again():
            raise ValueError(_MISUSED.format("shards it a second time, which drops data"))
        generator = torch.Generator().manual_seed(self._seed + self.epoch)
        order = torch.randperm(self._size, generator=generator) if self._shuffle else torch.arange(self._size)
        places = self._done + self._rank + self._world_size * torch.arange(len(self))
        return iter(order[places % max(1, self._size)].tolist())


def _frames() -> Iterator[FrameType]:
    """Those that led to the sampler's method, from the nearest."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not globals():
            yield frame


def _caller() -> str:
    modules = (str(frame.f_globals.get("__name__")) for frame in _frames())
    return next((name for name in modules if not name.endswith("fabric.utilities.data")), "")


def _is_sharded_again() -> bool:
    """Nothing else shows it: these libraries wrap a sampler without telling it."""
    owners = (frame.f_locals.get("self") for frame in islice(_frames(), 12))
    return any(type(owner).__name__ in _SHARD_AGAIN and getattr(owner, "num_processes", 2) > 1 for owner in owners)
