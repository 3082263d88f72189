"""What follows from a node's `Retention`: which buffers it still needs, and whether a write or a copy has room.

A lane of large shards has four buffers. The copied step takes two of them: the node's own part, and its copy of the
part of the node before. The other two hold either the same of the step that is being copied, or the confirmed step and
the save that will replace it. So a save waits for a copy, and a copy waits for an upload of an older step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ...format.messages import Key, Step, Version
from .retention_io import Lane, Retention, Slot

CHEAP_PART = 1 << 20
"""A part up to this size never waits for room."""
CHEAP_BUFFERS = 8
LOCAL_BUFFERS = 3
"""For parts that are not copied: the last step, the next, and one that is being uploaded."""
MIRRORED_BUFFERS = 4


def lane_of(state: Retention, key: Key, is_large: bool) -> Lane:
    if key.kind == "state":
        return Lane(key.kind, 0, is_large)
    owner = state.placement.owner_of(key)
    return Lane(key.kind, None if owner is None else key.rank - state.placement.ranks_of(owner).start, is_large)


def is_own(state: Retention, key: Key) -> bool:
    return key.kind == "state" or state.placement.owner_of(key) == state.node


def slots_in(state: Retention, lane: Lane) -> dict[int, Slot]:
    """What a leaving node has handed over is left out, or its last save would find no room."""
    return {
        number: slot
        for number, slot in state.slots.items()
        if slot.lane == lane and (slot.is_own or not slot.key or slot.key.step.version not in state.handed_over)
    }


def limit_of(state: Retention, lane: Lane) -> int:
    if not lane.is_large:
        return CHEAP_BUFFERS
    if lane.kind == "state" or len(state.placement.workers) == 1:
        return LOCAL_BUFFERS + state.extra_buffers
    is_resized = any(slot.lane.local_rank is None and _version(slot) == state.copied for slot in _large_shards(state))
    return MIRRORED_BUFFERS + state.extra_buffers - 2 * is_resized


def needed_in(state: Retention, slots: Mapping[int, Slot]) -> set[int]:
    """Of one lane's slots, those that may not be written over."""
    newest = max((slot.key.step.version for slot in slots.values() if slot.key and slot.is_written), default=None)
    return {number for number, slot in slots.items() if _is_needed(state, slot, newest)}


def _is_needed(state: Retention, slot: Slot, newest: Version | None) -> bool:
    if slot.key is None:
        return slot.readers > 0
    version = slot.key.step.version
    if slot.readers or not slot.is_written or state.is_surveyed:
        return True
    if version in (state.resumed, state.copied, state.copying) or version in state.handed_over:
        return True
    if not slot.is_own:
        return False
    if not slot.key.step.has_ranked_parts:
        return version in (state.confirmed, newest)
    return state.confirmed is None or version >= state.confirmed


def has_room(state: Retention, key: Key, size: int) -> bool:
    lane = lane_of(state, key, size > CHEAP_PART)
    if not lane.is_large or lane.local_rank is None or key.step.version in state.handed_over:
        return True
    slots = slots_in(state, lane)
    taken = len(needed_in(state, slots)) + _awaits_copy(state, key, lane, slots.values())
    return taken < max(limit_of(state, lane), len(slots))


def is_behind_copy(state: Retention, key: Key) -> bool:
    return is_own(state, key) and state.copying is not None and key.step.version > state.copying


def _awaits_copy(state: Retention, key: Key, lane: Lane, slots: Iterable[Slot]) -> bool:
    """A later save leaves a buffer for the copy that the node before is about to send."""
    if lane.kind == "state" or lane.local_rank is None or not is_behind_copy(state, key):
        return False
    of_the_copy = [slot.is_own for slot in slots if _version(slot) == state.copying]
    return lane.local_rank < state.placement.workers[state.node - 1] and of_the_copy == [True]


def can_copy(state: Retention, step: Step) -> bool:
    """Whether the node has or will have its parts of the step, and room for those of the node before."""
    version = step.version
    if is_fallback(state, step):
        return True
    if state.saved and state.saved[-1] >= version and not has_own_parts(state, step):
        return False
    others = [slot for slot in _large_shards(state) if (other := _version(slot)) and other != version]
    if not state.extra_buffers and any(slot.readers for slot in others):
        return False
    staying = Counter(
        slot.lane
        for slot in others
        if slot.key and _version(slot) != state.copied and (slot.readers or slot.key.step.version > version)
    )
    return max(staying.values(), default=0) <= state.extra_buffers + (0 if state.copied else 2)


def is_fallback(state: Retention, step: Step) -> bool:
    """A resumed step whose second copy takes no room from any other."""
    return step.version == state.copied or step.world_size != state.placement.world_size


def has_own_parts(state: Retention, step: Step) -> bool:
    written = {slot.key for slot in state.slots.values() if slot.is_written}
    return written.issuperset(state.placement.own_parts(state.node, step))


def next_copy(state: Retention, refused: Version | None = None) -> Step | None:
    """The resumed step comes first. Then the newest saved one or, if a later save has taken its copy's room, that."""
    keys = (slot.key for slot in state.slots.values() if slot.key and slot.is_own and not slot.is_discarded)
    steps = {key.step.version: key.step for key in keys if key.step.has_ranked_parts}
    done = max(filter(None, (state.last_copy, refused)), default=None)
    for version in filter(None, (state.resumed, *state.saved[-1:], max(steps, default=None))):
        if version in steps and (done is None or version > done) and can_copy(state, steps[version]):
            return steps[version]
    return None


def uploads_copied_step(state: Retention) -> bool:
    """To hold any other step for as long as an upload takes would leave no room for saves."""
    return len(state.placement.workers) > 1 and bool(_large_shards(state))


def answer_report(state: Retention, reports: Mapping[int, Sequence[Version]], node: int) -> list[Version] | None:
    """On the first node, from each node's `saved`: the steps that are complete. None until all have come as far."""
    newest = reports[node][-1]
    if state.last_copy and state.last_copy >= newest:  # A node that has heard of the copy may never report the step.
        return [state.last_copy]
    if len(reports) < len(state.placement.workers) or any(saved[-1] < newest for saved in reports.values()):
        return None
    return [version for version in reports[node] if all(version in saved for saved in reports.values())]


def _large_shards(state: Retention) -> list[Slot]:
    return [slot for slot in state.slots.values() if slot.key and slot.lane.is_large and slot.lane.kind != "state"]


def _version(slot: Slot) -> Version | None:
    return slot.key.step.version if slot.key else None
