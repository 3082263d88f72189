"""The state of the retention rules, the events that they take, and the actions that they ask for."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct, field

from ...format.messages import Key, Kind, Step, Version
from .placement import Placement


class Lane(Struct, frozen=True):
    """Buffers that can stand in for each other: those of one rank, and of its counterpart on the node before."""

    kind: Kind
    local_rank: int | None
    """None for a part of another world size, whose buffer is never used again."""
    is_large: bool


class Slot(Struct, frozen=True):
    """One buffer."""

    lane: Lane
    key: Key | None
    is_own: bool
    """This node's workers write it. Otherwise it is a copy of another node's part."""
    is_written: bool = False
    readers: int = 0
    is_discarded: bool = False
    """Its part goes once nobody reads or writes it."""


class Retention(Struct, frozen=True):
    """What one node keeps, and what it knows of the job's steps."""

    extra_buffers: int = 0
    """For each lane, beyond those that the rules need."""
    slots: Mapping[int, Slot] = field(default_factory=dict)
    next_slot: int = 0
    placement: Placement = Placement(())
    node: int = 0
    is_surveyed: bool = False
    """The parts have been counted for a round that has yet to choose among them."""
    resumed: Version | None = None
    """Until a later step is confirmed."""
    are_parts_fetched: bool = False
    """Each node has its own parts of the resumed step. No copy is planned sooner."""
    saved: tuple[Version, ...] = ()
    """The steps that all of this node's ranks have saved, from the confirmed one on."""
    confirmed: Version | None = None
    """The newest step that is known to be complete. After a worker's failure, the job goes no further back."""
    copied: Version | None = None
    """The newest step that two nodes have each part of. After a node's loss, the job goes no further back."""
    copying: Version | None = None
    last_copy: Version | None = None
    """The last that was finished in this round. A resumed step counts as copied, and yet may need one."""
    plan: int = 0
    """The serial of the last `Planned`."""
    handed_over: frozenset[Version] = frozenset()


class Surveyed(Struct, frozen=True):
    pass


class Opened(Struct, frozen=True):
    placement: Placement
    node: int
    resumed: Version | None
    copied: Version | None
    """That step or an earlier one, if two nodes have each of its parts."""


class Write(Struct, frozen=True):
    """Is answered by `Use`, even without room, unless that takes a new buffer and the node has no memory for one."""

    key: Key
    size: int
    has_memory: bool = True


class WriteEnded(Struct, frozen=True):
    slot: int
    is_whole: bool


class Downloaded(Struct, frozen=True):
    """A part has come in a buffer of its own. Is answered by `Use`."""

    key: Key
    size: int


class ReadBegan(Struct, frozen=True):
    slot: int


class ReadEnded(Struct, frozen=True):
    slot: int


class Saved(Struct, frozen=True):
    """By all of this node's ranks."""

    step: Step


class SavedByAll(Struct, frozen=True):
    """All nodes have saved it."""

    version: Version


class Planned(Struct, frozen=True):
    """The first node's word on copies. It describes the present, so one that was lost does not matter."""

    serial: int
    last_copy: Version | None
    copying: Version | None


class TakenOver(Struct, frozen=True):
    """A node is leaving, and counts on this one to keep the step until the round ends."""

    version: Version


class Discarded(Struct, frozen=True):
    version: Version


class ValuesDiffer(Struct, frozen=True):
    """From this save to the end of its round, a step is complete only with each rank's small values."""

    since: Version


RetentionEvent = (Surveyed | Opened | Write | WriteEnded | Downloaded | ReadBegan | ReadEnded) | (
    Saved | SavedByAll | Planned | TakenOver | Discarded | ValuesDiffer
)


class Use(Struct, frozen=True):
    """A slot that has no buffer yet gets a new one."""

    slot: int


class Label(Struct, frozen=True):
    """The part that readers find in this buffer from now on."""

    slot: int
    key: Key | None


class Free(Struct, frozen=True):
    slot: int


RetentionAction = Use | Label | Free
