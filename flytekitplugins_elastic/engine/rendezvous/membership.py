"""A node's link to its job: reports go out, views come in. Each backend is one subclass."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable

from ...sockets import LOOPBACK
from ...threads import loop_caller
from ..protocol.messages import JobCounters, Node, NodeStatus, Outage, Phase, Report, Stage, View
from ..spec import JoinSpec
from .leadership import Leadership

Listener = Callable[[View | Outage], None]


class Membership(ABC):
    """It is made and used on one event loop, where it also calls its listener. Its threads only talk to the store."""

    bind_host = LOOPBACK
    """Where this node's listeners bind."""
    outage_spares_workers = False
    """Whether the store is apart from the job, so that workers can train on without it."""

    def __init__(self, spec: JoinSpec, listener: Listener, node_id: str | None = None) -> None:
        self.spec, self.timeouts = spec, spec.timeouts
        self.node = Node(node_id or uuid.uuid4().hex[:12], spec.name, spec.number, LOOPBACK)
        self.operations = 0
        """How many requests this node has made of the store."""
        self._listener, self._on_loop = listener, loop_caller()
        self._posted = NodeStatus(Stage.PREPARING), JobCounters()
        self._job_is_over = False

    def post(self, status: NodeStatus, counters: JobCounters) -> None:
        """The newest is delivered whenever the store can be reached."""
        self._posted = status, counters
        self._send()

    @property
    def store_port(self) -> int | None:
        """Of a store that this node hosts."""
        return None

    @abstractmethod
    async def leave(self) -> None:
        """Tells the others if it can, and frees everything."""

    @abstractmethod
    def _send(self) -> None: ...

    def _report(self) -> Report:
        return Report(self.node, *self._posted)

    def _deliver(self, view: View) -> None:
        status, counters = self._posted
        self._posted = status, counters.after(view)  # A store that is wiped is restored from these.
        self._job_is_over = view.phase is Phase.CLOSED
        self._listener(view)


class SoloMembership(Membership):
    """A job of one node needs the rules but no store."""

    def __init__(self, spec: JoinSpec, listener: Listener) -> None:
        super().__init__(spec, listener)
        self._leadership = Leadership(spec, self.node.id, lambda publish: self._deliver(publish.view))
        self._send()

    async def leave(self) -> None:
        self._leadership.close()

    def _send(self) -> None:
        self._leadership.tell(self._report())
