"""A sampler that resumes mid-epoch, at any world size."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch.utils.data import Sampler

from .global_batch import MicroBatch, full_size, tell_change
from .patches import class_names
from .share import Share

_MISUSED = (
    "This ElasticSampler is in a loader of Accelerate, Fabric or Lightning, which {}: "
    "use a plain DataLoader(shuffle=True) there, with resumable(...) to keep the position."
)
_COUNT_EPOCHS = ("accelerate.", "lightning.fabric.wrappers", "lightning_fabric.wrappers")
_SHARD_AGAIN = {"BatchSamplerShard", "DataLoaderDispatcher", "_DatasetSamplerWrapper"}
_USE_STEPS = (
    "With global_batch, an ElasticSampler {}: loop over sampler.steps(DataLoader(dataset, batch_sampler=sampler))."
)

holding: weakref.WeakSet[ElasticSampler] = weakref.WeakSet()
"""Those that have a global batch."""


class ElasticSampler(Sampler[Any]):
    """Deals an epoch's samples out to the ranks in turn, starting after those that are done.

    So that every rank takes as many steps, the end of an epoch is padded with up to
    `world_size - 1` samples from its start.

    With `global_batch` it is a batch sampler instead, for use with `steps`, and each step has the same samples at any
    world size. A micro-batch has at most `micro_batch` of them, by default a rank's part at the maximum of `nnodes`.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        global_batch: int | None = None,
        micro_batch: int | None = None,
    ) -> None:
        self._size, self._shuffle, self._seed = len(dataset), shuffle, seed
        self._rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        self._world_size = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
        if not 0 <= self._rank < self._world_size:
            raise ValueError(f"rank={self._rank} is not valid: it must be below world_size={self._world_size}.")
        for name, value in (("global_batch", global_batch), ("micro_batch", micro_batch)):
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name}={value!r} is not valid: use a number of samples, 1 or more.")
        if micro_batch and not global_batch:
            raise ValueError("micro_batch is a part of a global batch: give global_batch too.")
        self._global_batch = global_batch or 0
        self._micro_batch = micro_batch or -(-self._global_batch // full_size(self._world_size))
        self.epoch = 0
        self._done = 0
        self._batch, self._may_differ = 0, False
        """The samples of the last whole step, and whether that was taken with other settings."""
        self._steps_from: int | None = None
        """Where `steps` began, while it runs."""
        if global_batch:
            holding.add(self)

    def set_epoch(self, epoch: int) -> None:
        """The epoch that was resumed keeps its position."""
        if epoch < self.epoch and _caller().startswith(_COUNT_EPOCHS):
            raise ValueError(_MISUSED.format("sets its epoch back"))
        if epoch != self.epoch:
            self.epoch, self._done = epoch, 0

    def advance(self, samples: int) -> None:
        """Call it after each step with this rank's batch size. Iterating does not count, since loaders read ahead."""
        if self._global_batch:
            raise ValueError(_USE_STEPS.format("advances by itself"))
        self._count(samples * self._world_size)

    def steps(self, loader: Iterable[Any] | None = None) -> Iterator[list[MicroBatch]]:
        """What is left of the epoch: for each step, this rank's micro-batches, each with the weight of its mean loss.

        They come from `loader`, whose batch sampler this is, or else are lists of indices. All ranks get equally many.
        A step counts as done once it is given out, so save after its `optimizer.step()`.
        """
        if not self._global_batch:
            raise ValueError("steps() needs to know their size: use ElasticSampler(dataset, global_batch=...).")
        if loader is not None:
            self._check(loader)
        self._steps_from = start = self._done
        try:
            with torch.random.fork_rng(devices=[]):  # A loader draws its workers' seed, which a resume would do again.
                torch.default_generator.manual_seed(hash((self._seed, self.epoch, start, self._rank)) % 2**63)
                batches = iter(self if loader is None else loader)
            for samples, passes in self._plan(start):
                step = [MicroBatch(next(batches), weight) for _, weight in passes]
                self._count(samples)
                yield step
        finally:
            self._steps_from = None

    def _check(self, loader: Any) -> None:
        if hasattr(loader, "base_dataloader") or "_FabricDataLoader" in class_names(loader):
            raise ValueError(
                "This loader is Accelerate's or Fabric's, which shards it and counts its epochs: give steps() the "
                "plain DataLoader, and move each batch to the device yourself."
            )
        if getattr(loader, "batch_sampler", None) is not self or not getattr(loader, "in_order", True):
            raise ValueError(_USE_STEPS.format("has to be the batch sampler of a loader that keeps its order"))

    def _plan(self, start: int) -> Iterator[tuple[int, list[tuple[slice, float]]]]:
        """Each step's number of samples, and this rank's passes, as places in the epoch's order with a weight."""
        for first in range(start, self._size, self._global_batch):
            end = min(self._size, first + self._global_batch)
            parts = [slice(at, min(end, at + self._micro_batch)) for at in range(first, end, self._micro_batch)]
            (numbers,) = Share(self._rank, self._world_size, len(parts)).step(0, 1)
            weights = [(part.stop - part.start) * self._world_size / (end - first) for part in parts]
            yield end - first, [(parts[0], 0.0) if at is None else (parts[at], weights[at]) for at in numbers]

    def _count(self, samples: int) -> None:
        self._done = min(self._size, self._done + samples)
        if self._done < self._size:  # An epoch's last step may be short.
            if self._may_differ:
                tell_change(self._batch or samples, samples)
            self._batch, self._may_differ = samples, False

    def state_dict(self) -> dict[str, int]:
        """The same on every rank."""
        position = {"epoch": self.epoch, "done": self._done, "size": self._size, "seed": self._seed}
        return position | {"batch": self._batch, "ranks": self._world_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["size"] != self._size:
            raise ValueError(f"The sampler was saved with {state['size']} samples, and the dataset has {self._size}.")
        self.epoch, self._done, self._seed = state["epoch"], state["done"], state["seed"]
        self._batch = state.get("batch", 0)
        self._may_differ = bool(self._global_batch) or state.get("ranks") != self._world_size

    def __len__(self) -> int:
        """What is left of the epoch for this rank: its samples, or with `global_batch` its micro-batches."""
        if self._global_batch:
            return sum(len(passes) for _, passes in self._plan(self._done))
        return -(-(self._size - self._done) // self._world_size)

    def __iter__(self) -> Iterator[Any]:
        if self._world_size > 1 and _is_sharded_again():
            raise ValueError(_MISUSED.format("shards it a second time, which drops data"))
        generator = torch.Generator().manual_seed(self._seed + self.epoch)
        order = torch.randperm(self._size, generator=generator) if self._shuffle else torch.arange(self._size)
        if self._global_batch:
            if self._steps_from is None:
                raise ValueError(_USE_STEPS.format("gives micro-batches that need their weights"))
            return (order[part].tolist() for _, passes in self._plan(self._steps_from) for part, _ in passes)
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
