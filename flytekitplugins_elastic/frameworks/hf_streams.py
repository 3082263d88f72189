"""Makes the state of a `datasets.IterableDataset` exact, or says why it cannot be.

Such a stream is a tree of stages. Their own states leave out the rows in a shuffle buffer, and whatever a mapped
function remembers.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from functools import cache, partialmethod
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import BufferShuffledExamplesIterable, ExamplesIterable
from torch.utils.data import get_worker_info

from ..progress import keep_alive
from .closures import memory_of
from .patches import Method, replaced, wrap
from .stream_state import NoState, StreamState


class HFStreamState(StreamState):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._own_start: Any = None
        """The state that the program itself has loaded."""
        self._obstacle: NoState | None = None
        self._memories: list[tuple[Any, int]] = []
        dataset._ex_iterable = self._adopt(dataset._ex_iterable)

    def _adopt(self, stage: Any) -> Any:
        """A copy, since stages hold their state, and a stream for evaluation may have been made of the same ones."""
        stage = copy(stage)
        if hasattr(stage, "ex_iterable"):
            stage.ex_iterable = self._adopt(stage.ex_iterable)
        if hasattr(stage, "ex_iterables"):
            stage.ex_iterables = [*map(self._adopt, stage.ex_iterables)]
        if hasattr(stage, "function"):
            self._memories.append((stage, memory_of(stage.function, stage.fn_kwargs)))
        if getattr(stage, "is_batch_accumulate_arrow_table_function", False):
            self._obstacle = NoState("its state lacks the rows that batch(by_column=) has read ahead")
        if type(stage) is BufferShuffledExamplesIterable:
            if _is_the_librarys_order():
                stage.__class__ = ResumableShuffle
            else:
                self._obstacle = NoState("this release of datasets drops its shuffle buffer. Install datasets 5.2")
        return stage

    def take(self) -> bytes | NoState:
        for stage, memory in self._memories:
            if self._obstacle is None and memory_of(stage.function, stage.fn_kwargs) != memory:
                function = getattr(stage, "mask_function", stage.function)
                name = getattr(function, "__qualname__", type(function).__qualname__)
                self._obstacle = NoState(f"the function {name} remembers something from row to row")
        return self._obstacle or super().take()

    def load(self, state: bytes) -> None:
        self._own_start = self._dataset._starting_state_dict
        super().load(state)
        if get_worker_info():
            wrap(self._dataset, "_prepare_ex_iterable_for_iteration", self._prepare_without_the_state)

    def _prepare_without_the_state(self, prepare: Method) -> Any:
        """A worker would first load its state into the whole stream, which has other shards."""
        with replaced(self._dataset, _starting_state_dict=None):
            return prepare()

    def after_the_first_batch(self) -> None:
        """The loaded state would apply to every later iterator too."""
        if self._was_loaded:
            self._dataset._starting_state_dict, self._was_loaded = self._own_start, False

    def between_epochs(self) -> None:
        """Every iterator starts over."""

    def go_back(self, state: bytes | NoState | None, has_ended: bool) -> None:
        self.after_the_first_batch()


class ResumableShuffle(BufferShuffledExamplesIterable):  # type: ignore[misc]
    """The library's shuffle, with a state that is small and exact.

    Each round fills the buffer, shuffles it and gives out half. The state is the start of the round that read the
    oldest row which is still there, about log2(buffer_size) rounds ago. A resume does the rounds since then again. It
    needs no values for what the buffer held before, since all of that has been given out.
    """

    _state_dict: Any

    def _init_state_dict(self) -> Any:
        self._state_dict = dict(self.ex_iterable._init_state_dict())
        return self._state_dict

    def load_state_dict(self, state_dict: Any) -> Any:
        """Without the library's warning that the buffer is lost."""
        return super(BufferShuffledExamplesIterable, self).load_state_dict(state_dict)

    def __iter__(self) -> Iterator[Any]:
        def take(rows: list[Any], order: Any) -> list[Any]:
            return [*map([*chain.from_iterable(rows)].__getitem__, order.tolist())]

        return self._shuffle(lambda: ((None, [row]) for row in self.ex_iterable), take, lambda _, rows: rows)

    def _iter_arrow(self) -> Iterator[Any]:
        def take(tables: list[Any], order: Any) -> Any:
            return pa.concat_tables(tables).take(order)

        return self._shuffle(self.ex_iterable.iter_arrow, take, lambda key, table: [(key, table)])

    def _shuffle(self, open_source: Callable[[], Iterator[Any]], take: Method, items_of: Method) -> Iterator[Any]:
        rng, state = deepcopy(self.generator), self._state_dict or dict(self.ex_iterable._init_state_dict())
        given = to_skip = unknown = 0
        # Ours is under a key that the library ignores, so a program's own checkpoints load with or without this class.
        if isinstance(saved := state.get("type"), dict):
            start, to_skip = saved["start"], saved["given"]
            rng.bit_generator.state, given, unknown = start["rng"], start["given"], start["kept"]
            self.ex_iterable.load_state_dict(start["source"])
        else:
            self.ex_iterable.load_state_dict(state)
        source, key, is_last, number = open_source(), None, False, 0
        pieces: list[Any] = []
        read_in = np.full(unknown, 0)
        """For each row in the buffer, the number of its round."""
        starts: deque[tuple[int, dict[str, Any]]] = deque()
        while not is_last:
            count, is_last = len(read_in), True
            start = {"source": self.ex_iterable.state_dict(), "rng": rng.bit_generator.state}
            starts.append((number, start | {"given": given, "kept": count}))
            for key, piece in source:  # noqa: B007
                pieces.append(piece)
                if (count := count + len(piece)) >= self.buffer_size:
                    is_last = False
                    break
            if not count:
                return
            order, cut = rng.permutation(count), count if is_last else count - self.buffer_size // 2
            read_in = np.append(read_in, np.full(count - len(read_in), number))[order]
            rows, unknown, oldest = take(pieces, np.maximum(order - unknown, 0)), 0, read_in.min()
            while starts[0][0] < oldest:
                starts.popleft()
            place = {"start": starts[0][1], "given": given}
            state.update(self.ex_iterable._state_dict, type=place)
            for item in items_of(key, rows[:cut]):
                place["given"] = given = given + 1
                if given > to_skip:
                    yield item
            keep_alive()
            pieces, read_in, number = [rows[cut:]], read_in[cut:], number + 1

    def _derive(self, method: str, *args: Any, **kwargs: Any) -> Any:
        derived = getattr(super(), method)(*args, **kwargs)
        derived.__class__ = ResumableShuffle
        return derived

    shift_rngs = partialmethod(_derive, "shift_rngs")
    shuffle_data_sources = partialmethod(_derive, "shuffle_data_sources")
    shard_data_sources = partialmethod(_derive, "shard_data_sources")
    reshard_data_sources = partialmethod(_derive, "reshard_data_sources")


@cache
def _is_the_librarys_order() -> bool:
    """Older releases shuffle in another way, and `resumable` must not change the order of a program's data."""
    source = ExamplesIterable(lambda: zip(range(23), range(23), strict=True), {})
    kinds = BufferShuffledExamplesIterable, ResumableShuffle
    theirs, ours = (list(kind(source, buffer_size=5, generator=np.random.default_rng(0))) for kind in kinds)
    return theirs == ours
