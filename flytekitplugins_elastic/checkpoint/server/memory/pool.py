"""The buffers that a node's agent owns. It carries out what the retention rules decide."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from ....system.log import logger
from ...format.messages import CheckpointError, Key
from . import retention
from . import retention_io as io
from .buffer import Buffer
from .room import CHEAP_PART


class BufferPool:
    def __init__(self, extra_buffers: int, on_change: Callable[[], None], new_buffer: Callable[[int], Buffer]) -> None:
        self.state, self._on_change, self._new_buffer = io.Retention(extra_buffers), on_change, new_buffer
        self._buffers: dict[int, Buffer] = {}
        self._has_warned = False

    def tell(self, event: io.RetentionEvent) -> None:
        self._carry_out(*retention.step(self.state, event))

    @contextlib.contextmanager
    def writing(self, key: Key, size: int) -> Iterator[Buffer]:
        """The part exists once the block has ended without an error. It does not wait for room."""
        try:
            slot = self._begin(io.Write(key, size))
        except CheckpointError as error:
            if (slot := self._begin(io.Write(key, size, has_memory=False))) is None:
                raise
            if not self._has_warned:
                logger.warning("saves write over earlier steps, so a worker's death may cost more than one. %s", error)
            self._has_warned = True
        assert slot is not None
        is_whole = False
        try:
            yield self._buffers[slot]
            is_whole = True
        finally:
            self.tell(io.WriteEnded(slot, is_whole))

    def adopt(self, key: Key, buffer: Buffer) -> None:
        self._buffers[self.state.next_slot] = buffer
        self.tell(io.Downloaded(key, buffer.size))

    def find(self, key: Key) -> Buffer | None:
        return next((buffer for buffer in self._buffers.values() if buffer.key == key), None)

    def holding(self, key: Key) -> contextlib.AbstractContextManager[Buffer | None]:
        """The part is not written over meanwhile."""
        return self.pinning(buffer) if (buffer := self.find(key)) else contextlib.nullcontext()

    @contextlib.contextmanager
    def pinning(self, buffer: Buffer) -> Iterator[Buffer]:
        """As `holding`, also for a part that is still arriving."""
        (slot,) = (slot for slot, each in self._buffers.items() if each is buffer)
        self.tell(io.ReadBegan(slot))
        try:
            yield buffer
        finally:
            self.tell(io.ReadEnded(slot))

    def parts(self) -> list[Key]:
        """Less those that are discarded, and stay only until their readers are done."""
        return [
            each.key for slot, each in self._buffers.items() if each.key and not self.state.slots[slot].is_discarded
        ]

    def living(self) -> list[int]:
        return [buffer.id for buffer in self._buffers.values()]

    def clear(self) -> None:
        """For when the server has ended."""
        self._buffers.clear()

    def _begin(self, write: io.Write) -> int | None:
        """If the buffer cannot have that size, it raises before anything has changed."""
        state, actions = retention.step(self.state, write)
        slot = next((action.slot for action in actions if isinstance(action, io.Use)), None)
        if slot is not None:
            old = self._buffers.get(slot)
            if old and os.fstat(old.fd).st_size > max(2 * write.size, CHEAP_PART):
                old = None  # A file whose pages are pinned cannot shrink.
            self._buffers[slot] = old.resize(write.size) if old else self._new_buffer(write.size)
            self._carry_out(state, actions)
        return slot

    def _carry_out(self, state: io.Retention, actions: list[io.RetentionAction]) -> None:
        self.state = state
        for action in actions:
            match action:
                case io.Label(slot, key):
                    self._buffers[slot].key = key
                case io.Free(slot):
                    del self._buffers[slot]
        self._on_change()
