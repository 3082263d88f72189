"""Finds the rank that the others wait for.

Collectives make every rank's step equally long, so step times tell nothing. But the slow rank is the one that is
rarely found inside a collective, and that needs no common clock.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from .events import Straggler

UNSEEN = -1
"""In place of a rank's polls, once it is clear that they cannot tell when it waits."""


class Counts(NamedTuple):
    """Of one rank, since its round began."""

    polls: int = 0
    waits: int = 0
    collectives: int = 0


class _Test(NamedTuple):
    """A rank fails it by being this much busier than the median of the others, in each of three spans in a row."""

    span: float
    ratio: float
    margin: float


# A busy machine favours some ranks for a while, so a small difference has to last for longer.
_TESTS = (_Test(span=2, ratio=3, margin=0.4), _Test(span=40, ratio=1.25, margin=0.15))
_SPANS = 3
MIN_POLLS = 10
NAMING_INTERVAL = 300.0


class StragglerFinder:
    """For one round."""

    def __init__(self) -> None:
        self._marks: dict[_Test, deque[tuple[float, Mapping[int, Counts]]]] = {t: deque(maxlen=2) for t in _TESTS}
        self._suspects: dict[_Test, deque[tuple[float, dict[int, float]]]] = {t: deque(maxlen=_SPANS) for t in _TESTS}
        self._named_at: dict[int, float] = {}

    def find(self, now: float, counts: Mapping[int, Counts]) -> list[Straggler]:
        found: dict[int, Straggler] = {}
        for test in _TESTS:
            marks, spans = self._marks[test], self._suspects[test]
            if marks and now - marks[-1][0] < 0.9 * test.span:
                continue
            marks.append((now, dict(counts)))
            if len(marks) > 1:
                spans.append((now - marks[0][0], _suspects(test, marks[0][1], counts)))
            for rank in spans[0][1] if len(spans) == _SPANS else ():
                if all(rank in suspects for _, suspects in spans) and self._is_due(rank, now):
                    cost = sum(length * suspects[rank] for length, suspects in spans)
                    found[rank] = Straggler(rank, cost / sum(length for length, _ in spans), cost)
        self._named_at |= dict.fromkeys(found, now)
        return sorted(found.values(), key=lambda each: -each.share)

    def _is_due(self, rank: int, now: float) -> bool:
        return rank not in self._named_at or now - self._named_at[rank] >= NAMING_INTERVAL


def _suspects(test: _Test, before: Mapping[int, Counts], after: Mapping[int, Counts]) -> dict[int, float]:
    """Each with the share of the time that it costs. A rank that enters no collective is not slow: it has paused."""
    busy, moving = {}, set()
    for rank, new in after.items():
        old = before.get(rank, Counts())
        if (polls := new.polls - old.polls) >= MIN_POLLS:
            busy[rank] = 1 - (new.waits - old.waits) / polls
            moving |= {rank} if new.collectives != old.collectives else set()
    if len(busy) < 2:
        return {}
    usual = statistics.median_low(busy.values())
    return {rank: busy[rank] - usual for rank in moving if busy[rank] >= max(test.ratio * usual, usual + test.margin)}
