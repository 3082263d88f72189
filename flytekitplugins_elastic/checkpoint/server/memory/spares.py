"""Memory that a node takes while it waits for a place in the job, for the parts that it will then get from its peers.

New pages cost more than moving bytes into them, and a pod has seconds to spare while it imports its libraries.
"""

from __future__ import annotations

from collections.abc import Iterable

from ....system.threads import in_thread
from .buffer import Buffer

WORTH_A_SPARE = 1 << 20


class Spares:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []

    async def allocate(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            if size >= WORTH_A_SPARE:
                self.buffers.append(buffer := Buffer().resize(size))  # It may be written while it is being allocated.
                await in_thread("allocate", buffer.allocate)

    def take(self, size: int) -> Buffer:
        """A new buffer, unless a spare is of about that size."""
        spare = min(self.buffers, key=lambda buffer: abs(buffer.size - size), default=None)
        if spare is None or abs(spare.size - size) > size // 16:
            return Buffer().resize(size)
        self.buffers.remove(spare)
        return spare.resize(size)
