"""Real time, for the rules that have none."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from ..protocol.timers import Now


def now() -> Now:
    return Now(time.monotonic(), time.time())


class Alarm:
    """Calls back on the running loop, at the monotonic time that was set last."""

    def __init__(self, ring: Callable[[], object]) -> None:
        self._ring = ring
        self._handle: asyncio.TimerHandle | None = None

    def set(self, when: float | None) -> None:
        if self._handle:
            self._handle.cancel()
        loop = asyncio.get_running_loop()
        self._handle = None if when is None else loop.call_later(when - time.monotonic(), self._ring)
