"""Which buffer may be written over, and when: a pure function from a state and an event to a state and actions.

    written -> saved, by this node's ranks -> confirmed, by all nodes -> copied, to a second node

A node keeps the confirmed step and all later ones, so a worker's death costs at most the save that it was making. It
also keeps the copied step and the one that is being copied, so one of those outlives any one node. A writer first waits
until `room.has_room`. If it cannot, it gets the buffer of a step that is not confirmed, or else one beyond the limit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...format.messages import Key, Step, Version
from . import retention_io as io
from . import room
from .retention_io import Retention, Slot


def step(state: Retention, event: io.RetentionEvent) -> tuple[Retention, list[io.RetentionAction]]:
    turn = _Turn(state)
    turn.learn(event)
    if not isinstance(event, io.Write | io.WriteEnded | io.Downloaded | io.ReadBegan):
        turn.free_surplus()
    return turn.state, turn.actions


class _Turn:
    """The working copy of the state during one step."""

    def __init__(self, state: Retention) -> None:
        self.slots = dict(state.slots)
        self.state = replace(state, slots=self.slots)
        self.actions: list[io.RetentionAction] = []

    def learn(self, event: io.RetentionEvent) -> None:
        match event:
            case io.Write():
                self._write(event)
            case io.WriteEnded(number, is_whole):
                self._end_write(number, is_whole)
            case io.Downloaded(key, size):
                self._end_write(self._use(None, key, size), is_whole=True)
            case io.ReadBegan(number):
                self._change(number, readers=self.slots[number].readers + 1)
            case io.ReadEnded(number):
                slot = self._change(number, readers=self.slots[number].readers - 1)
                if slot.is_discarded and not slot.readers:
                    self._label(number, None)
            case io.Saved(saved):
                self._note_saved(saved)
            case io.SavedByAll(version):
                self._confirm(version)
            case io.Planned() if event.serial > self.state.plan:
                self._plan(event)
            case io.TakenOver(version):
                self._set(handed_over=self.state.handed_over | {version})
            case io.Discarded(version):
                self._discard(lambda key: key.step.version == version)
                self._forget_saved(version)
            case io.ValuesDiffer(since):
                self._require_values(since)
            case io.Surveyed():
                self._set(is_surveyed=True)
            case io.Opened():
                self._open(event)

    def free_surplus(self) -> None:
        lanes = dict.fromkeys(slot.lane for slot in self.slots.values())
        for lane in (lane for lane in lanes if lane.is_large or lane.local_rank is None):
            spare, count = room.surplus_in(self.state, lane)
            for number in sorted(spare, key=self._age)[:count]:
                self._free(number)

    def _write(self, write: io.Write) -> None:
        state, key = self.state, write.key
        lane, is_own = room.lane_of(state, key, write.size > room.CHEAP_PART), room.is_own(state, key)
        slots = room.slots_in(state, lane)
        spare = slots.keys() - room.needed_in(state, slots)
        is_full = not room.has_room(state, key, write.size) if lane.is_large else len(slots) >= room.CHEAP_BUFFERS
        if spare:  # A worker keeps its buffers mapped, and pinned if it has a GPU.
            self._use(min(spare, key=lambda n: (slots[n].is_own != is_own, self._age(n))), key, write.size)
        elif (is_full or not write.has_memory) and is_own and (losses := self._least_losses(slots, write)):
            self._use(losses[0], key, write.size)
        elif write.has_memory:
            self._use(None, key, write.size)

    def _end_write(self, number: int, is_whole: bool) -> None:
        slot = self._change(number, is_written=True)
        key = slot.key if is_whole and not slot.is_discarded else None
        self._label(number, key)
        for other, twin in list(self.slots.items()) if key else ():
            if twin.key == key and twin.is_written and other != number:  # Two nodes have sent it at once.
                self._drop(other)

    def _least_losses(self, slots: dict[int, Slot], write: io.Write) -> list[int]:
        """The buffers of earlier saves that the job can do without, the best choice first."""
        state = self.state
        keys = {n: slot.key for n, slot in slots.items() if slot.key and slot.is_own and slot.is_written}
        newest = max((key.step for key in keys.values()), key=lambda each: each.version, default=None)

        def is_dispensable(version: Version) -> bool:
            if version >= write.key.step.version or version == state.copying or version in state.handed_over:
                return False
            if newest and not newest.has_ranked_parts:
                return version < newest.version
            if state.confirmed is None or version > state.confirmed:
                return True
            return not write.has_memory and state.copied is not None and version > state.copied

        versions = {n: key.step.version for n, key in keys.items() if not slots[n].readers and not state.is_surveyed}
        losses = [number for number, version in versions.items() if is_dispensable(version)]
        return sorted(losses, key=lambda n: (versions[n] in (state.confirmed, *state.saved[-1:]), versions[n]))

    def _use(self, number: int | None, key: Key, size: int) -> int:
        if number is None:
            number = self.state.next_slot
            self._set(next_slot=number + 1)
        elif old := self.slots[number].key:
            self._label(number, None)
            if room.is_own(self.state, old) and old.kind in old.step.kinds:
                self._forget_saved(old.step.version)
        lane = room.lane_of(self.state, key, size > room.CHEAP_PART)
        self.slots[number] = Slot(lane, key, room.is_own(self.state, key))
        self.actions.append(io.Use(number))
        return number

    def _note_saved(self, saved: Step) -> None:
        state = self.state
        if not room.has_own_parts(state, saved) or (state.saved and saved.version <= state.saved[-1]):
            return
        self._set(saved=(*state.saved[-room.CHEAP_BUFFERS :], saved.version))
        if not saved.has_ranked_parts or len(state.placement.workers) == 1:
            self._set(copied=None)
            self._confirm(saved.version)

    def _confirm(self, version: Version) -> None:
        if self.state.confirmed is None or version > self.state.confirmed:
            self._set(confirmed=version, resumed=None, saved=tuple(v for v in self.state.saved if v >= version))

    def _forget_saved(self, version: Version) -> None:
        self._set(saved=tuple(other for other in self.state.saved if other != version))

    def _plan(self, plan: io.Planned) -> None:
        state = self.state
        self._set(plan=plan.serial, copying=plan.copying)
        self._set(are_parts_fetched=state.are_parts_fetched or plan.copying is not None)
        if (copied := plan.last_copy) and copied == state.copying:
            self._set(copied=copied, last_copy=copied)
            self._confirm(copied)
            if copied not in state.handed_over:  # Where ranks have moved to other nodes, a part has a third holder.
                kept, owner_of = state.placement.kept_ranks(state.node), state.placement.owner_of
                self._discard(lambda k: k.step.version == copied and owner_of(k) is not None and k.rank not in kept)

    def _open(self, opened: io.Opened) -> None:
        old, resumed = self.state, opened.resumed
        self.state = Retention(old.extra_buffers, self.slots, old.next_slot, opened.placement, opened.node)
        self._set(resumed=resumed, confirmed=resumed, saved=(resumed,) if resumed else ())
        self._set(copied=opened.copied or resumed)
        self._discard(lambda key: key.step.version not in (resumed, opened.copied))
        for number, slot in list(self.slots.items()):
            if key := slot.key:
                lane = room.lane_of(self.state, key, slot.lane.is_large)
                is_kept = key.step.version in (resumed, opened.copied)  # Even if the last round has discarded it.
                self._change(number, lane=lane, is_own=room.is_own(self.state, key), is_discarded=not is_kept)
            elif slot.lane.kind != "state" and not slot.readers and opened.placement != old.placement:
                self._free(number)

    def _require_values(self, since: Version) -> None:
        if self.state.last_copy and self.state.last_copy >= since:
            self._set(last_copy=None)
        for number, slot in list(self.slots.items()):
            if (key := slot.key) and key.step.version.round == since.round and key.step.version >= since:
                self._change(number, key=(key := key.of(key.step.with_values())))
                if slot.is_written:
                    self._label(number, key)

    def _discard(self, is_unwanted: Callable[[Key], bool]) -> None:
        for number, slot in list(self.slots.items()):
            if slot.key and is_unwanted(slot.key):
                self._drop(number)

    def _drop(self, number: int) -> None:
        if self.slots[number].readers or not self.slots[number].is_written:
            self._change(number, is_discarded=True)
        else:
            self._label(number, None)

    def _label(self, number: int, key: Key | None) -> None:
        self._change(number, key=key)
        self.actions.append(io.Label(number, key))

    def _free(self, number: int) -> None:
        del self.slots[number]
        self.actions.append(io.Free(number))

    def _age(self, number: int) -> tuple[Version, ...]:
        return (key.step.version,) if (key := self.slots[number].key) else ()

    def _change(self, number: int, **fields: Any) -> Slot:
        slot = self.slots[number] = replace(self.slots[number], **fields)
        return slot

    def _set(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)
