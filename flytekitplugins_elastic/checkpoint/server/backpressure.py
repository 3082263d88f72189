"""Makes a write wait until the retention rules have room for it, so that it costs neither a step nor more memory."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from ...system.log import logger
from ..format.messages import Key, Version
from .changes import Changes
from .memory import room
from .memory.pool import BufferPool

RANKS_PATIENCE = 30.0
"""How long a part waits for all ranks to save the step before. A copy is waited for as long as its bytes flow."""
READERS_PATIENCE = 1.0
"""How long a step without ranked parts waits. Only a reader, or a rank that does not save, can be in its way."""


class Backpressure:
    def __init__(self, pool: BufferPool, changes: Changes) -> None:
        self._pool, self._changes = pool, changes
        self._copies = 0
        self._given_up: set[Version | None] = set()
        """Once a wait has run out, none begins until another step is confirmed."""
        self._stalled_since: float | None = None
        self._has_warned = False

    def admits(self, key: Key, size: int) -> bool:
        state = self._pool.state
        is_behind_copy = self._copies and room.is_behind_copy(state, key)
        return room.has_room(state, key, size) or (state.confirmed in self._given_up and not is_behind_copy)

    async def wait(self, key: Key, size: int) -> None:
        """Another task may take the room before the caller runs again, so call it until `admits`."""

        def is_over() -> bool:
            if self.admits(key, size):
                return True
            if key.kind != "state" and room.is_behind_copy(self._pool.state, key):
                self._stalled_since = self._stalled_since or time.monotonic()
            return False

        patience = RANKS_PATIENCE if key.step.has_ranked_parts else READERS_PATIENCE
        if await self._changes.until(is_over, patience):
            return
        if self._copies and room.is_behind_copy(self._pool.state, key):
            logger.info("step %d waits for the copy of an earlier step to a second node", key.step.version.step)
            return
        self._given_up = {self._pool.state.confirmed}
        if key.step.has_ranked_parts and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "step %d has waited %g s for room, as a rank has yet to save an earlier step or one is still being "
                "read. It takes the place of a step that is not complete, or more memory",
                *(key.step.version.step, patience),
            )

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        self._copies += 1
        try:
            yield
        finally:
            self._copies -= 1
            self._changes.announce()

    def begin_round(self) -> None:
        self._given_up, self._stalled_since = set(), None

    def take_stall(self) -> float:
        """For how many seconds a copy has kept training waiting, since the last call."""
        since, self._stalled_since = self._stalled_since, None
        return time.monotonic() - since if since else 0.0
