"""A node's link to its job: standings go out, views come in. Each backend is one subclass."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ...config import NodeRange, Timeouts
from ...system import LOOPBACK
from ..protocol.leader import Rules
from ..protocol.messages import JobCounters, Node, NodeStatus, Report, Status, View
from .leadership import Leader


@dataclass(frozen=True)
class JoinSpec:
    """Which job to join, where, and as whom."""

    job_id: str
    nodes: NodeRange
    name: str
    number: int | None = None
    backend: str = "c10d"
    endpoint: str = ""
    configs: Mapping[str, Any] = field(default_factory=dict)
    max_restarts: int = 0
    expected_nodes: int | None = None
    """How many nodes will come, where that is known to be fewer than the maximum."""
    hosts_store: bool | None = None
    """Left open, the first node to start on the endpoint's machine does."""
    local_addr: str | None = None

    def rules(self, timeouts: Timeouts) -> Rules:
        return Rules(
            min_nodes=self.nodes.min,
            max_nodes=self.nodes.max,
            expected_nodes=self.expected_nodes or self.nodes.max,
            max_restarts=self.max_restarts,
            join_timeout=timeouts.join,
            last_call=timeouts.last_call,
            silence=timeouts.silence,
            static=self.backend == "static",
        )


@dataclass(frozen=True)
class Outage:
    """The job cannot be reached. The next view ends it."""

    why: str
    hopeless: bool = False
    """Waiting will not help, as with a wrong password."""


Listener = Callable[[View | Outage], None]


class Membership(ABC):
    bind_host = LOOPBACK
    """Where this node's listeners bind."""
    outage_spares_workers = False
    """Whether the store is apart from the job, so that workers can train on without it."""

    def __init__(self, spec: JoinSpec, timeouts: Timeouts | None = None) -> None:
        self.spec = spec
        self.timeouts = timeouts or Timeouts.parse(spec.configs)
        self.node = Node(uuid.uuid4().hex[:12], spec.name, spec.number, LOOPBACK)
        self.operations = 0
        """How many requests this node has made of the store."""
        self._standing = NodeStatus(Status.PREPARING)
        self._tally = JobCounters()

    def start(self, listener: Listener) -> None:
        """Returns at once. `listener` is called from other threads."""
        self._listener = listener
        self._connect()

    def post(self, standing: NodeStatus) -> None:
        """Never blocks. The newest standing is delivered whenever the store can be reached."""
        self._standing = standing
        self._send()

    @abstractmethod
    def leave(self) -> None:
        """Tells the others if it can, and frees everything."""

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _send(self) -> None: ...

    def _report(self) -> Report:
        return Report(self.node, self._standing, self._tally)

    def _deliver(self, view: View) -> None:
        if view.round >= self._tally.round and view.members:
            self._tally = replace(self._tally, round=view.round, nodes=len(view.members))
        self._tally = replace(self._tally, restarts=max(view.restarts, self._tally.restarts))
        if self.node.id in view.dropped and self._standing.status is not Status.LEFT:
            self._send()
        self._listener(view)


class SoloMembership(Membership):
    """A job of one node needs the rules but no store."""

    def leave(self) -> None:
        self._leader.stop(self.timeouts.close)

    def _connect(self) -> None:
        self._leader = Leader(self.spec.rules(self.timeouts), self.node.id, None, self._publish)
        self._leader.start()

    def _send(self) -> None:
        self._leader.hear(self._report())

    def _publish(self, view: View, _: Collection[str]) -> None:
        self._deliver(view)
