"""The membership protocol: a pure function from a state and an event to a state and actions.

    GATHERING -> RUNNING -> CLOSING -> STORING -> CLOSED
        ^           |          |
        +------ STOPPING <-----+   (a failure, a lost or a new node, a lost writer)

The leader runs it. It has no clock, socket or thread of its own, so tests can drive it alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from .blame import explain_hang, first_cause
from .messages import Failure, Member, Message, Node, NodeStatus, Phase, Report, Status, View

SYMPTOM_PATIENCE = 2.0
"""How long a "connection closed" waits for its cause to be reported."""
PREPARATION_PATIENCE = 600.0
"""Nodes that have joined get at least this long to import libraries, however short the join time-out."""
NOTICE_INTERVAL = 2.0
"""Every node reads every view, so arrivals are announced in batches."""


class Rules(Message, frozen=True):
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


class State(Message, frozen=True):
    leader: str
    view: View
    reports: dict[str, Report] = {}
    deadlines: dict[str, float] = {}


class Event(Message, frozen=True):
    """All that happened since the last step. With nothing else, only time has passed."""

    now: float
    reports: tuple[Report, ...] = ()
    lost: tuple[str, ...] = ()


class Publish(Message, frozen=True):
    view: View


class WakeAt(Message, frozen=True):
    time: float


def begin(rules: Rules, leader: str, inherited: View | None = None) -> State:
    return State(leader, inherited or View(awaited=rules.expected_nodes))


def step(rules: Rules, state: State, event: Event) -> tuple[State, list[Publish | WakeAt]]:
    turn = _Turn(rules, state, event.now)
    turn.hear(event.reports)
    turn.drop(event.lost)
    turn.settle()
    actions: list[Publish | WakeAt] = [Publish(turn.view)] if turn.view != state.view else []
    if pending := [deadline for deadline in turn.deadlines.values() if deadline > event.now]:
        actions.append(WakeAt(min(pending)))
    return State(state.leader, turn.view, turn.reports, turn.deadlines), actions


class _Turn:
    """The working copy of the state during one step."""

    def __init__(self, rules: Rules, state: State, now: float) -> None:
        self.rules, self.leader, self.now = rules, state.leader, now
        self.view, self.reports = state.view, dict(state.reports)
        self.deadlines: dict[str, float] = {}
        self._earlier_deadlines = state.deadlines

    def hear(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if report.standing.status is Status.LEFT:
                self.drop([report.node.id])
                continue
            self.reports[report.node.id] = report
            if report.node.id in self.view.dropped:
                self._change(dropped=tuple(node for node in self.view.dropped if node != report.node.id))
            if report.tally.restarts > self.view.restarts:
                self._change(restarts=report.tally.restarts)
            if report.tally.round > self.view.round and self.view.phase is Phase.GATHERING:
                self._change(round=report.tally.round, awaited=report.tally.nodes)
            if report.standing.status is Status.STORED:
                self._change(phase=Phase.CLOSED)

    def drop(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            report = self.reports.pop(node, None)
            if self.view.phase is Phase.CLOSED or node in self.view.dropped:
                continue
            # Only the live can be wrongly dropped, and at most a full job of them at once.
            self._change(dropped=(*self.view.dropped[-2 * self.rules.max_nodes :], node))
            rank = next((i for i, member in enumerate(self.view.members) if member.node.id == node), None)
            finished = report is not None and report.standing.status is Status.DONE and rank != 0
            if node == self.view.writer and self.view.cause:
                self._change(phase=Phase.CLOSING, writer=self.leader)
            elif rank is None:
                continue
            elif finished and self.view.phase is Phase.RUNNING:
                self._change(excused=(*self.view.excused, node))
            elif node == self.view.writer or self.view.phase in (Phase.RUNNING, Phase.STOPPING):
                # A loss explains every failure of its round. A real one will show again.
                self._stop(f"{self.view.members[rank].node.name} is gone")

    def settle(self) -> None:
        rules_of = {
            Phase.GATHERING: self._while_gathering,
            Phase.RUNNING: self._while_running,
            Phase.STOPPING: self._while_stopping,
            Phase.CLOSING: self._while_closing,
        }
        phase = None
        while phase is not self.view.phase and self.view.phase in rules_of:
            phase = self.view.phase
            self.deadlines = {}
            rules_of[phase]()
        if self.view.phase not in rules_of:
            self.deadlines = {}

    def _while_gathering(self) -> None:
        rules, ready, unfit = self.rules, self._ready(), self._with_status(Status.UNFIT)
        twins = [n for n, count in Counter(m.node.number for m in ready).items() if rules.static and count > 1]
        seats = len({member.node.number for member in ready}) if rules.static else len(ready)
        if seats < rules.min_nodes <= seats + len(self._with_status(Status.PREPARING)):
            timed_out = self._has_lasted("preparation", max(rules.join_timeout, PREPARATION_PATIENCE))
        else:
            timed_out = self._has_lasted("join", rules.join_timeout)
        # A pod's replacement may arrive before its silence is noticed, so a twin gets that long.
        if twins and self._has_lasted("twins", rules.silence + NOTICE_INTERVAL):
            names = " and ".join(member.node.name for member in ready if member.node.number == twins[0])
            text = f"{names} both have node rank {twins[0]}: give each node its own PET_NODE_RANK."
            self._fail(Failure("setup", text, self.now))
        elif seats >= rules.min_nodes and not twins and not self._with_status(Status.STORING):
            everyone = len(ready) + len(unfit) >= self.view.awaited
            if everyone or timed_out or self._has_lasted("last call", rules.last_call):
                self._start(ready[: rules.max_nodes])
        elif unfit and not ready and (len(unfit) >= rules.expected_nodes or timed_out):
            self._fail(first_cause(report.standing.failure for report in unfit if report.standing.failure))
        elif timed_out:
            text = f"Gave up after join_timeout={rules.join_timeout:g} s: {self._shortfall(ready)}"
            self._fail(Failure("timeout", text, self.now, recoverable=True))
        if self.view.phase is Phase.GATHERING and (ready or unfit):
            notice = self._shortfall(ready)
            if notice != self.view.notice and self._has_lasted(f"notice after {self.view.notice}", NOTICE_INTERVAL):
                self._change(notice=notice)

    def _while_running(self) -> None:
        members = self.view.members
        failures = self._failures()
        done = sum(self._status_in_round(m) is Status.DONE or m.node.id in self.view.excused for m in members)
        newcomers = self._ready() if len(members) < self.rules.max_nodes and not done else []
        if failures:
            cause = first_cause(failures)
            if not cause.symptom or self._has_lasted("symptom", SYMPTOM_PATIENCE):
                self._stop(cause.headline, cause)
        elif done == len(members):
            self._change(phase=Phase.CLOSING, writer=members[0].node.id, cause=None)
        elif quitter := next(
            (m for m in members if self._has_moved_on(m) and m.node.id not in self.view.excused), None
        ):
            self._stop(f"{quitter.node.name} asked for a new round")
        elif newcomers:
            full = len(members) + len(newcomers) >= self.rules.max_nodes
            if full or self._has_lasted("admission", self.rules.last_call):
                self._stop(f"{_list(member.node.name for member in newcomers)} joined")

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
                cause = explain_hang(cause, (s for m in members if (own := self._standing(m)) for s in own.stacks))
            if self.view.restarts >= self.rules.max_restarts or cause.kind == "setup":
                return self._fail(cause)
            self._change(restarts=self.view.restarts + 1, cause=cause, reason=cause.headline)
        self._change(phase=Phase.GATHERING, awaited=0)

    def _while_closing(self) -> None:
        writer = self.reports.get(self.view.writer)
        if writer and writer.standing.status is Status.STORING:
            self._change(phase=Phase.STORING)

    def _start(self, members: list[Member]) -> None:
        number = 1 + max(self.view.round, *(report.tally.round for report in self.reports.values()))
        round_id = f"{number}-{self.leader}"
        self._change(
            phase=Phase.RUNNING, round=number, round_id=round_id, members=tuple(members), notice="", excused=()
        )

    def _stop(self, reason: str, cause: Failure | None = None) -> None:
        self._change(phase=Phase.STOPPING, reason=reason, cause=cause, writer="")

    def _fail(self, cause: Failure) -> None:
        self._change(phase=Phase.CLOSING, cause=cause, reason=cause.headline, writer=self.leader)

    def _change(self, **changes: object) -> None:
        self.view = replace(self.view, **changes)

    def _has_lasted(self, condition: str, seconds: float) -> bool:
        """Whether this question has been asked, in every step, for `seconds`."""
        key = f"{self.view.round} {self.view.phase.value} {condition}"
        self.deadlines[key] = self._earlier_deadlines.get(key, self.now + seconds)
        return self.now >= self.deadlines[key]

    def _with_status(self, status: Status) -> list[Report]:
        return [report for report in self.reports.values() if report.standing.status is status]

    def _ready(self) -> list[Member]:
        """The nodes with an unused offer, in rank order. Those without a number keep their order of arrival."""
        used = {member.offer.id for member in self.view.members}
        offers = ((report.node, report.standing.offer) for report in self._with_status(Status.READY))
        ready = [Member(node, offer) for node, offer in offers if offer and offer.id not in used]
        return sorted(ready, key=lambda member: (member.node.number is None, member.node.number or 0))

    def _standing(self, member: Member) -> NodeStatus | None:
        report = self.reports.get(member.node.id)
        return report.standing if report else None

    def _has_moved_on(self, member: Member) -> bool:
        standing = self._standing(member)
        return standing is not None and (standing.offer is None or standing.offer.id != member.offer.id)

    def _status_in_round(self, member: Member) -> Status | None:
        standing = self._standing(member)
        return standing.status if standing and not self._has_moved_on(member) else None

    def _failures(self) -> list[Failure]:
        """A `READY` report carries the failure of the round before its offer."""
        return [
            standing.failure
            for member in self.view.members
            if (standing := self._standing(member))
            and standing.failure
            and (standing.status is Status.FAILED or self._has_moved_on(member))
        ]

    def _shortfall(self, ready: list[Member]) -> str:
        text = f"{len(ready)} of at least {self.rules.min_nodes} nodes are ready"
        if missing := self._missing([member.node for member in ready]):
            text += f"; missing: {_list(missing)}"
        for report in self._with_status(Status.UNFIT)[:1]:
            text += f"; {report.standing.failure.headline}" if report.standing.failure else ""
        return text

    def _missing(self, here: list[Node]) -> list[str]:
        numbers = {node.number for node in here}
        if here and None not in numbers:
            label = "node rank " if self.rules.static else "worker-"
            return [f"{label}{number}" for number in range(self.rules.expected_nodes) if number not in numbers]
        names = {node.name for node in here}
        return [member.node.name for member in self.view.members if member.node.name not in names]


def _list(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
