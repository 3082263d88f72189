"""`heartbeat()` and `log_metrics()`, and the shared memory through which the agent sees them."""

from __future__ import annotations

import mmap
import numbers
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from . import cuda

MAX_NAME = 112
"""In bytes. A metric's name is cut off there."""
RING_SLOTS = 8192
_SLOT = struct.Struct(f"qd{MAX_NAME}s")
_RING = 128
_TRACE = _RING + RING_SLOTS * _SLOT.size
_TRACE_SIZE = 128 << 10


class Cell(IntEnum):
    """The worker writes all but the last two."""

    BEATS = 0
    LAST_BEAT = 1
    SAVED_STEP = 2
    LOGGED_STEP = 3
    """Both steps are stored plus one, so that 0 means none."""
    VALUES = 4
    LOOKS = 5
    WAITS = 6
    """Of the looks at this worker's collectives, those that found it in one."""
    COLLECTIVES = 7
    STEP_TIME = 8
    """When `step` last changed. The agent looks too seldom to time steps itself."""
    HAS_IDLE_HANDLER = 9
    """Its SIGTERM handler has nothing to save, so a restart need not wait for it."""
    IS_ASKED = 10
    IS_HALTED = 11


class ProgressCounter:
    """One worker's counts, and a ring of the values that it has logged. Both outlive a worker that is killed."""

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, size := _TRACE + _TRACE_SIZE)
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


_reporting: tuple[ProgressCounter, Callable[[], None]] | None = None
_on_verdict: Callable[[bool, int, str], None] | None = None
_on_their_way: deque[tuple[str, int, Any, Any]] = deque()
"""Values that a GPU has yet to copy here, each with the event that follows its copy."""


def report_to(
    counter: ProgressCounter, on_first_beat: Callable[[], None], on_verdict: Callable[[bool, int, str], None]
) -> None:
    global _reporting, _on_verdict
    _reporting, _on_verdict = (counter, on_first_beat), on_verdict


def trace_memory() -> memoryview:
    return _reporting[0].trace if _reporting else memoryview(bytearray(_TRACE_SIZE))


def tell_verdict(is_verified: bool, step: int, text: str) -> None:
    """On a resume, for the log and the report."""
    if _on_verdict:
        _on_verdict(is_verified, step, text)


def heartbeat() -> None:
    """Tells the agent that this worker makes progress. Outside an Elastic task it does nothing."""
    if _reporting is not None:
        counter, on_first_beat = _reporting
        counter.beat()
        if counter.beats == 1:
            on_first_beat()


def log_metrics(values: Mapping[str, Any], step: int) -> None:
    """Adds numbers or scalar tensors to the report's curves, and counts as a heartbeat. It never waits for a GPU."""
    if not (type(step) is int or isinstance(step, numbers.Integral)) or not 0 <= step < 2**53:
        raise ValueError(f"step={step!r} is not valid: use a whole number, 0 or more.")
    for name, value in values.items():
        if not isinstance(name, str):
            raise TypeError(f"log_metrics cannot use {name!r} as a name: use a text.")
        if type(value) is not float and not _is_scalar(value):
            what = f"{type(value).__name__} of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise TypeError(
                f"log_metrics cannot draw {name!r}, which is {what:.100}: pass a number or a scalar tensor."
            )
        if _reporting is None:
            continue
        if getattr(value, "is_cuda", False):
            _start_copy(name, step, value)
        else:
            _reporting[0].write(name, step, value.item() if hasattr(value, "item") else value)
    if _reporting is not None:
        _reporting[0].note_step(Cell.LOGGED_STEP, step)
        collect_gpu_values()
        heartbeat()


def scalars_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): value for name, value in values.items() if _is_scalar(value)}


def _is_scalar(value: Any) -> bool:
    if hasattr(value, "numel"):
        return bool(value.numel() == 1 and not value.is_complex())
    return isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and value.dtype.kind in "biuf")


def collect_gpu_values() -> None:
    while _reporting and _on_their_way and _on_their_way[0][3].query():
        name, step, value, _ = _on_their_way.popleft()
        _reporting[0].write(name, step, value.item())


def note_save(step: int) -> None:
    if _reporting is not None:
        _reporting[0].note_step(Cell.SAVED_STEP, step)
    heartbeat()


def keep_alive() -> None:
    """For a wait that is no hang. Unlike a heartbeat, it does not start the clock."""
    if _reporting is not None and _reporting[0].beats:
        _reporting[0].beat()


def _start_copy(name: str, step: int, value: Any) -> None:
    local = value.to_local() if hasattr(value, "to_local") else value  # A DTensor, such as FSDP's gradient norm.
    copy = local.detach().to("cpu", non_blocking=True)
    _on_their_way.append((name, step, copy, cuda.record_event(local.device)))
