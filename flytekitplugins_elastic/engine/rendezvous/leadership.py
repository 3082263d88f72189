"""Runs the leader's rules on the node that leads: feeds them events, and carries their actions out."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...system.log import logger
from ...system.threads import is_set_within, start_task
from ..protocol import leader
from ..protocol.leader_io import Arbiter, Confirm, Elected, LeaderEvent, LeaderRules, Publish, Resign
from ..protocol.messages import Node, Report, View
from ..protocol.roll_call import Answered, Lost, Unwatch, Watch
from ..spec import JoinSpec
from .clock import Alarm, now
from .heartbeats import await_loss


@dataclass(frozen=True)
class Mandate:
    """What a node starts to lead with."""

    inherited: View | None = None
    replaces: Node | None = None
    term: int = 0
    arbiter: Arbiter = "store"
    may_resign: bool = False


class Leadership:
    """It lives on the agent's loop."""

    def __init__(
        self,
        spec: JoinSpec,
        node_id: str,
        perform: Callable[[Publish | Confirm | Resign], None],
        mandate: Mandate,
        reports: Iterable[Report] = (),
    ) -> None:
        self._rules, self._timeouts, self._perform = _rules_of(spec, mandate), spec.timeouts, perform
        self._state = leader.begin(self._rules, node_id, mandate.inherited, mandate.term)
        self._events: list[LeaderEvent] = []
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._alarm, self._alone, self._is_closed = Alarm(self._step), asyncio.Event(), False
        self.uninformed = set(range(spec.nodes.max)) - {spec.number}
        """The numbers of the nodes that have yet to hear of the job's end."""
        self.all_are_informed = asyncio.Event()
        self.tell(Elected(tuple(reports)))
        if mandate.replaces and mandate.replaces.id != node_id:
            logger.info("this node takes the store over from %s", mandate.replaces.name)
            self.tell(Lost(mandate.replaces.id))

    @property
    def holds_on(self) -> bool:
        return leader.holds_on(self._rules, self._state)

    @property
    def followers(self) -> set[str]:
        return self._state.reports.keys() - {self._state.leader}

    def tell(self, event: LeaderEvent) -> None:
        if not self._events:
            asyncio.get_running_loop().call_soon(self._step)
        self._events.append(event)
        if isinstance(event, Report) and event.status.informed:
            self.uninformed -= set(event.status.informed)
            if not self.uninformed:
                self.all_are_informed.set()

    async def outlast_the_others(self) -> None:
        """They have yet to read the last view."""
        await is_set_within(self._alone, self._timeouts.close)

    def close(self) -> None:
        """Handles what has been heard so far, then ends."""
        self._step()
        self._is_closed = True
        self._alarm.set(None)
        for watch in self._watches.values():
            watch.cancel()

    def _step(self) -> None:
        events, self._events = self._events, []
        if self._is_closed:
            return
        self._state, actions = leader.step(self._rules, self._state, events, now())
        for action in actions:
            match action:
                case Watch(node):
                    self._unwatch(node.id)
                    self._watches[node.id] = start_task("watch", self._watch(action))
                case Unwatch(node_id):
                    self._unwatch(node_id)
                case _:
                    self._perform(action)
        self._alarm.set(self._state.wake_at)
        (self._alone.clear if self.followers else self._alone.set)()

    async def _watch(self, watch: Watch) -> None:
        node = watch.node
        has_died = await await_loss(node, self._timeouts, watch.suspect, lambda: self.tell(Answered(node.id)))
        self.tell(Lost(node.id, is_silent=not has_died))

    def _unwatch(self, node_id: str) -> None:
        if watch := self._watches.pop(node_id, None):
            watch.cancel()


def _rules_of(spec: JoinSpec, mandate: Mandate) -> LeaderRules:
    return LeaderRules(
        min_nodes=spec.nodes.min,
        max_nodes=spec.nodes.max,
        expected_nodes=spec.expected_nodes or spec.nodes.max,
        max_restarts=spec.max_restarts,
        join_timeout=spec.timeouts.join,
        last_call=spec.timeouts.last_call,
        silence=spec.timeouts.silence,
        grace=spec.shutdown_timeout,
        needs_first_node=spec.needs_first_node,
        standby=spec.standby,
        static=spec.backend == "static",
        arbiter=mandate.arbiter,
        may_resign=mandate.may_resign,
    )
