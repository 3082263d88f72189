"""Deadlines for a pure state machine, which is told the time and never reads it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Now(NamedTuple):
    monotonic: float
    """For deadlines."""
    wall: float
    """Only to date a failure."""


class Timers:
    """A timer runs for as long as every step asks about it, so none has to be cancelled."""

    def __init__(self, earlier: Mapping[str, float], now: Now) -> None:
        self._earlier, self._now = earlier, now.monotonic
        self.deadlines: dict[str, float] = {}

    def has_lasted(self, condition: str, seconds: float) -> bool:
        if condition not in self.deadlines:
            self.deadlines[condition] = self._earlier.get(condition, self._now + seconds)
        return self._now >= self.deadlines[condition]

    def is_due(self, action: str, seconds: float) -> bool:
        """As `has_lasted`, but true only once: the next question starts the timer again."""
        if is_due := self.has_lasted(action, seconds):
            del self.deadlines[action]
        return is_due

    def restart(self, condition: str, seconds: float) -> None:
        self.deadlines[condition] = self._now + seconds

    @property
    def wake_at(self) -> float | None:
        return min((deadline for deadline in self.deadlines.values() if deadline > self._now), default=None)
