"""The leader's rules: a pure function from a state and events to a state and actions.

GATHERING -> RUNNING -> CLOSING -> STORING -> CLOSED
    ^           |          |
    +------ STOPPING <-----+   (a failure, a lost or a new node, a lost writer)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from .blame import explain_hang, first_cause
from .messages import Failure, Member, Message, Node, NodeStatus, Phase, Report, Stage, Stop, View
from .roll_call import Answered, Lost, RollCall, Suspected, Unwatch, Watch
from .texts import list_names
from .timers import Now, Timers

SYMPTOM_PATIENCE = 2.0
"""How long a "connection closed" waits for its cause to be reported."""
PREPARATION_PATIENCE = 600.0
"""Nodes that have joined get at least this long to import libraries, however short the join time-out."""
NOTICE_INTERVAL = 2.0
"""Every node reads every view, so arrivals are announced in batches."""


class LeaderRules(Message, frozen=True):
    min_nodes: int
    max_nodes: int
    expected_nodes: int
    """The first round starts at once with this many."""
    max_restarts: int
    join_timeout: float
    last_call: float
    silence: float
    static: bool = False
    """Each node brings its rank."""


class LeaderState(Message, frozen=True):
    leader: str
    view: View
    roll_call: RollCall
    reports: dict[str, Report] = {}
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


LeaderEvent = Elected | Report | Answered | Lost | Suspected | Reconnected
LeaderAction = Publish | Watch | Unwatch


def begin(rules: LeaderRules, leader: str, inherited: View | None = None) -> LeaderState:
    return LeaderState(leader, inherited or View(awaited=rules.expected_nodes), RollCall(leader))


def step(
    rules: LeaderRules, state: LeaderState, events: Iterable[LeaderEvent], now: Now
) -> tuple[LeaderState, list[LeaderAction]]:
    """Takes all that happened since the last step, so that a crowd of nodes costs few views."""
    turn = _Turn(rules, state, now)
    for event in events:
        turn.learn(event)
    turn.settle()
    actions: list[LeaderAction] = [*turn.watches]
    if turn.view != state.view or turn.is_new:
        actions.append(Publish(turn.view, frozenset({*state.reports, *turn.reports})))
    elif unaware := {node for node in turn.reports if node in turn.reconnected or node not in state.reports}:
        actions.append(Publish(turn.view, frozenset(unaware)))
    timers = turn.timers
    return LeaderState(state.leader, turn.view, turn.roll_call, turn.reports, timers.deadlines, timers.wake_at), actions


class _Turn:
    """The working copy of the state during one step."""

    def __init__(self, rules: LeaderRules, state: LeaderState, now: Now) -> None:
        self.rules, self.leader, self.now = rules, state.leader, now
        self.view, self.reports, self.roll_call = state.view, dict(state.reports), state.roll_call.copy()
        self.timers, self._earlier_deadlines = Timers({}, now), state.deadlines
        self.watches: list[Watch | Unwatch] = []
        self.reconnected: set[str] = set()
        self.is_new = False

    def learn(self, event: LeaderEvent) -> None:
        match event:
            case Elected(reports):
                self._take_over(reports)
            case Report(node, NodeStatus(Stage.LEFT)):
                self.learn(Lost(node.id))
            case Report() if self.roll_call.has_answered(event.node.id):
                self._hear(event)
            case Report():
                self.watches += self.roll_call.hold_back(event)
            case Answered(node_id):
                if report := self.roll_call.admit(node_id):
                    self._hear(report)
            case Suspected(node_id):
                self.watches += self.roll_call.suspect(node_id)
            case Lost(node_id):
                self.watches += self.roll_call.forget(node_id)
                self.drop([node_id])
            case Reconnected(node_id):
                self.reconnected.add(node_id)

    def _take_over(self, reports: Iterable[Report]) -> None:
        self.is_new = True
        for report in reports:
            self.learn(report)
        for member in self.view.members:
            self.watches += self.roll_call.expect(member.node)
        if self.view.writer and not self.roll_call.knows(self.view.writer):
            self.drop([self.view.writer])

    def _hear(self, report: Report) -> None:
        self.reports[report.node.id] = report
        if report.node.id in self.view.dropped:
            self._change(dropped=tuple(node for node in self.view.dropped if node != report.node.id))
        if report.counters.restarts > self.view.restarts:
            self._change(restarts=report.counters.restarts)
        if report.counters.round > self.view.round and self.view.phase is Phase.GATHERING:
            self._change(round=report.counters.round, awaited=report.counters.nodes)
        if report.status.stage is Stage.STORED:
            self._change(phase=Phase.CLOSED)

    def drop(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            report = self.reports.pop(node, None)
            if self.view.phase is Phase.CLOSED or node in self.view.dropped:
                continue
            # Only the live can be wrongly dropped, and at most a full job of them at once.
            self._change(dropped=(*self.view.dropped[-2 * self.rules.max_nodes :], node))
            rank = next((i for i, member in enumerate(self.view.members) if member.node.id == node), None)
            finished = report is not None and report.status.stage is Stage.DONE and rank != 0
            if node == self.view.writer and self.view.cause:
                self._change(phase=Phase.CLOSING, writer=self.leader)
            elif rank is None:
                continue
            elif finished and self.view.phase is Phase.RUNNING:
                self._change(excused=(*self.view.excused, node))
            elif node == self.view.writer or self.view.phase in (Phase.RUNNING, Phase.STOPPING):
                # A loss explains every failure of its round. A real one will show again.
                self._stop(Stop("lost", (self.view.members[rank].node.name,)))

    def settle(self) -> None:
        rules_of = {
            Phase.GATHERING: self._while_gathering,
            Phase.RUNNING: self._while_running,
            Phase.STOPPING: self._while_stopping,
            Phase.CLOSING: self._while_closing,
        }
        phase = None
        while phase is not self.view.phase:
            phase, self.timers = self.view.phase, Timers(self._earlier_deadlines, self.now)
            if phase in rules_of:
                rules_of[phase]()

    def _while_gathering(self) -> None:
        rules, ready, unfit = self.rules, self._ready(), self._at_stage(Stage.UNFIT)
        twins = [n for n, count in Counter(m.node.number for m in ready).items() if rules.static and count > 1]
        seats = len({member.node.number for member in ready}) if rules.static else len(ready)
        if seats < rules.min_nodes <= seats + len(self._at_stage(Stage.PREPARING)):
            timed_out = self._has_lasted("preparation", max(rules.join_timeout, PREPARATION_PATIENCE))
        else:
            timed_out = self._has_lasted("join", rules.join_timeout)
        # A pod's replacement may arrive before its silence is noticed, so a twin gets that long.
        if twins and self._has_lasted("twins", rules.silence + NOTICE_INTERVAL):
            names = " and ".join(member.node.name for member in ready if member.node.number == twins[0])
            text = f"{names} both have node rank {twins[0]}: give each node its own PET_NODE_RANK."
            self._fail(Failure("setup", text, self.now.wall))
        elif seats >= rules.min_nodes and not twins and not self._at_stage(Stage.STORING):
            everyone = len(ready) + len(unfit) >= self.view.awaited
            if everyone or timed_out or self._has_lasted("last call", rules.last_call):
                self._start(ready[: rules.max_nodes])
        elif unfit and not ready and (len(unfit) >= rules.expected_nodes or timed_out):
            self._fail(first_cause(report.status.failure for report in unfit if report.status.failure))
        elif timed_out:
            text = f"Gave up after join_timeout={rules.join_timeout:g} s: {self._shortfall(ready)}"
            self._fail(Failure("timeout", text, self.now.wall, recoverable=True))
        if self.view.phase is Phase.GATHERING and (ready or unfit):
            notice = self._shortfall(ready)
            if notice != self.view.notice and self._has_lasted(f"notice after {self.view.notice}", NOTICE_INTERVAL):
                self._change(notice=notice)

    def _while_running(self) -> None:
        members = self.view.members
        failures = self._failures()
        done = sum(self._stage_in_round(m) is Stage.DONE or m.node.id in self.view.excused for m in members)
        newcomers = self._ready() if len(members) < self.rules.max_nodes and not done else []
        if failures:
            cause = first_cause(failures)
            if not cause.symptom or self._has_lasted("symptom", SYMPTOM_PATIENCE):
                self._stop(Stop("failure"), cause)
        elif done == len(members):
            self._change(phase=Phase.CLOSING, writer=members[0].node.id, cause=None)
        elif quitter := next(
            (m for m in members if self._has_moved_on(m) and m.node.id not in self.view.excused), None
        ):
            self._stop(Stop("asked", (quitter.node.name,)))
        elif newcomers:
            full = len(members) + len(newcomers) >= self.rules.max_nodes
            if full or self._has_lasted("admission", self.rules.last_call):
                self._stop(Stop("joined", tuple(member.node.name for member in newcomers)))

    def _while_stopping(self) -> None:
        members = self.view.members
        if late := [m.node.id for m in members if m.node.id not in self.view.dropped and not self._has_moved_on(m)]:
            if not self._has_lasted("stop", 3 * self.rules.silence):
                return
            self.drop(late)
        cause = self.view.cause
        if cause is not None:
            cause = first_cause([cause, *self._failures()])
            if cause.kind == "hang":
                cause = explain_hang(cause, (s for m in members if (own := self._status(m)) for s in own.stacks))
            if self.view.restarts >= self.rules.max_restarts or cause.kind == "setup":
                return self._fail(cause)
            self._change(restarts=self.view.restarts + 1, cause=cause)
        self._change(phase=Phase.GATHERING, awaited=0)

    def _while_closing(self) -> None:
        writer = self.reports.get(self.view.writer)
        if writer and writer.status.stage is Stage.STORING:
            self._change(phase=Phase.STORING)

    def _start(self, members: list[Member]) -> None:
        number = 1 + max(self.view.round, *(report.counters.round for report in self.reports.values()))
        round_id = f"{number}-{self.leader}"
        self._change(
            phase=Phase.RUNNING, round=number, round_id=round_id, members=tuple(members), notice="", excused=()
        )

    def _stop(self, stop: Stop, cause: Failure | None = None) -> None:
        self._change(phase=Phase.STOPPING, stop=stop, cause=cause, writer="")

    def _fail(self, cause: Failure) -> None:
        self._change(phase=Phase.CLOSING, cause=cause, stop=Stop("failure"), writer=self.leader)

    def _change(self, **changes: object) -> None:
        self.view = replace(self.view, **changes)

    def _has_lasted(self, condition: str, seconds: float) -> bool:
        return self.timers.has_lasted(f"{self.view.round} {self.view.phase.value} {condition}", seconds)

    def _at_stage(self, stage: Stage) -> list[Report]:
        return [report for report in self.reports.values() if report.status.stage is stage]

    def _ready(self) -> list[Member]:
        """The nodes with an unused offer, in rank order. Those without a number keep their order of arrival."""
        used = {member.offer.id for member in self.view.members}
        offers = ((report.node, report.status.offer) for report in self._at_stage(Stage.READY))
        ready = [Member(node, offer) for node, offer in offers if offer and offer.id not in used]
        return sorted(ready, key=lambda member: (member.node.number is None, member.node.number or 0))

    def _status(self, member: Member) -> NodeStatus | None:
        report = self.reports.get(member.node.id)
        return report.status if report else None

    def _has_moved_on(self, member: Member) -> bool:
        status = self._status(member)
        return status is not None and (status.offer is None or status.offer.id != member.offer.id)

    def _stage_in_round(self, member: Member) -> Stage | None:
        status = self._status(member)
        return status.stage if status and not self._has_moved_on(member) else None

    def _failures(self) -> list[Failure]:
        """A `READY` report carries the failure of the round before its offer."""
        return [
            status.failure
            for member in self.view.members
            if (status := self._status(member))
            and status.failure
            and (status.stage is Stage.FAILED or self._has_moved_on(member))
        ]

    def _shortfall(self, ready: list[Member]) -> str:
        text = f"{len(ready)} of at least {self.rules.min_nodes} nodes are ready"
        if missing := self._missing([member.node for member in ready]):
            text += f"; missing: {list_names(missing)}"
        for report in self._at_stage(Stage.UNFIT)[:1]:
            text += f"; {report.status.failure.headline}" if report.status.failure else ""
        return text

    def _missing(self, here: list[Node]) -> list[str]:
        numbers = {node.number for node in here}
        if here and None not in numbers:
            label = "node rank " if self.rules.static else "worker-"
            return [f"{label}{number}" for number in range(self.rules.expected_nodes) if number not in numbers]
        names = {node.name for node in here}
        return [member.node.name for member in self.view.members if member.node.name not in names]
