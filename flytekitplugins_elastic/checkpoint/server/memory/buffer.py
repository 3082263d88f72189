"""A file in memory that holds one part."""

from __future__ import annotations

import itertools
import os
import weakref

from ....system.limits import free_memory
from ....system.memory import memory_file, use_huge_pages
from ...format import nans
from ...format.layout import FrozenFile
from ...format.messages import SMALL_PART, CheckpointError, Key, Kind, Step

HEADROOM = 64 << 20
"""Memory that is left for the workers, whatever a checkpoint needs."""
_GRANULE = SMALL_PART
_ids = itertools.count()


def require_memory(size: int) -> None:
    if size > SMALL_PART and size > (free := free_memory()) - HEADROOM:
        raise CheckpointError(
            f"A checkpoint needs {size / 2**20:,.0f} MiB more memory, and this node has "
            f"{max(0, free) / 2**20:,.0f} MiB left. A node keeps up to three copies of replicated state, and four of "
            "its shards: raise the task's memory limit, or save less."
        )


class Buffer:
    """Its memory goes with its last reference, so a reader never finds its descriptor closed."""

    def __init__(self, fd: int | None = None) -> None:
        self.id, self.fd = next(_ids), memory_file("checkpoint") if fd is None else fd
        self.size, self.is_allocated = 0, False
        self.key: Key | None = None
        """None while it is being written, and after a write that was cut short."""
        self.frozen: FrozenBuffer | None = None
        """What the part's header points into. Whoever writes the part sets it."""
        weakref.finalize(self, os.close, self.fd).atexit = False

    @property
    def step(self) -> Step | None:
        return self.key.step if self.key else None

    @property
    def fds(self) -> list[int]:
        return [self.fd, self.frozen.fd] if self.frozen else [self.fd]

    def resize(self, size: int) -> Buffer:
        capacity, wanted = os.fstat(self.fd).st_size, -(-size // _GRANULE) * _GRANULE
        if wanted > capacity:
            require_memory(wanted - capacity)
            os.ftruncate(self.fd, wanted)
            self.is_allocated = False
        self.size, self.frozen = size, None
        return self

    def allocate(self) -> None:
        """Takes the pages now, so that the next check of free memory counts them. It can take seconds."""
        use_huge_pages(self.fd, 0, self.size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.fd, 0, self.size)
        self.is_allocated = True

    def scan(self, kind: Kind) -> nans.Scan:
        if (frozen := self.frozen) is None:
            return nans.scan(self.fd, kind)
        return nans.scan(self.fd, kind, FrozenFile(frozen.name, frozen.fd), frozen.finiteness)


class FrozenBuffer:
    """Tensors that do not change. It is never written again, and goes with the last part that points into it."""

    def __init__(self, name: str, contents: Buffer) -> None:
        self.name, self.contents, self.fd, self.size = name, contents, contents.fd, contents.size
        self.finiteness: dict[int, nans.Finiteness] = {}


class FrozenBuffers(weakref.WeakValueDictionary[str, FrozenBuffer]):
    """A node's, by name."""

    def add(self, name: str, contents: Buffer) -> FrozenBuffer:
        """`contents` must be whole. If the node has that name already, it is dropped."""
        return self.setdefault(name, FrozenBuffer(name, contents))
