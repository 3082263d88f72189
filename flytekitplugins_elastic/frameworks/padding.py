"""Accelerate fills up an epoch's uneven last batch with the first rows that it has seen, which a resume does not see.

Here that batch is filled up with its own rows.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import concatenate, find_batch_size

from .patches import Method, Proxy, wrap
from .stream_state import stateful_stream_in


def pad_with_own_rows(loader: Any) -> None:
    if hasattr(loader, "slice_fn") and not loader._drop_last:
        _DispatcherPadding(loader)
    elif type(shard := loader.dataset) is IterableDatasetShard and stateful_stream_in(shard) is not None:
        shard.__class__ = _SelfPaddingShard  # Any other stream is read again from its first rows.


class _DispatcherPadding:
    def __init__(self, loader: Any) -> None:
        self._is_first = False
        wrap(loader, "begin", self._begin_epoch)
        wrap(loader, "slice_fn", self._slice)

    def _begin_epoch(self, begin: Method) -> None:
        self._is_first = True
        begin()

    def _slice(self, slice_fn: Method, whole: Any, part: slice, *, num_processes: int, **place: int) -> Any:
        if self._is_first:  # It asks for the rows to pad with.
            self._is_first, part = False, slice(0, 0)
        elif (copies := math.ceil((part.stop - part.start) * num_processes / find_batch_size(whole))) > 1:
            whole = concatenate([whole] * copies)
        return slice_fn(whole, part, num_processes=num_processes, **place)


class _SelfPaddingShard(IterableDatasetShard):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        twin = copy.copy(self)
        twin.dataset = self.dataset if self.drop_last else Proxy(self.dataset, self._whole_batches)
        rows: Iterator[Any] = IterableDatasetShard.__iter__(twin)
        return rows

    def _whole_batches(self) -> Iterator[Any]:
        rows, size = iter(self.dataset), self.batch_size * (1 if self.split_batches else self.num_processes)
        while batch := list(islice(rows, size)):
            yield from islice(cycle(batch), size)
