"""Which of a step's micro-batches a rank takes when the job has fewer ranks than it may have. It is pure.

The job at its full size would train `full` micro-batches side by side, one on each rank, and we call these a batch.
They are numbered through the epoch and dealt to the present ranks in turn, so each rank's loader simply has every
`ranks`-th of them, however the batches are grouped into steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    rank: int
    ranks: int
    full: int

    @property
    def weight(self) -> float:
        """Of each micro-batch's loss. The mean gradient over `ranks` is then the mean over `full`."""
        return self.ranks / self.full

    def deal(self, batches: Iterable[Iterable[T]]) -> Iterator[T]:
        """This rank's micro-batches of an epoch."""
        return islice(chain.from_iterable(batches), self.rank, None, self.ranks)

    def taken(self, batches: int) -> int:
        """How many micro-batches this rank gets of an epoch's first batches."""
        return len(range(self.rank, batches * self.full, self.ranks))

    def passes(self, batches: int) -> int:
        """How many forward passes every rank makes in a step of so many batches."""
        return math.ceil(batches * self.full / self.ranks)

    def busy_ranks(self, first: int, batches: int) -> list[int]:
        """Those whose first pass of a step has a weight. All later passes have one."""
        shares = (replace(self, rank=rank) for rank in range(self.ranks))
        return [each.rank for each in shares if each.taken(first + batches) - each.taken(first) == self.passes(batches)]

    def step(self, first: int, batches: int) -> list[list[int | None]]:
        """For each batch of a step, the numbers of the micro-batches that this rank trains in its place.

        A forward pass may have collectives, as under FSDP2, so the lists are equally long on every rank. A rank that is
        one short begins with None, for a pass of weight 0. With `ranks < full`, a real one follows in the same list.
        """
        own = range(self.rank, (first + batches) * self.full, self.ranks)[self.taken(first) :]
        total = self.passes(batches)
        padded = [*[None] * (total - len(own)), *own]
        cuts = (math.ceil(index * total / batches) for index in range(batches + 1))
        return [padded[start:end] for start, end in pairwise(cuts)]
