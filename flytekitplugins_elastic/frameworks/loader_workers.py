"""The random generators in a DataLoader's worker processes, which send their state along with each batch.

A stream's marks travel the same way.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from . import generators
from .generators import ReaderGenerators
from .stream_state import NoState
from .streams import MarkedStream, Marker

_numbers = itertools.count()
_receivers: weakref.WeakValueDictionary[int, LoaderWorkers] = weakref.WeakValueDictionary()


class LoaderWorkers:
    """One set of worker processes, as the process that trains sees it. Batches are dealt to them in turn."""

    def __init__(
        self, loader: Any, states: Sequence[ReaderGenerators], batches: int, ahead: int, stream: MarkedStream | None
    ) -> None:
        """They start with `states`, which they had when they had loaded `batches` of this epoch."""
        self._count, self._stream, number = loader.num_workers, stream, next(_numbers)
        states = states if len(states) == self._count else [None] * self._count
        in_worker = _InWorker(
            number, states, stream.markers if stream else (), loader.worker_init_fn, loader.collate_fn
        )
        self.hooks = {"worker_init_fn": in_worker.start, "collate_fn": in_worker.collate}
        """For the loader to have while it starts them."""
        kept = ahead + loader.prefetch_factor + 3
        self._states = [deque([(self._share(i, batches), state)], kept) for i, state in enumerate(states)]
        _receivers[number] = self

    def receive(self, worker: int, state: ReaderGenerators, mark: bytes | NoState | None) -> None:
        states = self._states[worker]
        states.append((states[-1][0] + 1, state))
        if self._stream:
            self._stream.receive(worker, mark, state)

    def after(self, batches: int) -> list[ReaderGenerators]:
        """Their states when they had loaded that many batches of this epoch."""
        return [dict(states.copy()).get(self._share(i, batches)) for i, states in enumerate(self._states)]

    def newest(self) -> list[ReaderGenerators]:
        return [states[-1][1] for states in self._states]

    def begin_epoch(self) -> None:
        self._states = [deque([(0, states[-1][1])], states.maxlen) for states in self._states]

    def _share(self, worker: int, batches: int) -> int:
        return len(range(worker, batches, self._count))


class _InWorker:
    def __init__(
        self,
        number: int,
        states: Sequence[ReaderGenerators],
        markers: Sequence[Marker],
        start: Callable[[int], None] | None,
        collate: Callable[[Any], Any],
    ) -> None:
        self._number, self._states, self._start, self._collate = number, states, start, collate
        self._markers = markers

    def start(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        self._worker, self._unused, self._is_first = worker, generators.capture(), True
        dataset = getattr(get_worker_info(), "dataset", None)
        if self._markers:
            self._markers[worker].start(dataset)
        self._held = generators.HeldGenerators(dataset=dataset, collate_fn=self._collate)
        drawn, held = self._states[worker] or (None, {})
        self._held.restore(held)
        if drawn:
            generators.restore(drawn)

    def collate(self, samples: Any) -> _Envelope:
        batch, drawn = self._collate(samples), generators.capture()
        mark = self._markers[self._worker].after_a_batch() if self._markers else None
        if self._is_first:
            self._held.search()
            self._is_first = False
        state = None if drawn == self._unused else drawn, self._held.capture()
        return _Envelope(batch, self._number, self._worker, state, mark)


@dataclass
class _Envelope:
    """It opens itself as it is unpickled, so that whoever reads from these workers gets the batch alone."""

    batch: Any
    number: int
    worker: int
    state: ReaderGenerators
    mark: bytes | NoState | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self.batch, self.number, self.worker, self.state, self.mark)


def _deliver(batch: Any, number: int, worker: int, state: ReaderGenerators, mark: bytes | NoState | None) -> Any:
    if workers := _receivers.get(number):
        workers.receive(worker, state, mark)
    return batch
