"""`heartbeat()`, and the few bytes of shared memory through which the agent sees it."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable

_SIZE = 16
_BEATS, _LAST_BEAT = 0, 1


class ProgressCounter:
    """One worker's count of heartbeats, and the time of the last."""

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, _SIZE)
        self._cells = memoryview(mmap.mmap(fd, _SIZE)).cast("d")

    @property
    def beats(self) -> int:
        return int(self._cells[_BEATS])

    @property
    def last_beat(self) -> float:
        return self._cells[_LAST_BEAT]

    def beat(self) -> None:
        self._cells[_LAST_BEAT] = time.monotonic()
        self._cells[_BEATS] += 1


_reporting: tuple[ProgressCounter, Callable[[], None]] | None = None


def report_to(counter: ProgressCounter, on_first_beat: Callable[[], None]) -> None:
    global _reporting
    _reporting = counter, on_first_beat


def heartbeat() -> None:
    """Tells the agent that this worker makes progress. Outside an Elastic task it does nothing."""
    if _reporting is not None:
        counter, on_first_beat = _reporting
        counter.beat()
        if counter.beats == 1:
            on_first_beat()


def keep_alive() -> None:
    """For a wait that is no hang. Unlike a heartbeat, it does not start the clock."""
    if _reporting is not None and _reporting[0].beats:
        _reporting[0].beat()
