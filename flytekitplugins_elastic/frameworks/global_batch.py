"""Holds a Trainer's global batch at what its settings give at the maximum of `nnodes`.

The library's loop sees the batches that it would see then, so its steps, epochs, schedules and intervals stay.
Where it would train one micro-batch, a rank trains all that `Share` gives it.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from .. import progress
from ..engine.agent.environment import MAX_NODES, MIN_NODES
from ..engine.worker.failures import SetupError
from ..system.log import logger
from . import ranks
from .patches import class_names
from .position import Position, Saved
from .share import Share


class MicroBatch(NamedTuple):
    batch: Any
    weight: float
    """To multiply its loss by. It is 0 for a pass that only keeps this rank in step with the others."""


def may_change_size() -> bool:
    return os.environ.get(MIN_NODES) != os.environ.get(MAX_NODES) and MIN_NODES in os.environ


def full_size(size: int) -> int:
    """What a number that grows with the nodes, such as that of the ranks, is at the maximum of `nnodes`."""
    return size * int(os.environ[MAX_NODES]) // int(os.environ["GROUP_WORLD_SIZE"]) if may_change_size() else size


def share_of(rank: int, size: int) -> Share:
    """`size` counts the ranks that train on different data."""
    nodes = int(os.environ["GROUP_WORLD_SIZE"])
    if nodes * int(os.environ["LOCAL_WORLD_SIZE"]) != int(os.environ["WORLD_SIZE"]):
        cannot_hold("nodes that have different numbers of workers")
    if size % nodes:
        cannot_hold("a model that is split across nodes")
    return Share(rank, size, full_size(size))


def cannot_hold(what: str) -> NoReturn:
    """Also while all nodes are there, so that the job does not fail only when it loses one."""
    raise SetupError(
        f"resumable cannot hold the global batch with {what}: give the job a fixed number of nodes, or let the batch "
        "follow the nodes with resumable(trainer, hold_batch=False)."
    )


def tell_share(share: Share, samples: int, accumulation: int) -> None:
    if share.ranks < share.full and not ranks.rank():
        text = "the global batch of %d samples is held on %d of %d ranks: each makes %d passes in a step, not %d"
        logger.info(text, samples, share.ranks, share.full, share.passes(accumulation), accumulation)


def tell_change(before: int, now: int, per: str = "step") -> None:
    if before != now and not ranks.rank():
        progress.tell_verdict("batch", 0, f"the global batch has changed from {before} to {now} samples in each {per}")


def load(share: Share, numbers: list[int | None], own: Iterator[Any]) -> list[MicroBatch]:
    """One list of `Share.step`, from the rank's micro-batches."""
    real = [MicroBatch(next(own), share.weight) for number in numbers if number is not None]
    return [MicroBatch(copy.deepcopy(real[0].batch), 0.0) for number in numbers if number is None] + real


def no_sync(model: Any) -> contextlib.AbstractContextManager[Any]:
    """For a pass that another follows. FSDP2 reduces after each, since unsharded gradients may not fit in memory.

    DeepSpeed decides for itself, by Accelerate's `sync_gradients`.
    """
    can_wait = hasattr(model, "no_sync") and not getattr(model, "static_graph", False)
    can_wait &= "DeepSpeedEngine" not in class_names(model)
    return model.no_sync() if can_wait else contextlib.nullcontext()


class _DealtSampler:
    """It has the very attributes of the sampler, so that its generators and epoch are saved alike at any size."""

    __slots__ = ("__dict__", "_inner", "_iterate", "_length")

    def __init__(self, inner: Any, iterate: Callable[[], Iterator[Any]], length: int) -> None:
        self.__dict__, self._inner, self._iterate, self._length = vars(inner), inner, iterate, length

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


class SharePosition(Position):
    """Of a loader that is made to give a rank's share. It counts batches as the job would at its full size."""

    def __init__(
        self, loader: Any, share: Share, batches: Callable[[], Iterable[Iterable[Any]]], length: int, ahead: int
    ) -> None:
        """`batches` gives the indices of an epoch's micro-batches, batch by batch, and there are `length` batches."""
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = _DealtSampler(getattr(loader, name), lambda: share.deal(batches()), share.taken(length))
        super().__init__(loader, share.full, share.passes(ahead + 1))
        self._share, self.length = share, length

    def digests(self, start: int, count: int) -> list[int]:
        first = self._share.taken(start)
        return super().digests(first, self._share.taken(start + count) - first)

    def state(self, trained: int | None, goes_on_with: bytes | None = None) -> Saved:
        return super().state(trained and self._share.taken(trained), goes_on_with) | {"trained": trained}

    def resume(self, saved: Saved, is_own: bool, trained: int | None = None) -> None:
        super().resume(saved, is_own, self._share.taken(self.trained_in(saved) if trained is None else trained))
