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


class Suspected(Message, frozen=True):
    """The store has lost this node. That may be the store's trouble, so the node's heartbeats decide."""

    node_id: str


class RollCall(Struct):
    leader: str
    watched: dict[str, Node] = {}
    answering: set[str] = set()
    held_back: dict[str, Report] = {}

    def copy(self) -> RollCall:
        return RollCall(self.leader, dict(self.watched), set(self.answering), dict(self.held_back))

    def knows(self, node_id: str) -> bool:
        return node_id == self.leader or node_id in self.watched

    def has_answered(self, node_id: str) -> bool:
        return node_id == self.leader or node_id in self.answering

    def hold_back(self, report: Report) -> list[Watch]:
        self.held_back[report.node.id] = report
        return self._watch(report.node, suspect=False)

    def expect(self, node: Node) -> list[Watch]:
        """For a member of an inherited view, which may be long gone."""
        return self._watch(node, suspect=True)

    def admit(self, node_id: str) -> Report | None:
        if node_id in self.watched:
            self.answering.add(node_id)
        return self.held_back.pop(node_id, None)

    def suspect(self, node_id: str) -> list[Watch]:
        return [Watch(self.watched[node_id], suspect=True)] if node_id in self.watched else []

    def forget(self, node_id: str) -> list[Unwatch]:
        self.answering.discard(node_id)
        self.held_back.pop(node_id, None)
        return [Unwatch(node_id)] if self.watched.pop(node_id, None) else []

    def _watch(self, node: Node, suspect: bool) -> list[Watch]:
        if self.knows(node.id):
            return []
        self.watched[node.id] = node
        return [Watch(node, suspect)]
