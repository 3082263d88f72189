"""The buffers that a node's agent owns, and the rule for which may be written over.

Each part of each rank has a slot. One of the node's own has up to three buffers, and a copy for another node has two,
so a node holds at most five times its share. The step that is safe on two nodes is never written over.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from ...format.messages import CheckpointError, Key, Kind, Step
from .buffer import Buffer

CHEAP_PART = 1 << 20
"""A part up to this size gets another buffer rather than cost a step."""


class BufferPool:
    def __init__(self) -> None:
        self._slots: dict[tuple[Kind, int, int], list[Buffer]] = defaultdict(list)
        self.complete: Step | None = None
        """The newest step that all this node's ranks have saved."""
        self.copying: Step | None = None
        self.copied: Step | None = None
        """What the job would resume from if a node were lost now."""
        self.is_frozen = False
        """The node's parts have been counted for a round that has yet to choose among them."""

    @contextlib.contextmanager
    def writing(self, key: Key, size: int, is_own: bool = True) -> Iterator[Buffer]:
        """The part exists once the block has ended without an error."""
        slot = self._slot(key)
        buffer = self._choose(slot, size, is_own)
        if buffer not in slot:
            slot.append(buffer)
        buffer.key, buffer.holders = None, 1
        try:
            yield buffer
            buffer.key = key
        finally:
            buffer.holders -= 1

    def has_room(self, key: Key, size: int, is_own: bool) -> bool:
        slot = self._slot(key)
        return size <= CHEAP_PART or bool(self._writable(slot)) or not self._is_full(slot, is_own)

    def adopt(self, key: Key, buffer: Buffer) -> None:
        buffer.key = key
        self._slot(key).append(buffer)

    def find(self, key: Key) -> Buffer | None:
        return next((buffer for buffer in self._slots.get(_slot_name(key), ()) if buffer.key == key), None)

    @contextlib.contextmanager
    def holding(self, key: Key) -> Iterator[Buffer | None]:
        if buffer := self.find(key):
            buffer.holders += 1
        try:
            yield buffer
        finally:
            if buffer:
                buffer.holders -= 1

    def discard(self, steps: Collection[Step]) -> None:
        for slot in self._slots.values():
            for buffer in slot:
                if buffer.step in steps and not buffer.holders:
                    buffer.key = None

    def rename(self, name: Callable[[Step], Step]) -> None:
        for buffer in (buffer for slot in self._slots.values() for buffer in slot):
            buffer.key = buffer.key and buffer.key.of(name(buffer.key.step))
        self.complete, self.copying, self.copied = (s and name(s) for s in (self.complete, self.copying, self.copied))

    def sweep(self, ranks: Collection[int], world_size: int, keep: Collection[Step] = ()) -> None:
        """Frees the slots of other ranks, which would never be written over, but for their parts of `keep`."""
        for name, slot in list(self._slots.items()):
            kind, rank, size = name
            if kind != "state" and (size != world_size or rank not in ranks):
                slot[:] = [buffer for buffer in slot if buffer.step in keep or (buffer.holders and not buffer.key)]
            if not slot:
                del self._slots[name]

    def parts(self) -> list[Key]:
        return [buffer.key for slot in self._slots.values() for buffer in slot if buffer.key]

    def living(self) -> list[int]:
        return [buffer.id for slot in self._slots.values() for buffer in slot]

    def clear(self) -> None:
        self._slots.clear()

    def _slot(self, key: Key) -> list[Buffer]:
        return self._slots[_slot_name(key)]

    def _choose(self, slot: list[Buffer], size: int, is_own: bool) -> Buffer:
        writable = self._writable(slot)
        newest = max((b.key.step for b in slot if b.key), key=lambda step: step.version, default=None)
        wanted = (newest, self.complete, self.copying) if is_own else ()
        if spare := [buffer for buffer in writable if not buffer.key or buffer.step not in wanted]:
            return min(spare, key=_age).resize(size)
        if not writable:
            return Buffer().resize(size)
        if size <= CHEAP_PART or not self._is_full(slot, is_own):
            with contextlib.suppress(CheckpointError):  # Out of memory, a step is the lesser loss.
                return Buffer().resize(size)
        return max(writable, key=lambda buffer: (buffer.step != self.copying, _age(buffer))).resize(size)

    def _writable(self, slot: list[Buffer]) -> list[Buffer]:
        safe = self.copied or self.complete
        return [b for b in slot if not b.holders and not (b.key and (self.is_frozen or b.step == safe))]

    def _is_full(self, slot: list[Buffer], is_own: bool) -> bool:
        others = [buffer for buffer in slot if not (buffer.key and buffer.step == self.copied)]
        return len(others) >= (1 if not is_own else 2 if self.copied else 3)


def _slot_name(key: Key) -> tuple[Kind, int, int]:
    return key.kind, key.rank, 0 if key.kind == "state" else key.step.world_size


def _age(buffer: Buffer) -> tuple[object, ...]:
    return (buffer.key.step.version,) if buffer.key else ()
