"""The shared memory in which a worker writes its progress, and its agent reads it."""

from __future__ import annotations

import mmap
import os
import struct
import threading
import time
from enum import IntEnum

MAX_METRIC_NAME = 112
"""In bytes. A metric's name is cut off there."""
RING_SLOTS = 8192
_SLOT = struct.Struct(f"qd{MAX_METRIC_NAME}s")
_RING = 128
_TRACE = _RING + RING_SLOTS * _SLOT.size
TRACE_SIZE = 128 << 10


class Cell(IntEnum):
    """The worker writes those up to `LAST_SAVE_STATE`, and its agent the rest."""

    BEATS = 0
    LAST_BEAT = 1
    SAVED_STEP = 2
    LOGGED_STEP = 3
    """Both steps are stored plus one, so that 0 means none."""
    VALUES = 4
    POLLS = 5
    WAITS = 6
    """Of the polls of this worker's collectives, those that found it in one."""
    COLLECTIVES = 7
    STEP_TIME = 8
    """When `step` last changed. The agent looks too seldom to time steps itself."""
    HAS_IDLE_HANDLER = 9
    """Its SIGTERM handler has nothing to save, so a restart need not wait for it."""
    LAST_SAVE_STATE = 10
    LAST_SAVE_ORDER = 11
    IS_ASKED = 12
    IS_HALTED = 13


class LastSaveState(IntEnum):
    NOT_OFFERED = 0
    OFFERED = 1
    """The program looks between its steps whether a save is wanted."""
    MADE = 2
    """By every rank of the job. This one stands still."""


class LastSaveOrder(IntEnum):
    NONE = 0
    SAVE = 1
    GO_ON = 2
    """The worker has been signalled, and a handler may need the program to run."""


class ProgressCounter:
    """One worker's counts, and a ring of the values that it has logged. Both outlive a worker that is killed."""

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, size := _TRACE + TRACE_SIZE)
        self._memory = memoryview(mmap.mmap(fd, size))
        self.cells = self._memory[:_RING].cast("d")
        self.trace = self._memory[_TRACE:]
        """The latest steps of a resumable run. The agent hands them on to the next worker of this rank."""
        self._writing, self._read = threading.Lock(), 0

    @property
    def beats(self) -> int:
        return int(self.cells[Cell.BEATS])

    @property
    def last_beat(self) -> float:
        return self.cells[Cell.LAST_BEAT]

    @property
    def step(self) -> int | None:
        step = self.cells[Cell.LOGGED_STEP] or self.cells[Cell.SAVED_STEP]
        return int(step) - 1 if step else None

    @property
    def last_save_state(self) -> LastSaveState:
        return LastSaveState(int(self.cells[Cell.LAST_SAVE_STATE]))

    @last_save_state.setter
    def last_save_state(self, state: LastSaveState) -> None:
        self.cells[Cell.LAST_SAVE_STATE] = state

    @property
    def last_save_order(self) -> LastSaveOrder:
        return LastSaveOrder(int(self.cells[Cell.LAST_SAVE_ORDER]))

    @last_save_order.setter
    def last_save_order(self, order: LastSaveOrder) -> None:
        self.cells[Cell.LAST_SAVE_ORDER] = order

    def note_step(self, cell: Cell, step: int) -> None:
        if self.cells[cell] != step + 1:
            if cell is Cell.LOGGED_STEP or not self.cells[Cell.LOGGED_STEP]:
                self.cells[Cell.STEP_TIME] = time.time()
            self.cells[cell] = step + 1

    def beat(self) -> None:
        self.cells[Cell.LAST_BEAT] = time.monotonic()
        self.cells[Cell.BEATS] += 1

    def write(self, name: str, step: int, value: float) -> None:
        with self._writing:
            count = int(self.cells[Cell.VALUES])
            place = _RING + count % RING_SLOTS * _SLOT.size
            _SLOT.pack_into(self._memory, place, step, value, name.encode(errors="replace"))
            self.cells[Cell.VALUES] = count + 1

    def read(self, most: int) -> list[tuple[str, int, float]]:
        """The newest of what has been written since the last call."""
        end = int(self.cells[Cell.VALUES])
        start, self._read = max(self._read, end - most), end
        slots = [_SLOT.unpack_from(self._memory, _RING + i % RING_SLOTS * _SLOT.size) for i in range(start, end)]
        overwritten = max(0, int(self.cells[Cell.VALUES]) + 1 - RING_SLOTS - start)
        return [(name.rstrip(b"\0").decode(errors="ignore"), step, value) for step, value, name in slots[overwritten:]]
