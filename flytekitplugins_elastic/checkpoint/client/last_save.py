"""The save that an agent asks for when it knows that the round will stop: its pod is evicted, or a node joins.

Agents ask at different moments, and one may ask alone. So the ranks agree through a collective, and never act on what
only their own agent says. They make that collective about twice a second, however short a step is.
"""

from __future__ import annotations

import math
import os
import time

from ...progress import keep_alive, own_counter
from ...progress.counter import LastSaveOrder, LastSaveState
from ...system import collectives

POLL_INTERVAL = 0.5
LONGEST_PAUSE = 60.0
"""After a last save. If the round has not stopped by then, training goes on."""


class LastSave:
    def __init__(self) -> None:
        self.is_due = False
        """The same on every rank. It holds until `pause`."""
        self._calls, self._interval = 0, 1
        self._polled_at: float | None = None

    def poll(self) -> bool:
        """Every rank calls this between the same steps."""
        self._calls += 1
        if self._calls >= self._interval and not self.is_due:
            self._agree()
        return self.is_due

    def pause(self) -> None:
        """After any save, and does nothing but after the last. A step that began then would only be done again."""
        if not self.is_due:
            return
        collectives.largest([0])  # No agent may stop the round before every rank has saved.
        self.is_due, self._polled_at = False, None
        if counter := own_counter():
            counter.last_save_state, deadline = LastSaveState.MADE, time.monotonic() + LONGEST_PAUSE
            while counter.last_save_order is not LastSaveOrder.GO_ON and time.monotonic() < deadline:
                keep_alive()
                time.sleep(0.01)
            counter.last_save_state = LastSaveState.OFFERED

    def withdraw(self) -> None:
        """Training is over, so an agent that asked would wait in vain."""
        self.is_due, self._calls, self._interval, self._polled_at = False, 0, 1, None
        if counter := own_counter():
            counter.last_save_state = LastSaveState.NOT_OFFERED

    def _agree(self) -> None:
        counter, calls, self._calls = own_counter(), self._calls, 0
        if counter is None or collectives.world_size() != int(os.environ.get("WORLD_SIZE", 1)):
            return  # Nobody asks outside a job, and without a process group the ranks cannot agree.
        counter.last_save_state, last, self._polled_at = LastSaveState.OFFERED, self._polled_at, time.monotonic()
        if last is not None:  # The step that a worker starts from is saved already, or needs no saving.
            is_asked = counter.last_save_order is LastSaveOrder.SAVE
            is_due, seconds = collectives.largest([float(is_asked), (self._polled_at - last) / calls])
            # It grows slowly, since a few quick calls, as over skipped batches, say little about the next.
            self.is_due, self._interval = bool(is_due), min(2 * calls, math.ceil(POLL_INTERVAL / max(seconds, 1e-6)))


last_save = LastSave()
