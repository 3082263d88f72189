"""Opens a data loader's epochs, each at any batch, with the order and the random draws that it had the first time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..checkpoint.format.classes import is_stateful
from ..progress import keep_alive
from ..system.log import logger
from . import generators
from .generators import ReaderGenerators
from .loader_workers import LoaderWorkers
from .patches import class_names, refuse, replaced
from .stream_state import stateful_stream_in
from .streams import MarkedStream, Marks

Order = dict[str, Any]
"""What decides an epoch's batches.

`number` counts the loader's epochs, and `held` has the generators of its parts. `start` and `first` are the global
generators before the iterator was made and before its first batch. With persistent workers, `spawn` is the order of
the epoch that started them, and `workers` has their generators. `stream` is the state of a stream that has one.
"""

_DRAW_AT_ONCE = ("torch", "accelerate", "transformers", "lightning", "lightning_fabric", "pytorch_lightning")
"""The samplers of these packages draw nothing from the global generators after their first batch."""


class Epochs:
    def __init__(self, loader: Any, ahead: int) -> None:
        self._loader, self._ahead = loader, ahead
        has_torchs_iterators = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        is_torchs = has_torchs_iterators or (isinstance(loader, DataLoader) and is_stateful(loader))
        has_marks = is_torchs and stateful_stream_in(loader.dataset) is not None
        self._stream = MarkedStream(loader, ahead) if has_marks else None
        self.has_state = is_stateful(loader) and not has_marks and not _hides_its_samplers_state(loader)
        self._is_plain = has_torchs_iterators or (is_torchs and not self.has_state)
        self.is_indexed = is_torchs and not isinstance(loader.dataset, IterableDataset)
        self._count: int = loader.num_workers if is_torchs else 0
        self._persists = bool(self._count and loader.persistent_workers)
        if self._count > 1 and not getattr(loader, "in_order", True):
            refuse("a loader with in_order=False, whose order depends on timing", "leave that option out")
        self._held = generators.HeldGenerators(loader=_public_parts(loader))
        self._next: Order = {"number": 0, "spawn": None, "workers": []}
        self._workers: LoaderWorkers | None = None
        self._indices: _Indices | None = None
        self._iterator: Iterator[Any] | None = None
        """That of persistent workers."""

    def next_order(self) -> Order:
        """Between two epochs."""
        if self._iterator is not None and self._workers:
            if (
                self._indices is not None
            ):  # The workers still load the batches that an epoch which was cut short had asked for.
                self._indices.close()
                deque(self._iterator, 0)
            self._next["workers"] = self._workers.newest()
        self._held.search()
        return self._next | {"held": self._held.capture(), "stream": self._stream and self._stream.between_epochs()}

    def restore(self, order: Order, is_own: bool) -> None:
        """Another rank's order has the same shuffle, and its workers' draws are not for this rank to repeat."""
        if self._stream:
            self._stream.restore(order.get("stream"))
        self._held.restore(order.get("held", {}))
        for generator, state in zip(_torch_generators(self._loader), order.get("own", ()), strict=False):
            generator.set_state(state)  # Checkpoints that have no `held` have these.
        self._iterator = None
        self._next = {"number": order.get("number", 0), "spawn": order.get("spawn")}
        self._next["workers"] = order.get("workers", []) if is_own else []

    def workers_at(self, batch: int) -> list[ReaderGenerators]:
        """What `open` needs of the workers to go on with that batch."""
        return self._workers.after(self._boundary(batch)) if self._workers and self.is_indexed else []

    def stream_at(self, batch: int) -> dict[str, Any] | None:
        return self._stream.place(batch) if self._stream else None

    def open(self, order: Order) -> Iterator[Any]:
        return self._open(order, 0, self._next["workers"])

    def reopen(
        self, order: Order, batch: int, workers: list[ReaderGenerators], loader_state: Any, stream: Any
    ) -> Callable[[], Iterator[Any]]:
        """After `restore`. It leaves the global generators as they are.

        The result catches up with that batch. Call it only once a batch is needed, which on a rank that is sent its
        batches is never.
        """
        loader, workers = self._loader, workers or self._next["workers"]
        if self._stream:
            self._next["number"] += 1
            return partial(self._catch_up_stream, self._stream, order, batch, workers, stream)
        loader_state = loader_state if self.has_state else None
        if loader_state is not None:
            loader.load_state_dict(loader_state)
        elif batch and not (self._is_plain and self.is_indexed):
            logger.info(
                "reading past %d trained batches: a stream or a loader with a state_dict would not need to", batch
            )
        # A stream leaves its batches out by reading them, and so does a loader whose state is of another rank.
        skipped = 0 if self.has_state and loader_state is None else self._boundary(batch)
        with generators.borrowed(order.get("start")):
            iterator = self._open(order, skipped, workers)
        iterator, has_to_read = _without_first(iterator, batch - skipped), batch > 0 and loader_state is None
        return partial(self._catch_up, iterator, order.get("first"), has_to_read)

    def _catch_up(self, iterator: Iterator[Any], first: bytes | None, has_to_read: bool) -> Iterator[Any]:
        with generators.borrowed(first):
            if self._indices is not None and self.is_indexed:
                if first:
                    self._indices.shuffle()
            elif has_to_read:
                return chain(list(islice(iterator, 1)), iterator)
        return iterator

    def _catch_up_stream(
        self, stream: MarkedStream, order: Order, batch: int, workers: list[ReaderGenerators], place: Any
    ) -> Iterator[Any]:
        def reopen(marks: Marks | None) -> Iterator[Any]:
            self._held.restore(order.get("held", {}))
            if first := order.get("first"):
                generators.restore(first)
            with generators.borrowed(order.get("start")):
                return self._open_marked(stream, workers, marks)

        with generators.borrowed(order.get("first")):
            return stream.catch_up(reopen, batch, place)

    @property
    def _has_its_workers(self) -> bool:
        return self._iterator is not None and self._loader._iterator is self._iterator

    def _boundary(self, batch: int) -> int:
        """New workers take their turns from the first, so an epoch can go on only where it was that one's turn."""
        return batch - batch % max(1, self._count) if self._is_plain and self.is_indexed else batch

    def _open(self, order: Order, skip: int, workers: list[ReaderGenerators]) -> Iterator[Any]:
        loader, number = self._loader, self._next["number"]
        self._next["number"] += 1
        if self._is_plain and self.is_indexed:
            return self._open_indexed(order, number, skip, workers)
        if self._stream:
            return self._open_marked(self._stream, workers, None)
        if self.has_state:
            return self._open_stateful(skip, workers)
        iterator = self._open_stream(workers) if self._is_plain and self._persists else iter(loader)
        if self._count:
            return _without_first(iterator, skip)
        return generators.isolated(iterator, number, skip)

    def _open_indexed(self, order: Order, number: int, skip: int, workers: list[ReaderGenerators]) -> Iterator[Any]:
        loader: Iterable[Any] = self._loader
        salt = None if all(_package_of(each) in _DRAW_AT_ONCE for each in _samplers(loader)) else number
        if self._has_its_workers and self._workers and self._indices is not None:
            self._workers.begin_epoch()
            self._indices.plan(skip, salt)
            return iter(loader)
        self._indices, spawn = _Indices(loader), self._next["spawn"]
        if spawn:  # Workers get their seed and their copy of the dataset when they start, and keep both.
            now = self._held.capture()
            with generators.borrowed(spawn["start"]):
                self._held.restore(spawn["held"])
                self._start_workers(workers, skip)
            self._held.restore(now)
        elif self._persists:
            self._next["spawn"] = {"start": order["start"], "held": order.get("held", {})}
        self._indices.plan(skip, salt)
        return iter(loader) if spawn else self._start_workers(workers, skip)

    def _open_stream(self, workers: list[ReaderGenerators]) -> Iterator[Any]:
        """A stream may draw after its last batch, unseen. So each epoch has new workers, which go on from there."""
        self._indices = _Indices(self._loader)
        self._indices.plan(0, None)
        with replaced(self._loader, persistent_workers=False):
            return self._start_workers(workers, 0)

    def _open_marked(self, stream: MarkedStream, workers: list[ReaderGenerators], marks: Marks | None) -> Iterator[Any]:
        def start_readers() -> Iterator[Any]:
            states = stream.generators if marks else workers
            return self._open_stream(states) if self._persists else self._start_workers(states, 0)

        return stream.open(start_readers, self._next["number"] - 1, marks)

    def _open_stateful(self, skip: int, workers: list[ReaderGenerators]) -> Iterator[Any]:
        if self._has_its_workers and self._workers:
            self._workers.begin_epoch()
        elif self.is_indexed and self._count:
            return self._start_workers(workers, skip)
        iterator: Iterator[Any] = iter(self._loader)
        return iterator

    def _start_workers(self, states: list[ReaderGenerators], batches: int) -> Iterator[Any]:
        loader = self._loader
        stand_ins: dict[str, Any] = {} if self._indices is None else {self._indices.name: self._indices}
        if self._count:
            self._workers = LoaderWorkers(loader, states, batches, self._ahead, self._stream)
            stand_ins |= self._workers.hooks
        # Whoever has looked at a batch or at the loader's state has made an iterator that knows nothing of this.
        vars(loader).update(_iterator=None, _initial_iter_for_state_dict=False)
        with replaced(loader, **stand_ins):
            iterator: Iterator[Any] = iter(loader)
        self._iterator = iterator if self._persists else None
        return iterator


class _Indices:
    """Stands for a loader's sampler. Until it has a plan, its epochs are empty."""

    def __init__(self, loader: Any) -> None:
        self.name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self.name)
        self._plan: tuple[int, int | None] | None = None
        self._items: Iterator[Any] = iter(())

    def plan(self, skip: int, salt: int | None) -> None:
        self._plan = skip, salt

    def shuffle(self) -> None:
        """A sampler does that when its first batch is asked for, which without workers is not until it is needed."""
        self._items = chain(list(islice(self._items, 1)), self._items)

    def close(self) -> None:
        self._items = iter(())

    def __iter__(self) -> _Indices:
        items = iter(self._sampler)
        if self._plan:
            skip, salt = self._plan
            self._items = _without_first(items, skip) if salt is None else generators.isolated(items, salt, skip)
        return self

    def __next__(self) -> Any:
        if self._plan:
            self._plan = 0, self._plan[1]
        return next(self._items)

    def __len__(self) -> int:
        return len(self._sampler)


def _without_first(items: Iterator[Any], count: int) -> Iterator[Any]:
    for _ in islice(items, count):
        keep_alive()
    yield from items


def _hides_its_samplers_state(loader: Any) -> bool:
    """Lightning wraps torchdata's sampler in one that has none, so loading the loader's state would shuffle anew."""
    is_wrapped = any("DistributedSamplerWrapper" in class_names(part) for part in parts(loader))
    return is_wrapped and not is_stateful(loader.dataset)


def _public_parts(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        return loader
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "generator", "sampler", "batch_sampler")}


def parts(loader: Any) -> Iterator[Any]:
    """A loader, its samplers, which libraries wrap in each other, and its stream."""
    yield loader
    for name in ("batch_sampler", "sampler", "_sampler"):
        if (part := getattr(loader, name, None)) is not None:
            yield from parts(part)
    if isinstance(dataset := getattr(loader, "dataset", None), IterableDataset) or hasattr(dataset, "_sampler"):
        yield from parts(dataset)


def _samplers(loader: Any) -> Iterator[Any]:
    return islice(parts(loader), 1, None)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _torch_generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in parts(loader))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())
