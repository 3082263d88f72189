"""The protocol's golden traces. Each file in `traces` has a script, and under each line what the real rules then do.

After a change to the rules, `UPDATE_TRACES=1 pytest tests/engine/test_traces.py` writes them again.
"""

import os
from collections import defaultdict
from pathlib import Path

import pytest

from flytekitplugins_elastic.config import NodeRange
from flytekitplugins_elastic.engine.protocol import leader, node
from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.leader_io import Elected, LeaderRules, Publish
from flytekitplugins_elastic.engine.protocol.messages import (
    Failure,
    Links,
    Node,
    NodeStatus,
    Offer,
    Phase,
    Report,
    Stage,
    View,
)
from flytekitplugins_elastic.engine.protocol.node_state import NodeRules, NodeState
from flytekitplugins_elastic.engine.protocol.roll_call import Answered, Lost, Watch
from flytekitplugins_elastic.engine.protocol.timers import Now

TRACES = sorted(Path(__file__).with_name("traces").glob("*.txt"))
ANSWERS = {
    io.Prepare: io.Prepared(),
    io.StopWorkers: io.WorkersStopped(),
    io.SaveLastStep: io.LastStepSaved(),
    io.HandOver: io.HandedOver(),
    io.Flush: io.Flushed(),
    io.Convert: io.Converted(),
    io.Store: io.Stored(),
    io.CheckForResult: io.ResultChecked(False),
    io.MarkStarted: io.MarkedStarted(True),
}
UNSAID = io.Post, io.Prepare, io.MakeOffer, io.CheckForResult, io.MarkStarted
"""Bookkeeping, which would bury the story."""


class Job:
    """The first node leads. Messages and actions take no time, unless the script holds them."""

    def __init__(self, nnodes, max_restarts, standby=False):
        nodes = NodeRange.parse(nnodes)
        counts = nodes.min, nodes.max, nodes.max, int(max_restarts)
        self._rules = LeaderRules(*counts, 900, 30, silence=10, grace=15, standby=bool(standby))
        self._leader, self._nodes, self._failures, self._held = None, {}, {}, {}
        self._for_nodes, self._for_leader, self._now, self._offers = [], [], 0.0, 0
        self._view, self.lines = View(), []

    def start(self, *names):
        if self._leader is None:
            self._leader, self._for_leader = leader.begin(self._rules, names[0]), [Elected()]
        for name in names:
            self._nodes[name] = NodeState()
            self._for_nodes.append((name, io.Tick()))
            self._report(name)

    def finish(self, *names):
        self._for_nodes += [(name, io.WorkersEnded()) for name in names]

    def fail(self, name, kind, *message):
        text, rank = " ".join(message), self._view.rank_of(self._nodes[name].status.offer)
        self._failures[name] = Failure(
            "exception", text, self._now, name, rank, type_name=kind.rstrip(":"), symptom="closed" in text
        )
        self._for_nodes.append((name, io.WorkersEnded(self._failures[name])))

    def kill(self, name):
        del self._nodes[name]
        self._for_leader.append(Lost(name))

    def evict(self, name):
        self._for_nodes.append((name, io.Evicted()))

    def save(self, *names):
        self._for_nodes += [(name, io.StepSaved()) for name in names]

    def pause(self, *names):
        self._for_nodes += [(name, io.StandbysPaused(self._view.standby.plan.id, are_all=True)) for name in names]

    def lose(self, name):
        self._for_nodes.append((name, io.StandbysFailed(self._view.standby.plan.id, f"a standby on {name} died")))

    def hold(self, action):
        self._held[action] = []

    def release(self, action):
        self._for_nodes += self._held.pop(action)

    def wait(self, seconds):
        end = self._now + float(seconds)
        while (due := min(state.wake_at or end + 1 for state in (self._leader, *self._nodes.values()))) <= end:
            self._now = due + 1e-6
            self._for_nodes += [(name, io.Tick()) for name in self._nodes]
            self.settle()
        self._now = end

    def settle(self):
        while True:
            events, self._for_nodes, done_by = self._for_nodes, [], defaultdict(list)
            for name, event in events:
                for action in self._step(name, event) if name in self._nodes else ():
                    self._perform(name, action)
                    if not isinstance(action, UNSAID):
                        done_by[describe(action)].append(name)
            for text, names in done_by.items():
                self._say(", ".join(names), text)
            self._lead()
            if not self._for_nodes and not self._for_leader:
                return

    def _step(self, name, event):
        rules, before = NodeRules(name, self._rules.join_timeout, 5, self._rules.grace), self._nodes[name].view
        self._nodes[name], actions = node.step(rules, self._nodes[name], event, Now(self._now, self._now))
        if isinstance(event, View) and event.probe.id != before.probe.id and not self._nodes[name].exit:
            self._report(name)  # Every link is up.
        return actions

    def _perform(self, name, action):
        answer = ANSWERS.get(type(action))
        match action:
            case io.Post():
                self._report(name)
            case io.MakeOffer():
                self._offers += 1
                answer = io.Offered(Offer(str(self._offers)))
            case io.StopWorkers():
                answer = io.WorkersStopped(self._failures.pop(name, None))
            case io.StartStandbys(view):
                answer = io.StandbysStarted(view.standby.plan.id, store_port=1)
            case io.Leave(is_evicted):
                self._report(name, NodeStatus(Stage.EVICTED if is_evicted else Stage.LEFT))
            case io.Exit():
                del self._nodes[name]
        if answer is not None:
            self._held.get(type(action).__name__, self._for_nodes).append((name, answer))

    def _report(self, name, status=None):
        state, itself = self._nodes[name], Node(name, name, int(name.rpartition("-")[2]))
        self._for_leader.append(Report(itself, status or state.status, state.counters, Links(state.view.probe.id)))

    def _lead(self):
        events, self._for_leader = self._for_leader, []
        self._leader, actions = leader.step(self._rules, self._leader, events, Now(self._now, self._now))
        for action in actions:
            if isinstance(action, Watch):
                self._for_leader.append(Answered(action.node.id))
            elif isinstance(action, Publish):
                if (text := describe(action.view)) != describe(self._view):
                    self._say("leader", text)
                self._view = action.view
                self._for_nodes += [(name, action.view) for name in sorted(action.audience)]

    def _say(self, who, text):
        self.lines.append(f"{self._now:7.1f} s  {who}: {text}")


def describe(message):
    name = type(message).__name__
    match message:
        case View(phase=Phase.RUNNING, members=members):
            names = ", ".join(member.node.name for member in members)
            spent = f"{message.restarts} restarts spent"
            return f"RUNNING round {message.round} on {names}, with {spent}{describe_standbys(message)}"
        case View(phase=Phase.STOPPING):
            return f"STOPPING, since {message.stop.describe(message.cause)}"
        case View(phase=Phase.CLOSING):
            return f"CLOSING, and {message.writer} writes {message.cause.headline if message.cause else 'the outputs'}"
        case View():
            return ", ".join(filter(None, [message.phase.name, message.notice * (message.phase is Phase.GATHERING)]))
        case io.StartWorkers(view) if view.standby and view.round > 1:
            return f"{name}, from standbys" if view.promoted_plan else f"{name}, anew, since {view.standby.fallback}"
        case io.StopWorkers():
            return f"{name}, with {message.grace:g} s of grace"
        case io.SayWaiting():
            return f"{name}, {message.why}"
        case io.Exit():
            return f"{name}, {message.kind}"
    return name


def describe_standbys(view):
    if not (standby := view.standby):
        return ""
    plan = f"; standbys for {', '.join(member.node.name for member in standby.plan.members)}" if standby.plan else ""
    return plan + f"; no standbys, since {standby.why}" * bool(standby.why) + "; dismissed" * bool(standby.dismissed)


def replay(text):
    job, lines = None, []
    for line in (line for line in text.splitlines() if not line.startswith(" ")):
        lines.append(line)
        match line.split():
            case [">", "job", *options]:
                job = Job(**dict(option.split("=") for option in options))
            case [">", command, *words]:
                getattr(job, command)(*words)
                job.settle()
                lines += job.lines
                job.lines.clear()
    return "\n".join([*lines, ""])


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_trace(path):
    if os.environ.get("UPDATE_TRACES"):
        path.write_text(replay(path.read_text()))
    assert replay(path.read_text()) == path.read_text()
