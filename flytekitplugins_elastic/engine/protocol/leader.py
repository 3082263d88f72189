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
from .leader_io import (
    Confirm,
    Confirmed,
    Elected,
    LeaderAction,
    LeaderEvent,
    LeaderRules,
    LeaderState,
    Publish,
    Reconnected,
    Resign,
)
from .messages import Exclusion, Failure, Member, Node, NodeStatus, Phase, Probe, Report, Stage, Stop, Strike, View
from .node_reports import NodeReports
from .roll_call import Answered, Lost, RollCall, Suspected
from .standby_leader import StandbyPlanner
from .texts import list_names
from .timers import Now, Timers

SYMPTOM_PATIENCE = 2.0
"""How long a "connection closed" waits for its cause to be reported."""
PREPARATION_PATIENCE = 600.0
"""Nodes that have joined get at least this long to import libraries, however short the join time-out."""
NOTICE_INTERVAL = 2.0
"""Every node reads every view, so arrivals are announced in batches."""
KILL_TIMEOUT = 5.0
"""A worker that is still there this long after SIGKILL is stuck, unless its node has GPUs."""
GPU_RELEASE_TIMEOUT = 60.0
"""How long killed workers then get to free their GPU memory. The driver unpins about 10 GB of host memory a second."""
STUCK_PATIENCE = 30.0
"""How long a job that cannot do without a node waits for its stuck worker to end."""
STEADY_ROUND = 600.0
"""In a job that saves no steps here, a round of this length counts as progress."""


def begin(rules: LeaderRules, leader: str, inherited: View | None = None, term: int = 0) -> LeaderState:
    return LeaderState(leader, replace(inherited or View(awaited=rules.expected_nodes), term=term), RollCall(leader))


def inheritance(view: View | None, term: int) -> View | None:
    """What the successor of a c10d host takes from the newest view that it has, which may not be the last."""
    if view is None or view.term != term:
        return None
    # The lost host may have charged this failure already.
    return replace(view, cause=None) if view.phase is Phase.STOPPING else view


def step(
    rules: LeaderRules, state: LeaderState, events: Iterable[LeaderEvent], now: Now
) -> tuple[LeaderState, list[LeaderAction]]:
    """Takes all that happened since the last step, so that a crowd of nodes costs few views."""
    turn = _Turn(rules, state, now)
    for event in events:
        turn.learn(event)
    turn.settle()
    actions: list[LeaderAction] = []
    if turn.view != state.view or turn.is_new:
        actions.append(Publish(turn.view, frozenset({*state.reports, *turn.reports})))
    elif unaware := {node for node in turn.reports if node in turn.reconnected or node not in state.reports}:
        actions.append(Publish(turn.view, frozenset(unaware)))
    if turn.doubt != state.doubt:
        actions.append(Confirm(turn.doubt))
    known = turn.view, turn.roll_call, turn.reports, turn.silent, turn.doubt, turn.confirmed
    return LeaderState(state.leader, *known, turn.timers.deadlines, turn.timers.wake_at), actions + turn.actions


def holds_on(rules: LeaderRules, state: LeaderState) -> bool:
    """Whether the leader keeps the job from a node that cannot reach it."""
    usable = state.reports.keys() - {exclusion.node_id for exclusion in state.view.excluded}
    is_under_way = state.view.phase is Phase.RUNNING or state.view.phase.is_ending
    return is_under_way or len(usable) >= rules.min_nodes or not rules.may_resign


class _Turn:
    """The working copy of the state during one step."""

    def __init__(self, rules: LeaderRules, state: LeaderState, now: Now) -> None:
        self.rules, self.leader, self.now = rules, state.leader, now
        self.view, self.reports, self.roll_call = state.view, dict(state.reports), state.roll_call.copy()
        self.silent, self.doubt, self.confirmed = state.silent, state.doubt, state.confirmed
        self.timers, self._earlier_deadlines = Timers({}, now), state.deadlines
        self.actions: list[LeaderAction] = []
        self.reconnected: set[str] = set()
        self.is_new = False

    @property
    def nodes(self) -> NodeReports:
        return NodeReports(self.rules, self.view, self.reports)

    @property
    def standbys(self) -> StandbyPlanner:
        return StandbyPlanner(self.nodes, self._has_lasted)

    def learn(self, event: LeaderEvent) -> None:
        match event:
            case Elected(reports):
                self._take_over(reports)
            case Report(node, NodeStatus(Stage.LEFT | Stage.EVICTED as stage)):
                self.actions += self.roll_call.forget(Lost(node.id))
                self._drop(node.id, is_evicted=stage is Stage.EVICTED)
            case Report() if self.roll_call.has_answered(event.node.id):
                self._hear(event)
            case Report():
                self.actions += self.roll_call.hold_back(event, event.node.id in self.view.dropped)
            case Answered(node_id):
                if report := self.roll_call.admit(node_id):
                    self._hear(report)
            case Suspected(node_id):
                self.actions += self.roll_call.suspect(node_id)
            case Lost(node_id, is_silent):
                self.actions += self.roll_call.forget(event)
                self._drop(node_id, is_silent=is_silent)
            case Reconnected(node_id):
                self.reconnected.add(node_id)
            case Confirmed(serial):
                self.confirmed = serial

    def _take_over(self, reports: Iterable[Report]) -> None:
        self.is_new = True
        for report in reports:
            self.learn(report)
        for member in self.view.members:
            self.actions += self.roll_call.expect(member.node)
        if (writer := self.view.writer) and (writer in self.view.dropped or not self.roll_call.knows(writer)):
            self._undrop(writer)  # A leader that is evicted drops itself, and cannot name another writer.
            self._drop(writer)

    def _hear(self, report: Report) -> None:
        node, status, before = report.node, report.status, self.reports.get(report.node.id)
        self.reports[node.id] = report
        if node.id in self.view.dropped:
            self._undrop(node.id)
        if report.counters.restarts > self.view.restarts:
            self._change(restarts=report.counters.restarts)
        if report.counters.round > self.view.round and self.view.phase is Phase.GATHERING:
            self._change(round=report.counters.round, awaited=report.counters.nodes)
        if not self.view.uses_gpus and (node.device == "gpu" or report.counters.uses_gpus):
            self._change(uses_gpus=True)
        if status.defect:
            self._exclude(Exclusion(node.id, node.name, "defect", f"{node.name} {status.defect.message}"))
        elif self.view.excluded:
            self._readmit(node.id, "defect")
        if status.stage is Stage.STORING and not (before and before.status == status):
            self._raise_doubt()
        elif status.stage is Stage.STORED:
            self._change(phase=Phase.CLOSED)

    def _drop(self, node: str, is_silent: bool = False, is_evicted: bool = False) -> None:
        report, view = self.reports.pop(node, None), self.view
        if view.phase is Phase.CLOSED or node in view.dropped:
            return
        # Only the live can be wrongly dropped, and at most a full job of them at once.
        self._change(dropped=(*view.dropped[-2 * self.rules.max_nodes :], node))
        self._readmit(node, "failures", "defect", "link", "device")
        if is_silent:
            self.silent |= {node}
            self._raise_doubt()
        rank = next((i for i, member in enumerate(view.members) if member.node.id == node), None)
        finished = report is not None and report.status.stage is Stage.DONE and rank != 0
        if node == view.writer and view.cause:
            self._change(phase=Phase.CLOSING, writer=self.leader)
        elif rank is None:
            return
        elif finished and view.phase is Phase.RUNNING:
            self._change(excused=(*view.excused, node))
        elif view.phase is Phase.STOPPING and view.is_eviction and not is_evicted:
            return  # The workers are getting their grace period, and the leader must go on allowing for it.
        elif node == view.writer or view.phase in (Phase.RUNNING, Phase.STOPPING):
            # A loss explains every failure of its round. A real one will show again.
            self._stop(Stop("evicted" if is_evicted else "lost", (view.members[rank].node.name,)))

    def _undrop(self, node: str) -> None:
        self.silent -= {node}
        self._change(dropped=tuple(other for other in self.view.dropped if other != node))

    def settle(self) -> None:
        rules_of = {
            Phase.GATHERING: self._while_gathering,
            Phase.RUNNING: self._while_running,
            Phase.STOPPING: self._while_stopping,
            Phase.CLOSING: self._while_closing,
        }
        phase = None
        while phase is not self.view.phase and self.leader not in self.view.dropped:
            self.timers = Timers(self._earlier_deadlines, self.now)
            if self.view.standby:
                self._review_standbys()
            if (phase := self.view.phase) in rules_of:
                rules_of[phase]()

    def _review_standbys(self) -> None:
        self._change(standby=self.standbys.review(f"{self.leader} {self.now.monotonic}"))
        is_open = self.view.phase is Phase.RUNNING or (self.view.phase is Phase.STOPPING and self.view.cause)
        if is_open and (failed := self.standbys.failed_promotions()):  # That explains every failure of the round.
            self._stop(Stop("asked", tuple(member.node.name for member, _ in failed)))

    def _while_gathering(self) -> None:
        if self._awaits_the_arbiter():
            return
        self._exclude_nodes_without_gpus()
        rules, nodes = self.rules, self.nodes
        ready, unfit = nodes.ready(), nodes.at_stage(Stage.UNFIT)
        twins = [n for n, count in Counter(m.node.number for m in ready).items() if rules.static and count > 1]
        seats = len({member.node.number for member in ready} if rules.static else nodes.connected(ready)[0])
        if seats < rules.min_nodes <= seats + len(nodes.at_stage(Stage.PREPARING)):
            timed_out = self._has_lasted("preparation", max(rules.join_timeout, PREPARATION_PATIENCE))
        else:
            timed_out = self._has_lasted("join", rules.join_timeout)
        # A pod's replacement may arrive before its silence is noticed, so a twin gets that long.
        if twins and self._has_lasted("twins", rules.silence + NOTICE_INTERVAL):
            names = " and ".join(member.node.name for member in ready if member.node.number == twins[0])
            text = f"{names} both have node rank {twins[0]}: give each node its own PET_NODE_RANK."
            self._fail(Failure("setup", text, self.now.wall))
        elif seats >= rules.min_nodes and not twins and not nodes.at_stage(Stage.STORING):
            barred = len({exclusion.node_id for exclusion in self.view.excluded if exclusion.kind != "link"})
            everyone = len(ready) + len(unfit) + barred >= self.view.awaited
            if everyone or timed_out or self._has_lasted("last call", rules.last_call):
                self._start_if_linked(ready)
        elif unfit and not ready and (len(unfit) >= rules.expected_nodes or timed_out):
            self._fail(first_cause(report.status.failure for report in unfit if report.status.failure))
        else:
            self._while_short(timed_out)
        if self.view.phase is Phase.GATHERING and (ready or unfit or self.view.excluded):
            self._notify(self.nodes.shortfall())

    def _while_short(self, timed_out: bool) -> None:
        rules, nodes = self.rules, self.nodes
        broken = [(r.node, r.status.defect) for r in nodes.at_stage(Stage.BROKEN) if r.status.defect]
        is_needed = broken and max(rules.expected_nodes, len(self.reports)) - len(broken) < rules.min_nodes
        may_mend = any(defect.recoverable for _, defect in broken)
        without_gpus = {each.node_id for each in self.view.excluded if each.kind == "device"}
        usable = len(self.reports.keys() - without_gpus - {node.id for node, _ in broken})
        is_in_the_way = usable < rules.min_nodes <= usable + len(self.roll_call.unreachable)
        if is_needed and (not may_mend or self._has_lasted("stuck", STUCK_PATIENCE)):
            self._fail(self._blame_defect(*min(broken, key=lambda each: each[1].recoverable)))
        elif is_in_the_way and rules.may_resign and self._has_lasted("in the way", self.rules.silence / 2):
            self.actions.append(Resign("it cannot reach nodes that can reach the store"))
        elif timed_out and (suspects := [e.node_id for e in self.view.excluded if e.kind == "failures"]):
            self._readmit(suspects[0], "failures")  # They are the job's last chance.
            self._while_gathering()
        elif timed_out:
            text = f"Gave up after join_timeout={rules.join_timeout:g} s: {nodes.shortfall()}"
            self._fail(Failure("timeout", text, self.now.wall, recoverable=True))

    def _blame_defect(self, node: Node, defect: Failure) -> Failure:
        if defect.recoverable and (cause := self.view.cause):
            note = f"The job cannot start again, since {node.name} {defect.message}."
            return replace(cause, message=f"{cause.message}\n{note}", recoverable=True)
        return replace(defect, host=node.name)

    def _while_running(self) -> None:
        self._exclude_nodes_without_gpus()
        nodes, members, strike = self.nodes, self.view.members, self.view.strike
        failures, done = nodes.failures(), sum(map(nodes.is_done, members))
        newcomers = nodes.newcomers() if len(members) < self.rules.max_nodes and not done else []
        if strike and strike.step < 0 and self._has_lasted("steady", STEADY_ROUND):
            self._change(strike=None)
        cause = first_cause(failures) if failures else None
        quitter = next((m for m in members if nodes.has_stopped_work(m) and not nodes.is_done(m)), None)
        if cause and not (cause.symptom and quitter):  # Workers that were stopped explain a closed connection.
            if not cause.symptom or self._has_lasted("symptom", SYMPTOM_PATIENCE):
                self._stop(Stop("failure"), cause)
        elif done == len(members):
            self._change(phase=Phase.CLOSING, writer=members[0].node.id, cause=None)
        elif quitter:
            self._stop(Stop("asked", (quitter.node.name,)))
        elif newcomers:
            full = len(members) + len(newcomers) >= self.rules.max_nodes
            if (full or self._has_lasted("admission", self.rules.last_call)) and not self.standbys.delays_admission():
                self._stop(Stop("joined", tuple(member.node.name for member in newcomers)))

    def _while_stopping(self) -> None:
        nodes, members = self.nodes, self.view.members
        present = [member for member in members if member.node.id not in self.view.dropped]
        if self.view.is_halting:
            if not all(map(nodes.has_stopped_work, present)) and not self._has_lasted("halt", 3 * self.rules.silence):
                return
            self._change(is_halting=False)
        if late := [member.node.id for member in present if not nodes.has_moved_on(member)]:
            graces = 2 if self.view.stop and self.view.stop.kind == "joined" else 1  # The workers save first.
            if not self._has_lasted("stop", 3 * self.rules.silence + graces * self.rules.grace + KILL_TIMEOUT):
                return
            for node in late:
                self._drop(node, is_silent=True)
        if (cause := self.view.cause) is not None:
            cause = first_cause([cause, *nodes.failures()])
            if cause.kind == "hang":
                cause = explain_hang(cause, (s for m in members if (own := nodes.status(m)) for s in own.stacks))
            if self.view.restarts >= self.rules.max_restarts or cause.kind == "setup":
                return self._fail(cause)
        if self._awaits_gpu_memory():
            return
        if cause is not None:
            self._change(restarts=self.view.restarts + 1, cause=cause)
            self._strike(cause)
        self._change(phase=Phase.GATHERING, awaited=0, notice="")

    def _awaits_gpu_memory(self) -> bool:
        """A round that began without these nodes would only be stopped again, to admit them."""
        releasing = {report.node.id for report in self.nodes.at_stage(Stage.RELEASING)}
        names = [member.node.name for member in self.view.members if member.node.id in releasing]
        if not names or self._has_lasted("release", GPU_RELEASE_TIMEOUT + self.rules.silence):
            return False
        self._notify(f"the last round's workers have yet to free their GPU memory on {list_names(names)}")
        return True

    def _while_closing(self) -> None:
        writer = self.reports.get(self.view.writer)
        if writer and writer.status.stage is Stage.STORING and not self._awaits_the_arbiter():
            self._change(phase=Phase.STORING)
        elif writer and writer.status.stage is Stage.FAILED and not self.view.cause:  # The last step is not stored.
            if lost := tuple(m.node.name for m in self.view.members if m.node.id in self.view.dropped):
                self._stop(Stop("lost", lost))  # It may have taken a part of that step along.
            elif self._has_lasted("symptom", SYMPTOM_PATIENCE):
                self._change(cause=writer.status.failure)

    def _strike(self, cause: Failure) -> None:
        """Excludes a node that has the first cause twice running, with no progress between."""
        node = next((m.node for m in self.view.members if m.node.name == cause.host and not cause.symptom), None)
        last, step = self.view.strike, self.nodes.newest_step()
        self._change(strike=node and Strike(node.id, step))
        if not (node and last and last.node_id == node.id and step <= last.step):
            return
        if self.rules.needs_first_node and node.number == 0:
            return
        if sum(member.node.id != node.id for member in self.nodes.ready()) >= self.rules.min_nodes:
            why = f"the first cause was on {node.name} twice running, with no progress between"
            self._exclude(Exclusion(node.id, node.name, "failures", why))

    def _exclude_nodes_without_gpus(self) -> None:
        """Their workers would run on CPUs. One that started before any GPU node came stays until its round ends."""
        for report in self.nodes.at_stage(Stage.READY) if self.view.uses_gpus else ():
            is_invited = self.view.phase is Phase.RUNNING and self.view.rank_of(report.status.offer) is not None
            if (node := report.node).device == "cpu" and not is_invited:
                why = f"{node.name} has no GPU, and the job's other nodes have"
                self._exclude(Exclusion(node.id, node.name, "device", why))

    def _start_if_linked(self, ready: list[Member]) -> None:
        followers = [member.node for member in ready if member.node.id != self.leader]
        if len(followers) > 1 and not {node.id for node in followers} <= {node.id for node in self.view.probe.nodes}:
            self._probe()
        late = [node.id for node in followers if self.reports[node.id].links.probe_id != self.view.probe.id]
        if late and len(followers) > 1:
            if self._has_lasted(f"probe {self.view.probe.id}", 3 * self.rules.silence):
                for node in late:
                    self._drop(node, is_silent=True)
                self._while_gathering()
            return
        members, cut_off = self.nodes.connected(ready)
        number = 1 + max(self.view.round, *(report.counters.round for report in self.reports.values()))
        self.silent = frozenset()
        self._change(
            phase=Phase.RUNNING,
            round=number,
            round_id=f"{number}-{self.leader}",
            members=tuple(members[: self.rules.max_nodes]),
            notice="",
            excused=(),
            excluded=(*(exclusion for exclusion in self.view.excluded if exclusion.kind != "link"), *cut_off),
            probe=Probe(self.view.probe.id),
            standby=self.standbys.begin_round(members[: self.rules.max_nodes]) if self.rules.standby else None,
        )

    def _probe(self) -> None:
        nodes = tuple(report.node for report in self.reports.values() if report.node.id != self.leader)
        self._change(probe=Probe(f"{self.leader} {self.now.monotonic}", nodes) if len(nodes) > 1 else Probe())

    def _stop(self, stop: Stop, cause: Failure | None = None) -> None:
        is_hung = cause is not None and cause.kind == "hang"
        self._change(phase=Phase.STOPPING, stop=stop, cause=cause, is_halting=is_hung, writer="")
        self._probe()  # While the workers are stopped, so that it adds nothing to a restart.

    def _fail(self, cause: Failure) -> None:
        self._change(phase=Phase.CLOSING, cause=cause, stop=Stop("failure"), writer=self.leader)

    def _raise_doubt(self) -> None:
        self.doubt += self.rules.arbiter == "ledger"

    def _awaits_the_arbiter(self) -> bool:
        """Whether another node may have taken the job over. If that stays open, this one steps down."""
        rules, silent = self.rules, sum(member.node.id in self.silent for member in self.view.members)
        if self.confirmed < self.doubt:
            why, patience = "the blob store has not confirmed that this side still has the job", 2 * rules.silence
        elif rules.arbiter == "majority" and 2 * silent > len(self.view.members):
            why, patience = "most of the last round's nodes are silent, and may have gone on", rules.join_timeout
        else:
            return False
        self._notify(why)
        if self._has_lasted("doubt", patience):
            self.actions.append(Resign(why))
        return True

    def _exclude(self, exclusion: Exclusion) -> None:
        if exclusion not in self.view.excluded:
            self._change(excluded=(*self.view.excluded, exclusion))

    def _readmit(self, node_id: str, *kinds: str) -> None:
        self._change(excluded=tuple(e for e in self.view.excluded if e.node_id != node_id or e.kind not in kinds))

    def _notify(self, notice: str) -> None:
        if notice != self.view.notice and self._has_lasted(f"notice after {self.view.notice}", NOTICE_INTERVAL):
            self._change(notice=notice)

    def _change(self, **changes: object) -> None:
        self.view = replace(self.view, **changes)

    def _has_lasted(self, condition: str, seconds: float) -> bool:
        return self.timers.has_lasted(f"{self.view.round} {self.view.phase.value} {condition}", seconds)
