"""Runs the state machine on the node that leads: feeds it reports and losses, publishes its views."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from ...system import start_thread
from ..protocol import leader as machine
from ..protocol.messages import Node, Report, Status, View
from .heartbeats import Heartbeats

Publisher = Callable[[View, Collection[str]], None]
"""Takes the view and the nodes that have yet to get it."""


class Leader:
    """Its public methods may be called from any thread. All state is touched on its own."""

    def __init__(self, rules: machine.Rules, node_id: str, liveness: Heartbeats | None, publish: Publisher) -> None:
        self._rules, self._id, self._liveness, self._publish = rules, node_id, liveness, publish
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._watches: dict[str, tuple[Node, Future[None]]] = {}
        self._answering = {node_id}
        self._held_back: dict[str, Report] = {}
        self._reports: list[Report] = []
        self._lost: list[str] = []
        self._unaware: set[str] = set()
        self.alone = threading.Event()
        """Set while no other node takes part."""

    def start(self, inherited: View | None = None, reports: Collection[Report] = ()) -> None:
        for report in reports:
            self._on_report(report)
        for member in inherited.members if inherited else ():
            if member.node.id not in self._watches and member.node.id != self._id:
                self._watch(member.node, suspect=True)
        self._thread = start_thread("leader", self._run, machine.begin(self._rules, self._id, inherited))

    def hear(self, report: Report) -> None:
        self._inbox.put(partial(self._on_report, report))

    def greet(self, node_id: str) -> None:
        """The node has connected anew, and may have missed the current view."""
        self._inbox.put(lambda: self._unaware.add(node_id))

    def suspect(self, node_id: str) -> None:
        """The store has lost this node. That may be the store's trouble, so its beacon decides."""
        self._inbox.put(partial(self._on_suspicion, node_id))

    def stop(self, timeout: float) -> None:
        """Handles what has been heard so far, then ends."""
        self._inbox.put(None)
        self._thread.join(timeout)

    def _run(self, state: machine.State) -> None:
        self._publish(state.view, ())
        wake_at: float | None = 0.0
        running = True
        while running:
            running = self._collect(wake_at)
            before = state
            event = machine.Event(time.time(), tuple(self._reports), tuple(self._lost))
            self._reports, self._lost, wake_at = [], [], None
            state, actions = machine.step(self._rules, state, event)
            audience = {node for node in state.reports if node in self._unaware or node not in before.reports}
            self._unaware.clear()
            for action in actions:
                if isinstance(action, machine.Publish):
                    audience = {*before.reports, *state.reports}
                else:
                    wake_at = action.time
            if audience:
                self._publish(state.view, audience)
            (self.alone.clear if state.reports.keys() - {self._id} else self.alone.set)()
        for _, watch in self._watches.values():
            watch.cancel()

    def _collect(self, wake_at: float | None) -> bool:
        """Waits for news, then takes all there is: a crowd of nodes costs few steps."""
        try:
            news = self._inbox.get(timeout=None if wake_at is None else max(0, wake_at - time.time()))
            while news is not None:
                news()
                news = self._inbox.get_nowait()
        except queue.Empty:
            return True
        return False

    def _on_report(self, report: Report) -> None:
        node = report.node
        if report.standing.status is Status.LEFT:
            self._forget(node.id)
            self._reports.append(report)
        elif node.id in self._answering:
            self._reports.append(report)
        else:
            # A node that its peers cannot reach would be admitted and lost over and over.
            self._held_back[node.id] = report
            if node.id not in self._watches:
                self._watch(node)

    def _on_suspicion(self, node_id: str) -> None:
        if node_id in self._watches:
            node, watch = self._watches[node_id]
            watch.cancel()
            self._watch(node, suspect=True)

    def _on_alive(self, node_id: str) -> None:
        if node_id in self._watches:
            self._answering.add(node_id)
            if report := self._held_back.pop(node_id, None):
                self._reports.append(report)

    def _on_lost(self, node_id: str) -> None:
        self._forget(node_id)
        self._lost.append(node_id)

    def _watch(self, node: Node, suspect: bool = False) -> None:
        assert self._liveness is not None, "only a job of one node has no beacon"
        on_alive = partial(self._inbox.put, partial(self._on_alive, node.id))
        on_lost = partial(self._inbox.put, partial(self._on_lost, node.id))
        self._watches[node.id] = node, self._liveness.watch(node, on_lost, on_alive, suspect=suspect)

    def _forget(self, node_id: str) -> None:
        self._answering.discard(node_id)
        self._held_back.pop(node_id, None)
        if node_id in self._watches:
            self._watches.pop(node_id)[1].cancel()
