"""Gets a stream that has a `state_dict` back to a batch, without reading the epoch again.

Each reader, which is a loader's worker or else this process, leaves a mark every few batches: its stream's state and
its generators. A resume starts the readers from the last mark but one, and checks that the batches since then come out
as they did before. So a state that is not exact costs time, and changes no batch.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from ..progress import keep_alive
from ..system.log import logger
from . import generators
from .generators import ReaderGenerators
from .stream_state import NoState, StreamState, stateful_stream_in
from .trace import digest_of

_CHECKED_ROWS = 32

Marks = dict[str, Any]
"""`batch` is the first after them, and `readers` has each one's count of batches, state and generators."""


@dataclass
class Marker:
    """Runs in a reader. One that has made `count` batches and has no state had reached its end."""

    every: int
    count: int = 0
    state: bytes | None = None
    _stream: StreamState = field(init=False)
    _is_first: bool = True

    def start(self, dataset: Any, stream: StreamState | None = None) -> None:
        self._stream = stream or state_of(stateful_stream_in(dataset))
        if self.state:
            self._stream.load(self.state)

    def after_a_batch(self) -> bytes | NoState | None:
        if self._is_first:
            if self.count and not self.state:
                raise StopIteration
            self._stream.after_the_first_batch()
        self.count, self._is_first = self.count + 1, False
        return None if self.count % self.every else self._stream.take()


@dataclass
class _ReaderLog:
    count: int = 0
    generators: ReaderGenerators = None
    marks: dict[int, tuple[bytes | NoState | None, ReaderGenerators]] = field(default_factory=dict)


def state_of(dataset: Any) -> StreamState:
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__):
        from .hf_streams import HFStreamState

        return HFStreamState(dataset)
    return StreamState(dataset)


class MarkedStream:
    """A loader's stream, as the process that trains sees it. Readers take turns, and drop out as they reach the end."""

    def __init__(self, loader: Any, ahead: int) -> None:
        self._loader, self._state = loader, state_of(stateful_stream_in(loader.dataset))
        self._readers, self._ahead = max(1, loader.num_workers), ahead + (loader.prefetch_factor or 0)
        self._every = max(2, math.ceil(max(_CHECKED_ROWS / (loader.batch_size or 1), ahead) / self._readers))
        self._start: tuple[bytes | NoState | None, bool] = None, False
        self._has_ended, self._count = False, 0
        self.markers: list[Marker] = []
        self._reset(None)

    def between_epochs(self) -> dict[str, Any]:
        state = None if self._loader.num_workers else self._state.between_epochs()
        return {"state": state if isinstance(state, bytes) else None, "has_ended": self._has_ended}

    def restore(self, saved: dict[str, Any] | None) -> None:
        """To what `between_epochs` gave."""
        self._reset(None)
        if saved and not self._loader.num_workers:
            self._state.go_back(saved["state"], saved["has_ended"])
            self._has_ended = saved["has_ended"]

    def open(self, start_readers: Callable[[], Iterator[Any]], salt: int, marks: Marks | None = None) -> Iterator[Any]:
        """`start_readers` makes the loader's iterator. It gives workers their `markers` and `generators`."""
        self._reset(marks)
        if self._loader.num_workers:
            return self._follow(start_readers())
        self._state.begin_epoch(self._has_ended)
        self._start, self._has_ended = (self._state.between_epochs(), self._has_ended), False
        self.markers[0].start(self._loader.dataset, self._state)
        batches = self._follow(self._mark_here(start_readers()))
        # From a mark, the first batch too is drawn from generators of the stream's own.
        return generators.isolated(chain([None], batches) if marks else batches, salt, skip=bool(marks))

    @property
    def generators(self) -> list[ReaderGenerators]:
        return [log.generators for log in self._logs]

    def receive(self, reader: int, state: bytes | NoState | None, drawn: ReaderGenerators) -> None:
        log = self._logs[reader]
        log.count, log.generators = log.count + 1, drawn
        if state is not None:
            log.marks[log.count] = state, drawn
            if len(log.marks) > self._ahead // self._every + 4:
                del log.marks[min(log.marks)]

    def place(self, batch: int) -> dict[str, Any]:
        """What `catch_up` needs to go on with that batch."""
        last = max(log.count for log in self._logs) // self._every * self._every
        while last > 0 and self._batches_in(last) >= batch:
            last -= self._every
        first = max(0, last - self._every)
        start = self._batches_in(first)
        place = {"digests": [digest for index, digest in self._digests if start <= index < batch], "batch": batch}
        readers = []
        for log in self._logs if first else ():
            missing = NoState("it had only just been resumed"), None
            state, drawn = log.marks.get(first, missing) if log.count > first else (None, log.generators)
            if isinstance(state := self._start[0] if isinstance(self._start[0], NoState) else state, NoState):
                return place | {"reason": state.reason}
            readers.append((min(log.count, first), state, drawn))
        marks = {"batch": start, "every": self._every, "readers": readers, "last": last, "draws": self._draws(last)}
        return place | ({"marks": marks} if first else {})

    def catch_up(
        self, reopen: Callable[[Marks | None], Iterator[Any]], batch: int, place: dict[str, Any] | None
    ) -> Iterator[Any]:
        """`place` is None if it is of other data, as after a change in the number of ranks that each read a part."""
        place = place or {"reason": "the checkpoint has no state of it for this number of ranks"}
        marks, reason = place.get("marks"), place.get("reason")
        if marks and (len(marks["readers"]) != self._readers or marks["batch"] >= batch):
            marks, reason = None, "the number of ranks or of the loader's workers has changed"
        if marks:
            try:
                batches = reopen(marks)
                if self._read_to(batches, batch, place) and self._has_drawn_as(marks):
                    logger.info("the stream goes on from its state, %d batches earlier", batch - marks["batch"])
                    return batches
                reason = "its state_dict did not bring back the same batches and random draws"
            except Exception as error:  # An error in the data comes again below.
                reason = f"its state could not be loaded ({type(error).__name__}: {error})"
            batches = iter(())  # That ends its workers.
            if not self._loader.num_workers:
                self._state.go_back(*self._start)
                self._has_ended = self._start[1]
        if reason and batch:
            logger.warning("reading past %d trained batches of the stream, since %s", batch, reason)
        if not self._read_to(batches := reopen(None), batch, place):
            logger.warning("the resume is not exact: the stream gave other batches than the first time")
        return batches

    def _read_to(self, batches: Iterator[Any], batch: int, place: dict[str, Any]) -> bool:
        """It says whether the last ones were those of the first time."""
        for _ in islice(batches, batch - self._count):
            keep_alive()
        now, digests = dict(self._digests), place.get("digests", ())
        before = enumerate(digests, place.get("batch", 0) - len(digests))
        return all(now.get(index) == digest for index, digest in before if index < batch)

    def _has_drawn_as(self, marks: Marks) -> bool:
        """A generator that has gone wrong may not show in the batches until later."""
        pairs = zip(marks["draws"], self._draws(marks["last"]), strict=True)
        return all(before.items() <= now.items() for before, now in pairs if now)

    def _draws(self, count: int) -> list[dict[str, int]]:
        marked = (log.marks.get(count, (None, None))[1] for log in self._logs)
        return [{path: digest_of(each) for path, each in (d[1] | {"": d[0]}).items()} if d else {} for d in marked]

    def _batches_in(self, rounds: int) -> int:
        return sum(min(log.count, rounds) for log in self._logs)

    def _reset(self, marks: Marks | None) -> None:
        readers = marks["readers"] if marks else [(0, None, None)] * self._readers
        self._count, self._every = (marks["batch"], marks["every"]) if marks else (0, self._every)
        self.markers = [Marker(self._every, count, state) for count, state, _ in readers]
        self._logs = [_ReaderLog(count, drawn, {count: (state, drawn)}) for count, state, drawn in readers]
        self._digests: deque[tuple[int, int]] = deque(maxlen=(2 * self._every + 1) * self._readers + self._ahead)

    def _follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._digests.append((self._count, digest_of(batch)))
            self._count += 1
            yield batch
        self._has_ended = True

    def _mark_here(self, batches: Iterator[Any]) -> Iterator[Any]:
        (marker,), (start,) = self.markers, self.generators
        held = generators.HeldGenerators(dataset=self._loader.dataset, collate_fn=self._loader.collate_fn)
        if start and start[0]:
            generators.restore(start[0])
            held.restore(start[1])
        for index, batch in enumerate(batches):
            state = marker.after_a_batch()
            if not index:
                held.search()
            self.receive(0, state, None if state is None else (generators.capture(with_gpus=False), held.capture()))
            yield batch
