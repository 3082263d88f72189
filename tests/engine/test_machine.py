"""The membership protocol alone, against model nodes and a hostile network."""

import itertools
from dataclasses import dataclass, field

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from flytekitplugins_elastic.engine.protocol import leader as machine
from flytekitplugins_elastic.engine.protocol.messages import (
    Failure,
    JobCounters,
    Node,
    NodeStatus,
    Offer,
    Phase,
    Report,
    Status,
)

RULES = machine.Rules(2, 3, 3, max_restarts=3, join_timeout=1e6, last_call=30, silence=10)
PODS = st.integers(0, 3)


@dataclass
class Model:
    """Does what an agent does with each view."""

    node: Node
    ids: itertools.count
    tally: JobCounters = field(default_factory=JobCounters)
    round_id: str | None = None
    standing: NodeStatus | None = None
    may_store: bool = False
    inbox: list = field(default_factory=list)
    outbox: list = field(default_factory=list)

    def post(self, status, failure=None, offer=None):
        self.standing = NodeStatus(status, offer or self.standing.offer, failure)
        self.outbox.append(Report(self.node, self.standing, self.tally))

    def offer(self):
        self.round_id = None
        failed = self.standing and self.standing.status is Status.FAILED
        self.post(Status.READY, self.standing.failure if failed else None, Offer(str(next(self.ids))))

    def see(self, view):
        if view.round >= self.tally.round and view.members:
            self.tally = JobCounters(view.round, max(view.restarts, self.tally.restarts), len(view.members))
        if self.node.id in view.dropped:
            self.post(self.standing.status, self.standing.failure)
        listed = view.rank_of(self.standing.offer) is not None
        self.may_store = view.phase is Phase.STORING and view.writer == self.node.id
        if view.phase is Phase.CLOSING and view.writer == self.node.id:
            self.post(Status.STORING)
        elif view.phase.is_ending:
            pass
        elif view.phase is Phase.RUNNING and listed and self.round_id is None:
            self.round_id = view.round_id
            self.post(Status.RUNNING)
        elif (view.phase is not Phase.RUNNING or view.round_id != self.round_id) if self.round_id else listed:
            self.offer()


class Job(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ids, self.now, self.pods = itertools.count(), 0.0, {}
        self.unnoticed, self.rounds, self.failures = [], {}, 0
        self.state = None

    @initialize(count=st.integers(1, 4))
    def begin(self, count):
        for number in range(count):
            self.start_pod(number)

    def step(self, reports=(), lost=()):
        before = self.state
        self.state, actions = machine.step(RULES, before, machine.Event(self.now, tuple(reports), tuple(lost)))
        assert machine.step(RULES, before, machine.Event(self.now, tuple(reports), tuple(lost)))[0] == self.state
        assert msgspec.json.decode(msgspec.json.encode(self.state), type=machine.State) == self.state
        view = self.state.view
        published = any(isinstance(action, machine.Publish) for action in actions)
        for pod in self.pods.values():
            known, was_known = pod.node.id in self.state.reports, pod.node.id in before.reports
            if (published and (known or was_known)) or (known and not was_known):
                pod.inbox.append(view)
        self.check(before.view, view)

    def check(self, before, view):
        assert before.restarts <= view.restarts <= min(self.failures, RULES.max_restarts)
        if view.phase is Phase.RUNNING:
            assert self.rounds.setdefault(view.round_id, view.members) == view.members, "one membership in each round"
            assert RULES.min_nodes <= len(view.members) <= RULES.max_nodes
            assert [view.rank_of(member.offer) for member in view.members] == list(range(len(view.members)))
            numbers = [member.node.number for member in view.members]
            assert numbers == sorted(numbers)
            assert len({member.node.id for member in view.members}) == len(numbers)
        if view.phase is Phase.STORING:
            # A node that was dropped cannot be stopped, but no second one is told to write beside a present one.
            writers = {p.node.id for p in self.pods.values() if p.may_store and p.node.id in self.state.reports}
            assert writers <= {view.writer}, "at most one writer"

    @rule(number=PODS)
    def start_pod(self, number):
        if number in self.pods:
            return
        pod = self.pods[number] = Model(Node(f"n{next(self.ids)}", f"worker-{number}", number), self.ids)
        pod.offer()
        if number == 0:  # It hosts the store, which starts empty.
            self.state, self.unnoticed = machine.begin(RULES, pod.node.id), []
            for other in self.pods.values():
                other.inbox.clear()
                other.outbox = [Report(other.node, other.standing, other.tally)]

    @rule(number=PODS)
    def crash(self, number):
        if pod := self.pods.pop(number, None):
            self.unnoticed.append(pod.node.id)

    @precondition(lambda self: 0 in self.pods and self.unnoticed)
    @rule()
    def notice_a_crash(self):
        self.step(lost=[self.unnoticed.pop(0)])

    @precondition(lambda self: 0 in self.pods)
    @rule(number=st.integers(1, 3))
    def wrongly_drop(self, number):
        if number in self.pods and self.pods[number].node.id in self.state.reports:
            self.step(lost=[self.pods[number].node.id])

    @rule(number=PODS, fails=st.booleans(), symptom=st.booleans())
    def workers_end(self, number, fails, symptom):
        pod = self.pods.get(number)
        if pod and pod.standing.status is Status.RUNNING:
            self.failures += fails
            failure = Failure("exception", "boom", self.now, symptom=symptom) if fails else None
            pod.post(Status.FAILED if fails else Status.DONE, failure)

    @precondition(lambda self: 0 in self.pods)
    @rule(number=PODS, skip=st.booleans())
    def deliver(self, number, skip):
        if pod := self.pods.get(number):
            for box in (pod.outbox, pod.inbox) if skip else ():
                del box[:-1]
            if pod.inbox:
                pod.see(pod.inbox.pop(0))
            if pod.outbox:
                self.step(reports=[pod.outbox.pop(0)])

    @precondition(lambda self: 0 in self.pods)
    @rule()
    def deliver_everything(self):
        while any(pod.inbox or pod.outbox for pod in self.pods.values()):
            for number in list(self.pods):
                self.deliver(number, skip=False)

    @precondition(lambda self: 0 in self.pods)
    @rule(seconds=st.sampled_from([1, 5, 40]))
    def wait(self, seconds):
        self.now += seconds
        self.step()

    def teardown(self):
        """Once faults stop, the job must come to its end."""
        if self.state is None:
            return
        for number in range(RULES.max_nodes):
            self.start_pod(number)
        while self.unnoticed:
            self.notice_a_crash()
        for _ in range(8):
            self.deliver_everything()
            for number, pod in self.pods.items():
                self.workers_end(number, fails=False, symptom=False)
                if pod.may_store:
                    pod.post(Status.STORED)
            self.deliver_everything()
            self.wait(40)
        assert self.state.view.phase is Phase.CLOSED
        assert self.state.view.cause is None or self.state.view.restarts == RULES.max_restarts


def test_nodes_that_are_still_importing_are_not_timed_out_with_the_absent():
    rules = msgspec.structs.replace(RULES, join_timeout=5)

    def phase_after_a_minute(present):
        reports = tuple(Report(Node(str(n), f"worker-{n}", n), NodeStatus(Status.PREPARING)) for n in range(present))
        state, _ = machine.step(rules, machine.begin(rules, "0"), machine.Event(0, reports))
        return machine.step(rules, state, machine.Event(60))[0].view.phase

    assert [phase_after_a_minute(1), phase_after_a_minute(2)] == [Phase.CLOSING, Phase.GATHERING]


TestJob = Job.TestCase
TestJob.settings = settings(max_examples=250, stateful_step_count=60, deadline=None, derandomize=True, database=None)
