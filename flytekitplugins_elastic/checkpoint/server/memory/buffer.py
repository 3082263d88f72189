"""A file in memory that holds one part."""

from __future__ import annotations

import itertools
import os
import weakref

from ....system.limits import free_memory
from ....system.memory import memory_file
from ...format.messages import SMALL_PART, CheckpointError, Key, Step

HEADROOM = 64 << 20
"""Memory that is left for the workers, whatever a checkpoint needs."""
_GRANULE = SMALL_PART
_ids = itertools.count()


def require_memory(size: int) -> None:
    if size > SMALL_PART and size > (free := free_memory()) - HEADROOM:
        raise CheckpointError(
            f"A checkpoint needs {size / 2**20:,.0f} MiB more memory, and this node has "
            f"{max(0, free) / 2**20:,.0f} MiB left. A node keeps up to three copies of replicated state, and five of "
            "its shards: raise the task's memory limit, or save less."
        )


class Buffer:
    """Its memory goes with its last reference, so a reader never finds its descriptor closed."""

    def __init__(self, fd: int | None = None) -> None:
        self.id, self.fd = next(_ids), memory_file("checkpoint") if fd is None else fd
        self.size, self.is_allocated = 0, False
        self.key: Key | None = None
        """None while it is being written, and after a write that was cut short."""
        self.holders = 0
        weakref.finalize(self, os.close, self.fd).atexit = False

    @property
    def step(self) -> Step | None:
        return self.key.step if self.key else None

    def resize(self, size: int) -> Buffer:
        capacity, wanted = os.fstat(self.fd).st_size, -(-size // _GRANULE) * _GRANULE
        if wanted > capacity:
            require_memory(wanted - capacity)
            os.ftruncate(self.fd, wanted)
            self.is_allocated = False
        self.size = size
        return self

    def allocate(self) -> None:
        """Takes the pages now, so that the next check of free memory counts them. It can take seconds."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.fd, 0, self.size)
        self.is_allocated = True
