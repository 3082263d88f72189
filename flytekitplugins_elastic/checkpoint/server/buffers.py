"""The buffers that a node's agent owns, and the rule for which may be written over.

Each kind of part of each rank has a slot of two buffers: the newest, and one to write. A third
comes when one of them is held, as by a slow upload.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ...limits import free_memory
from ...system import memory_file
from ..format.messages import SMALL_PART, CheckpointError, Holding, Key, Kind, Step

HEADROOM = 64 << 20
"""Memory that is left for the workers, whatever a checkpoint needs."""
_GRANULE = SMALL_PART
_ids = itertools.count()


def require_memory(size: int) -> None:
    if size > SMALL_PART and size > (free := free_memory()) - HEADROOM:
        raise CheckpointError(
            f"A checkpoint needs {size / 2**20:,.0f} MiB more memory, and this node has "
            f"{max(0, free) / 2**20:,.0f} MiB left. A node keeps up to three copies of the state: "
            "raise the task's memory limit, or save less."
        )


class Buffer:
    """Its memory goes with its last reference, so a reader never finds its descriptor closed."""

    def __init__(self, fd: int | None = None) -> None:
        self.id, self.fd = next(_ids), memory_file("checkpoint") if fd is None else fd
        self.size = 0
        self.key: Key | None = None
        """None while it is being written, and after a write that was cut short."""
        self.holders = 0
        weakref.finalize(self, os.close, self.fd).atexit = False

    def resize(self, size: int, allocate: bool = False) -> Buffer:
        capacity, wanted = os.fstat(self.fd).st_size, -(-size // _GRANULE) * _GRANULE
        if wanted > capacity:
            require_memory(wanted - capacity)
            os.ftruncate(self.fd, wanted)
            if allocate and hasattr(os, "posix_fallocate"):  # So that the next rank's check counts it.
                os.posix_fallocate(self.fd, 0, wanted)
        self.size = size
        return self


class BufferPool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._slots: dict[tuple[Kind, int], list[Buffer]] = defaultdict(list)
        """Each in the order of writing."""
        self._protected: Step | None = None

    @contextmanager
    def writing(self, key: Key, size: int, allocate: bool = False) -> Iterator[Buffer]:
        """The part exists once the block has ended without an error."""
        with self._lock:
            slot = self._slots[key.kind, key.rank]
            newest = next((buffer for buffer in reversed(slot) if buffer.key), None)
            spare = [
                b for b in slot if not b.holders and b is not newest and not (b.key and b.key.step == self._protected)
            ]
            spare.sort(key=lambda buffer: buffer.key is not None)
            buffer = (spare[0] if spare else Buffer()).resize(size, allocate)
            slot[:] = [*(other for other in slot if other not in (buffer, *spare[1:-1])), buffer]
            buffer.key, buffer.holders = None, 1
        try:
            yield buffer
            buffer.key = key
        finally:
            with self._lock:
                buffer.holders -= 1

    @contextmanager
    def holding(self, key: Key) -> Iterator[Buffer | None]:
        with self._lock:
            buffer = next((b for b in self._slots.get((key.kind, key.rank), ()) if b.key == key), None)
            if buffer:
                buffer.holders += 1
        try:
            yield buffer
        finally:
            with self._lock:
                if buffer:
                    buffer.holders -= 1

    def protect(self, step: Step) -> None:
        """Keeps one step, however far a fast rank runs ahead of the others."""
        with self._lock:
            last, self._protected = self._protected, step
            if last and last.version.round == step.version.round:
                # Ranks may have moved to other nodes, and their old slots would never be written over.
                for name, slot in list(self._slots.items()):
                    if all(b.key and b.key.step.version.round < step.version.round for b in slot):
                        del self._slots[name]

    def parts(self) -> list[Key]:
        with self._lock:
            return [buffer.key for slot in self._slots.values() for buffer in slot if buffer.key]

    def holdings(self) -> list[Holding]:
        steps: dict[Step, dict[Kind, list[int]]] = defaultdict(lambda: defaultdict(list))
        for key in self.parts():
            steps[key.step][key.kind].append(key.rank)
        return [Holding(step, dict(ranks)) for step, ranks in steps.items()]

    def living(self) -> list[int]:
        with self._lock:
            return [buffer.id for slot in self._slots.values() for buffer in slot]

    def clear(self) -> None:
        with self._lock:
            self._slots.clear()
