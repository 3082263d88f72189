"""Where a data loader is in its epoch, and how to get a new one to the same place.

A shuffle draws from random generators as the epoch begins, and so may each batch as it is loaded. Libraries also load
ahead of the step that they train. So the generators are noted at the start of the epoch and before each recent batch.
A resume repeats the shuffle, skips the batches that were trained, and loads the others as they were loaded then.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..checkpoint.format.classes import is_stateful
from ..log import logger
from ..progress import keep_alive
from . import generators

Saved = dict[str, Any]


class Position:
    """Give `tracked` to the library in the loader's place."""

    def __init__(self, loader: Any, ranks: int, ahead: int, skipped: int = 0) -> None:
        """`ranks` share the data through such loaders. At most `ahead` batches are loaded and not yet trained."""
        self._loader, self._skipped = loader, skipped
        self.tracked: Any = _Proxy(loader, self._iterate)
        self.stride = ranks * _batch_size(loader)
        """The samples that the job takes for each batch of this loader."""
        self.fetched, self.is_exhausted = skipped, False
        self.is_held = False
        """While it is, an iterator does nothing until it is used. That keeps the loader fresh for `resume`."""
        self._order: Saved = {}
        self._recent: deque[tuple[int, bytes, Any]] = deque(maxlen=ahead + 2)
        self._resumed: Saved | None = None
        self._iterator: Callable[[], object] = lambda: None

    @property
    def is_iterated(self) -> bool:
        return self._iterator() is not None

    def state(self, trained: int | None, goes_on_with: bytes | None = None) -> Saved:
        """`trained` counts this epoch's batches, and is None between epochs. The next batch gets `goes_on_with`."""
        if trained is None:
            return {"trained": None, "order": {"own": [each.get_state() for each in _own_generators(self._loader)]}}
        ahead = [(state, own) for index, state, own in self._recent if index >= trained]
        states = [state for state, _ in ahead]
        if goes_on_with:
            states = [*states[: self.fetched - trained], goes_on_with]
        own = ahead[0][1] if ahead else self._loader_state()
        return {"trained": trained, "stride": self.stride, "order": self._order, "ahead": states, "loader": own}

    def trained_in(self, saved: Saved) -> int:
        """The batches of this loader that the saved ones amount to. It rounds down, so nothing is left out."""
        if saved["trained"] is None or saved["stride"] == self.stride:
            return saved["trained"] or 0
        return int(saved["trained"] * saved["stride"] // self.stride)

    def resume(self, saved: Saved, is_own: bool, trained: int | None = None) -> None:
        """The next iterator goes on from there. Of another rank's position, only the order and the count are used."""
        self.is_held = False
        for generator, state in zip(_own_generators(self._loader), saved["order"].get("own", ()), strict=False):
            generator.set_state(state)
        if saved["trained"] is not None:
            is_exact = is_own and saved["stride"] == self.stride
            self._resumed = saved | {"trained": self.trained_in(saved) if trained is None else trained}
            self._resumed |= {} if is_exact else {"ahead": [], "loader": None}

    def _iterate(self) -> Iterator[Any]:
        iterator = self._later() if self.is_held or self._resumed else self._begin()
        self._iterator = weakref.ref(iterator)
        return iterator

    def _later(self) -> Iterator[Any]:
        saved, self._resumed = self._resumed, None
        yield from self._go_on(saved) if saved else self._begin()

    def _begin(self) -> Iterator[Any]:
        self._order = self.state(None)["order"] | {"start": generators.capture()}
        self._reset(self._skipped)
        return self._follow(iter(self._loader), [])

    def _reset(self, fetched: int) -> None:
        self.fetched, self.is_exhausted = fetched, False
        self._recent.clear()

    def _go_on(self, saved: Saved) -> Iterator[Any]:
        loader, count, order = self._loader, saved["trained"], saved["order"]
        self._order = dict(order)
        self._reset(count)
        is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if saved["loader"] is not None:
            loader.load_state_dict(saved["loader"])
        elif is_indexed and (count or not saved["ahead"]):
            # Without workers, a sampler shuffles when the first batch is asked for, not when the iterator is made.
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            first = None if loader.num_workers else order.get("first")
            vars(loader)[name] = _Proxy(getattr(loader, name), _Skipper(getattr(loader, name), count, first))
        with generators.borrowed(order.get("start")):
            iterator = iter(loader)
        if saved["loader"] is None and not is_indexed and count:
            logger.info(
                "reading past %d batches that were trained: a loader with a state_dict would not need to", count
            )
            with generators.borrowed(order.get("first")):
                for _ in islice(iterator, count):
                    keep_alive()
        return self._follow(iterator, list(saved["ahead"]))

    def _follow(self, iterator: Iterator[Any], ahead: list[bytes]) -> Iterator[Any]:
        while True:
            if ahead:
                generators.restore(ahead.pop(0))
            self._recent.append((self.fetched, state := generators.capture(), self._loader_state()))
            self._order.setdefault("first", state)
            try:
                batch = next(iterator)
            except StopIteration:
                self.is_exhausted = True
                return
            self.fetched += 1
            yield batch

    def _loader_state(self) -> Any:
        return self._loader.state_dict() if is_stateful(self._loader) else None


class _Skipper:
    """Makes a sampler's iterators, of which the first that is used leaves the trained batches out."""

    def __init__(self, sampler: Any, count: int, shuffled_with: bytes | None) -> None:
        self._sampler, self._count, self._shuffled_with, self._is_done = sampler, count, shuffled_with, False

    def __call__(self) -> Iterator[Any]:
        indices: Iterator[Any] = iter(self._sampler)
        return indices if self._is_done else self._skip(indices)

    def _skip(self, indices: Iterator[Any]) -> Iterator[Any]:
        self._is_done = True
        with generators.borrowed(self._shuffled_with):
            following = list(islice(indices, self._count, self._count + 1))
        yield from chain(following, indices)


class _Proxy:
    """The same object in all but its iterators."""

    def __init__(self, inner: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        vars(self).update(_inner=inner, _iterate=iterate)

    def __iter__(self) -> Any:
        return self._iterate()

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._inner.__class__


def _parts(loader: Any) -> Iterator[Any]:
    """A loader's samplers, which libraries wrap in each other, and its dataset."""
    yield loader
    for name in ("batch_sampler", "sampler", "_sampler"):
        if (part := getattr(loader, name, None)) is not None:
            yield from _parts(part)
    if isinstance(dataset := getattr(loader, "dataset", None), IterableDataset) or hasattr(dataset, "_sampler"):
        yield from _parts(dataset)


def _own_generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in _parts(loader))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _batch_size(loader: Any) -> int:
    return next((size for part in _parts(loader) if isinstance(size := getattr(part, "batch_size", None), int)), 1)
