"""What the leader's rules are given and told, what they remember, and what they ask for."""

from __future__ import annotations

from typing import Literal

from .messages import Message, Report, View
from .roll_call import Answered, Lost, RollCall, Suspected, Unwatch, Watch

Arbiter = Literal["store", "ledger", "majority"]
"""What keeps a leader that has been replaced from going on. With "store", it can publish nothing any more."""


class LeaderRules(Message, frozen=True):
    min_nodes: int
    max_nodes: int
    expected_nodes: int
    """The first round starts at once with this many."""
    max_restarts: int
    join_timeout: float
    last_call: float
    silence: float
    grace: float = 0
    static: bool = False
    """Each node brings its rank."""
    arbiter: Arbiter = "store"
    may_resign: bool = False
    """Another node can lead, and the search for one that reaches the minimum has not gone on for too long."""
    needs_first_node: bool = False
    standby: bool = False


class LeaderState(Message, frozen=True):
    leader: str
    view: View
    roll_call: RollCall
    reports: dict[str, Report] = {}
    silent: frozenset[str] = frozenset()
    """Nodes that were dropped without having died, since the last round began. They may have another leader."""
    doubt: int = 0
    confirmed: int = 0
    """The numbers of the last `Confirm` and of the last `Confirmed`."""
    deadlines: dict[str, float] = {}
    wake_at: float | None = None


class Elected(Message, frozen=True):
    """A leader's first event, with the reports that were posted before it."""

    reports: tuple[Report, ...] = ()


class Reconnected(Message, frozen=True):
    """This node may have missed the current view."""

    node_id: str


class Publish(Message, frozen=True):
    view: View
    audience: frozenset[str]
    """The nodes that have yet to get it."""


class Confirm(Message, frozen=True):
    """Ask the ledger whether this node still leads."""

    serial: int


class Confirmed(Message, frozen=True):
    serial: int


class Resign(Message, frozen=True):
    why: str


LeaderEvent = Elected | Report | Answered | Lost | Suspected | Reconnected | Confirmed
LeaderAction = Publish | Watch | Unwatch | Confirm | Resign
