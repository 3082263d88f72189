"""What follows from a node's `Retention`: which buffers it still needs, and whether a write or a copy has room.

A lane of large shards has four buffers. The copied step takes two of them: the node's own part, and its copy of the
part of the node before. The other two hold either the same of the step that is being copied, or the confirmed step and
the save that will replace it. So a save waits for a copy, and a copy waits for an upload of an older step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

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
    """Those that count towards the lane's limit."""
    return {
        number: slot
        for number, slot in state.slots.items()
        if slot.lane == lane and not (slot.key and _is_beyond_limit(state, lane, slot.key.step.version, slot.is_own))
    }


def _is_beyond_limit(state: Retention, lane: Lane, version: Version, is_own: bool) -> bool:
    """The copied step counts as two buffers, however a change of nodes has spread it. Nor may a hand-over wait."""
    return (_is_mirrored(state, lane) and version == state.copied) or (not is_own and version in state.handed_over)


def _is_mirrored(state: Retention, lane: Lane) -> bool:
    return lane.is_large and lane.kind != "state" and len(state.placement.workers) > 1


def limit_of(state: Retention, lane: Lane) -> int:
    if _is_mirrored(state, lane):
        return MIRRORED_BUFFERS + state.extra_buffers - (2 if state.copied else 0)
    return LOCAL_BUFFERS + state.extra_buffers if lane.is_large else CHEAP_BUFFERS


def surplus_in(state: Retention, lane: Lane) -> tuple[set[int], int]:
    """The slots that are not needed, and how many of them are to be freed."""
    slots = slots_in(state, lane)
    needed = needed_in(state, slots)
    has_copied_step = sum(slot.lane == lane for slot in state.slots.values()) > len(slots)
    is_in_use = lane.local_rank is not None and (needed or has_copied_step)
    limit = max(limit_of(state, lane), len(needed) + 1) if is_in_use else 0
    return slots.keys() - needed, max(0, len(slots) - limit)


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
    if version in (state.copied, state.copying) or version in state.handed_over:
        return True
    if version == state.resumed and (slot.lane.local_rank is None or not state.are_parts_fetched):
        return True
    if not slot.is_own:
        return False
    if not slot.key.step.has_ranked_parts:
        return version in (state.confirmed, newest)
    return state.confirmed is None or version >= state.confirmed


def has_room(state: Retention, key: Key, size: int) -> bool:
    lane, version = lane_of(state, key, size > CHEAP_PART), key.step.version
    if not lane.is_large or lane.local_rank is None or version == state.copied or version in state.handed_over:
        return True
    slots = slots_in(state, lane)
    return len(needed_in(state, slots)) + _taken_by_copy(state, key, lane) < max(limit_of(state, lane), len(slots))


def is_behind_copy(state: Retention, key: Key) -> bool:
    return is_own(state, key) and state.copying is not None and key.step.version > state.copying


def _taken_by_copy(state: Retention, key: Key, lane: Lane) -> int:
    """The buffers that a later save leaves to the copy under way, besides those that it has and that are counted."""
    if not _is_mirrored(state, lane) or lane.local_rank is None or not is_behind_copy(state, key):
        return 0
    keys = (slot.key for slot in state.slots.values() if slot.key and slot.lane == lane)
    ranks = [each.rank for each in keys if each.step.version == state.copying]
    if state.copying == state.copied:  # Parts of ranks that have moved to other nodes go when it ends.
        return len(set(ranks) - state.placement.kept_ranks(state.node))
    return lane.local_rank < state.placement.workers[state.node - 1] and ranks == [key.rank]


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
