"""Whose heartbeats the leader watches.

A node takes part only once its heartbeat server has answered. One that its peers cannot reach would otherwise be
admitted and lost over and over.
"""

from __future__ import annotations

from msgspec import Struct

from .messages import Message, Node, Report


class Watch(Message, frozen=True):
    """It takes the place of any earlier watch on the node."""

    node: Node
    suspect: bool = False
    """A suspect gets less time to give its first answer."""


class Unwatch(Message, frozen=True):
    node_id: str


class Answered(Message, frozen=True):
    node_id: str


class Lost(Message, frozen=True):
    node_id: str
    is_silent: bool = False
    """It may be alive, on the other side of a partition."""


class Suspected(Message, frozen=True):
    """The store has lost this node. That may be the store's trouble, so the node's heartbeats decide."""

    node_id: str


class RollCall(Struct):
    leader: str
    watched: dict[str, Node] = {}
    answering: set[str] = set()
    held_back: dict[str, Report] = {}
    unreachable: set[str] = set()
    """Nodes whose reports arrive, and whose heartbeat servers do not answer."""

    def copy(self) -> RollCall:
        sets = set(self.answering), dict(self.held_back), set(self.unreachable)
        return RollCall(self.leader, dict(self.watched), *sets)

    def knows(self, node_id: str) -> bool:
        return node_id == self.leader or node_id in self.watched

    def has_answered(self, node_id: str) -> bool:
        return node_id == self.leader or node_id in self.answering

    def hold_back(self, report: Report, was_dropped: bool) -> list[Watch]:
        self.held_back[report.node.id] = report
        if was_dropped:
            self.unreachable.add(report.node.id)
        return self._watch(report.node, suspect=False)

    def expect(self, node: Node) -> list[Watch]:
        """For a member of an inherited view, which may be long gone."""
        return self._watch(node, suspect=True)

    def admit(self, node_id: str) -> Report | None:
        if node_id in self.watched:
            self.answering.add(node_id)
            self.unreachable.discard(node_id)
        return self.held_back.pop(node_id, None)

    def suspect(self, node_id: str) -> list[Watch]:
        self.unreachable.discard(node_id)
        return [Watch(self.watched[node_id], suspect=True)] if node_id in self.watched else []

    def forget(self, lost: Lost) -> list[Unwatch]:
        node_id = lost.node_id
        if lost.is_silent and node_id in self.held_back:
            self.unreachable.add(node_id)
        elif not lost.is_silent:
            self.unreachable.discard(node_id)
        self.answering.discard(node_id)
        self.held_back.pop(node_id, None)
        return [Unwatch(node_id)] if self.watched.pop(node_id, None) else []

    def _watch(self, node: Node, suspect: bool) -> list[Watch]:
        if self.knows(node.id):
            return []
        self.watched[node.id] = node
        return [Watch(node, suspect)]
