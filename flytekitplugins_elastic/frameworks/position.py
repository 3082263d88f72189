"""Where a data loader is in its epoch, and how to get a new one to the same place.

A shuffle draws from random generators as the epoch begins, and so may each batch as it is loaded. Libraries also load
ahead of the step that they train. So the generators are noted at the start of the epoch and before each recent batch.
A resume repeats the shuffle, skips the batches that were trained, and loads the others as they were loaded then.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import generators
from .epochs import Epochs, Order, parts
from .generators import HeldState
from .patches import Proxy
from .trace import digest_of

Saved = dict[str, Any]


@dataclass(slots=True)
class _BeforeBatch:
    """How things stood before a batch was loaded, and then that batch's digest."""

    index: int
    generators: bytes
    held: HeldState
    loader: Any
    digest: int = 0


class Position:
    """Give `tracked` to the library in the loader's place."""

    def __init__(self, loader: Any, ranks: int, ahead: int) -> None:
        """`ranks` share the data through such loaders. At most `ahead` batches are loaded and not yet trained."""
        self._loader, self._epochs = loader, Epochs(loader, ahead)
        self.tracked: Any = Proxy(loader, self._iterate)
        self.stride = ranks * _batch_size(loader)
        """The samples that the job takes for each batch of this loader."""
        self._reads_all = ranks == 1
        self.fetched, self.is_exhausted = 0, False
        self.is_held = False
        """While it is, an iterator does nothing until it is used. That keeps the loader fresh for `resume`."""
        loads_here = self._epochs.is_indexed and not loader.num_workers
        self._held = generators.HeldGenerators(
            **({"dataset": loader.dataset, "collate_fn": loader.collate_fn} if loads_here else {})
        )
        self.is_indexed = self._epochs.is_indexed
        self._order: Order = {}
        self._recent: deque[_BeforeBatch] = deque(maxlen=ahead + 2)
        self._resumed: Saved | None = None
        self._iterator: weakref.ref[Any] | None = None

    @property
    def is_iterated(self) -> bool:
        return self._iterator is not None and self._iterator() is not None

    def digests(self, start: int, count: int) -> list[int]:
        """Of those batches of this epoch, which were loaded lately."""
        return [each.digest for each in self._recent if start <= each.index < start + count]

    def state(self, trained: int | None, goes_on_with: bytes | None = None) -> Saved:
        """`trained` counts this epoch's batches, and is None between epochs. The next batch gets `goes_on_with`."""
        if trained is None:
            return {"trained": None, "order": self._epochs.next_order(), "reads_all": self._reads_all}
        ahead = [each for each in self._recent if each.index >= trained]
        loader_state = ahead[0].loader if ahead else self._loader_state()
        if goes_on_with:
            ahead = [
                *ahead[: self.fetched - trained],
                _BeforeBatch(self.fetched, goes_on_with, self._held.capture(), None),
            ]
        return {
            "trained": trained,
            "stride": self.stride,
            "order": self._order,
            "ahead": [each.generators for each in ahead],
            "held": [each.held for each in ahead],
            "workers": self._epochs.workers_at(trained),
            "loader": loader_state,
            "stream": self._epochs.stream_at(trained),
            "reads_all": self._reads_all,
        }

    def trained_in(self, saved: Saved) -> int:
        """The batches of this loader that the saved ones amount to. It rounds down, so nothing is left out."""
        if saved["trained"] is None or saved["stride"] == self.stride:
            return saved["trained"] or 0
        return int(saved["trained"] * saved["stride"] // self.stride)

    def resume(self, saved: Saved, is_own: bool, trained: int | None = None) -> None:
        """The next iterator goes on from there. Of another rank's position, only the order and the count are used."""
        self.is_held = False
        # A loader that reads for all ranks has the same stream at any number of them.
        has_same_rows = is_own or (self._reads_all and saved.get("reads_all"))
        if not has_same_rows:
            saved = saved | {"order": saved["order"] | {"stream": None}}
        if not has_same_rows or saved.get("stride") != self.stride:
            saved = saved | {"stream": None}
        if saved["trained"] is None:
            self._epochs.restore(saved["order"], is_own)
            return
        is_exact = is_own and saved["stride"] == self.stride
        self._resumed = saved | {"trained": self.trained_in(saved) if trained is None else trained, "is_own": is_exact}
        self._resumed |= {} if is_exact else {"ahead": [], "held": [], "workers": [], "loader": None}

    def skip(self, batches: int) -> None:
        """The next iterator has a new order, and leaves that many of its batches out."""
        order = self._epochs.next_order() | dict.fromkeys(("start", "first"), generators.capture())
        self.resume({"trained": batches, "stride": self.stride, "order": order}, is_own=False)

    def _iterate(self) -> Iterator[Any]:
        iterator = self._later() if self.is_held else self._open()
        self._iterator = weakref.ref(iterator)
        return iterator

    def _later(self) -> Iterator[Any]:
        yield from self._open()

    def _open(self) -> Iterator[Any]:
        saved, self._resumed = self._resumed, None
        return self._go_on(saved) if saved else self._begin()

    def _begin(self) -> Iterator[Any]:
        self._reset(self._epochs.next_order() | {"start": generators.capture()}, 0)
        return self._follow(self._epochs.open(self._order), [], [])

    def _go_on(self, saved: Saved) -> Iterator[Any]:
        self._reset(dict(saved["order"]), saved["trained"])
        if saved["ahead"] and not self.fetched:  # The first batch is loaded again, and the shuffle is a part of that.
            self._order.pop("first", None)
        self._epochs.restore(self._order, saved["is_own"])
        workers = saved.get("workers", [])
        catch_up = self._epochs.reopen(self._order, self.fetched, workers, saved["loader"], saved.get("stream"))

        def follow() -> Iterator[Any]:
            yield from self._follow(catch_up(), list(saved["ahead"]), list(saved.get("held", ())))

        return follow()

    def _reset(self, order: Order, fetched: int) -> None:
        self._order, self.fetched, self.is_exhausted = order, fetched, False
        self._recent.clear()

    def _follow(self, iterator: Iterator[Any], ahead: list[bytes], held: list[generators.HeldState]) -> Iterator[Any]:
        while True:
            if ahead:
                generators.restore(ahead.pop(0))
            if held:
                self._held.restore(held.pop(0))
            if len(self._recent) < 2:
                self._held.search()
            self._recent.append(
                fetch := _BeforeBatch(self.fetched, generators.capture(), self._held.capture(), self._loader_state())
            )
            self._order.setdefault("first", fetch.generators)
            try:
                batch = next(iterator)
            except StopIteration:
                self.is_exhausted = True
                return
            fetch.digest = digest_of(batch)
            self.fetched += 1
            yield batch

    def _loader_state(self) -> Any:
        return self._loader.state_dict() if self._epochs.has_state else None


def _batch_size(loader: Any) -> int:
    return next((size for part in parts(loader) if isinstance(size := getattr(part, "batch_size", None), int)), 1)
