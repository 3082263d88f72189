"""Lets tasks wait for a condition on state that only their own loop changes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from ...system.threads import within


class Changes:
    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        async def wait() -> None:
            while not condition():
                await self._changed.wait()

        if not condition() and timeout != 0:
            with contextlib.suppress(asyncio.TimeoutError):
                await within(timeout, wait())
        return bool(condition())
