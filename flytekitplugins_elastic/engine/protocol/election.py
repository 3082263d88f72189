"""Who hosts the c10d store: a pure function from a state and an event to a state and actions.

The arbiter is a ledger of numbered entries, of which each can be created only once. The newest names the host. Of two
nodes that both want the next entry, one gets it, so no clock has to be right for there to be a single host.

A node whose host has died takes the next entry at once. If the host is only silent, the node first enters a bid.
A host that has the minimum answers a bid with an entry of its own. A bid that stays unanswered lets the bidder in.
"""

from __future__ import annotations

import copy
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from .leader_io import Confirm, Confirmed, Resign
from .messages import Message, Node
from .node_io import Tick
from .timers import Now, Timers

QUIET, BID_AFTER, BID_STANDS = 0.2, 0.3, 0.5
"""Shares of the keep-alive time. They add up to it, so the bid adds nothing to the wait for a silent host."""
HOST_POLL, FOLLOWER_POLL = 0.2, 0.05
MAX_BACK_OFF = 16


class Entry(Message, frozen=True):
    index: int
    term: int
    """The index of the entry with which the host took over."""
    host: Node
    bidder: str = ""


class Contact(Enum):
    HEARD = auto()
    UNHEARD = auto()
    GONE = auto()
    """The host's connections were closed, or its store refuses new ones."""


class Contacted(Message, frozen=True):
    term: int
    contact: Contact


class Read(Message, frozen=True):
    """Get the newest entry, after trying to create `proposal` if there is one."""

    known: Entry | None
    proposal: Entry | None = None


class Newest(Message, frozen=True):
    entry: Entry | None


class ReadFailed(Message, frozen=True):
    why: str


class Lead(Message, frozen=True):
    term: int
    replaces: Entry | None = None


class Follow(Message, frozen=True):
    term: int
    host: Node | None
    """None for whichever node is at the endpoint."""


ElectionEvent = Newest | ReadFailed | Contacted | Confirm | Resign | Tick
ElectionAction = Read | Lead | Follow | Confirmed


class Candidate(Message, frozen=True):
    """This node, as it is at one step."""

    node: Node
    silence: float
    is_preferred: bool
    """The first host, unless it is late."""
    view_term: int | None
    """Of the newest view that it could carry on from."""
    holds_on: bool
    """It leads, and its side of any partition can run the job."""


class ElectionState(Struct):
    entry: Entry | None = None
    has_read: bool = False
    is_reading: bool = False
    trouble: str = ""
    """Why the last read failed."""
    role: Lead | Follow | None = None
    replaced: Entry | None = None
    contact: Contact = Contact.UNHEARD
    has_met_a_host: bool = False
    resigned_term: int | None = None
    lost_bids: int = 0
    doubt: int = 0
    doubt_being_read: int = 0
    """The leader's newest question, and the one that the read under way answers."""
    deadlines: dict[str, float] = {}
    wake_at: float | None = None

    @property
    def is_outvoted(self) -> bool:
        """The host answers bids, so the job is running."""
        return self.lost_bids > 0 and not self.trouble


def step(
    own: Candidate, state: ElectionState, event: ElectionEvent, now: Now
) -> tuple[ElectionState, list[ElectionAction]]:
    turn = _Turn(own, copy.copy(state), now)
    turn.learn(event)
    turn.act()
    turn.state.deadlines, turn.state.wake_at = turn.timers.deadlines, turn.timers.wake_at
    return turn.state, turn.actions


class _Turn:
    """The working copy of the state during one step."""

    def __init__(self, own: Candidate, state: ElectionState, now: Now) -> None:
        self.own, self.state, self.timers = own, state, Timers(state.deadlines, now)
        self.actions: list[ElectionAction] = []

    def learn(self, event: ElectionEvent) -> None:
        state = self.state
        match event:
            case Newest(entry):
                before, state.entry = state.entry, entry
                state.has_read, state.is_reading, state.trouble = True, False, ""
                if entry and before and entry.term != before.term:
                    state.replaced = before
                elif entry and before and entry.index > before.index and not entry.bidder:
                    state.lost_bids += isinstance(state.role, Follow) and state.contact is Contact.UNHEARD
                if state.doubt_being_read and entry and isinstance(state.role, Lead) and entry.term == state.role.term:
                    self.actions.append(Confirmed(state.doubt_being_read))
                    state.doubt = 0 if state.doubt == state.doubt_being_read else state.doubt
            case ReadFailed(why):
                state.is_reading, state.trouble = False, why
            case Contacted(term, contact) if state.role and term == state.role.term:
                if contact is Contact.HEARD:
                    state.contact, state.lost_bids, state.has_met_a_host = contact, 0, True
                elif state.contact is not Contact.GONE:
                    state.contact = contact
            case Confirm(serial):
                state.doubt = serial
            case Resign() if isinstance(state.role, Lead):
                state.resigned_term = state.role.term

    def act(self) -> None:
        state, entry = self.state, self.state.entry
        if entry is None:
            if not self.own.is_preferred:
                self._become(Follow(-1, None))
            # A host that is not in the ledger does not share it, and then the ledger can decide nothing.
            is_due = not state.has_met_a_host and self._has_lasted("vacancy", 0 if self.own.is_preferred else 1)
            self._read(self._takeover() if state.has_read and is_due else None, not state.has_read, HOST_POLL)
        elif entry.host.id == self.own.node.id and entry.term != state.resigned_term:
            self._become(Lead(entry.term, state.replaced))
            answer = replace(entry, index=entry.index + 1, bidder="") if entry.bidder and self.own.holds_on else None
            self._read(answer, at_once=bool(state.doubt), poll=HOST_POLL)
        else:
            self._become(Follow(entry.term, entry.host))
            if state.contact is not Contact.HEARD:
                self._read(self._challenge(entry))

    def _challenge(self, entry: Entry) -> Entry | None:
        if self.state.contact is Contact.GONE:
            # Those that would do better go first: any other than the one that resigned, and those with a view.
            patience = 1 if entry.term == self.state.resigned_term else 0 if entry.term == self.own.view_term else QUIET
            return self._takeover() if self._has_lasted(f"gone in {entry.term}", patience) else None
        if entry.bidder:
            return self._takeover() if self._has_lasted(f"bid {entry.index}", BID_STANDS) else None
        back_off = min(2**self.state.lost_bids, MAX_BACK_OFF)
        if self._has_lasted(f"unheard since {entry.index}", BID_AFTER * back_off):
            return replace(entry, index=entry.index + 1, bidder=self.own.node.name)
        return None

    def _takeover(self) -> Entry:
        index = self.state.entry.index + 1 if self.state.entry else 0
        return Entry(index, index, self.own.node)

    def _become(self, role: Lead | Follow) -> None:
        state = self.state
        if role != state.role:
            state.role, state.contact, state.lost_bids = role, Contact.UNHEARD, 0
            state.doubt = state.doubt_being_read = 0
            self.actions.append(role)

    def _read(self, proposal: Entry | None, at_once: bool = False, poll: float = FOLLOWER_POLL) -> None:
        state = self.state
        is_urgent = (proposal is not None or at_once) and not state.trouble
        if not state.is_reading and (is_urgent or self.timers.is_due("poll", poll * self.own.silence)):
            state.is_reading, state.doubt_being_read = True, state.doubt
            self.actions.append(Read(state.entry, proposal))

    def _has_lasted(self, condition: str, share: float) -> bool:
        return self.timers.has_lasted(condition, share * self.own.silence)
