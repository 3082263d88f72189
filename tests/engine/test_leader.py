"""Rules of the leader that the simulator's schedules are too short for."""

from msgspec.structs import replace

from flytekitplugins_elastic.engine.protocol import leader
from flytekitplugins_elastic.engine.protocol.leader_io import Elected, LeaderRules
from flytekitplugins_elastic.engine.protocol.messages import (
    Failure,
    JobCounters,
    Node,
    NodeStatus,
    Offer,
    Phase,
    Report,
    Stage,
    View,
)
from flytekitplugins_elastic.engine.protocol.roll_call import Answered, Lost
from flytekitplugins_elastic.engine.protocol.timers import Now

RULES = LeaderRules(2, 3, 3, max_restarts=3, join_timeout=5, last_call=30, silence=10)


def test_nodes_that_are_still_importing_are_not_timed_out_with_the_absent():
    def phase_after_a_minute(present):
        reports = [Report(Node(str(n), f"worker-{n}", n), NodeStatus(Stage.PREPARING)) for n in range(present)]
        state, _ = leader.step(RULES, leader.begin(RULES, "0"), [*reports, Answered("1")], Now(0, 0))
        return leader.step(RULES, state, [], Now(60, 0))[0].view.phase

    assert [phase_after_a_minute(1), phase_after_a_minute(2)] == [Phase.CLOSING, Phase.GATHERING]


def ready(number, device, offer="first", counters=JobCounters()):  # noqa: B008 - It is frozen.
    node = Node(str(number), f"worker-{number}", number, device=device)
    return Report(node, NodeStatus(Stage.READY, Offer(f"{number} {offer}")), counters)


def members_after(*steps):
    """Of the round that runs once each step's events have been followed by the last call."""
    rules = replace(RULES, min_nodes=1, join_timeout=600)
    state = leader.begin(rules, "0")
    for index, events in enumerate(steps):
        state, _ = leader.step(rules, state, events, Now(100 * index, 0))
        state, _ = leader.step(rules, state, [], Now(100 * index + 50, 0))
    return [member.node.number for member in state.view.members if state.view.phase is Phase.RUNNING]


def test_a_node_without_gpus_has_a_place_only_in_a_job_without_gpus():
    both = [ready(0, "cpu"), ready(1, "gpu"), Answered("1")]
    assert members_after([ready(0, "cpu"), ready(1, "cpu"), Answered("1")]) == [0, 1]
    assert members_after([ready(0, None), *both[1:]]) == [0, 1], "a count of workers says nothing of devices"
    assert members_after(both) == [1]
    assert members_after(both[:1]) == [0]
    assert members_after(both[:1], both[1:], [ready(0, "cpu", "second")]) == [1], "it came first, and makes way"
    remembers = JobCounters().after(View(uses_gpus=True))
    assert members_after([ready(0, "cpu", counters=remembers)]) == [], "it has taken a GPU job over"


def test_a_last_step_that_is_not_stored_fails_the_job_unless_a_node_has_gone_with_a_part():
    rules, failure = replace(RULES, expected_nodes=2, max_nodes=2), Failure("setup", "not stored", 0)

    def view_after(*events):
        nodes = [ready(0, None), ready(1, None)]
        done = [replace(report, status=replace(report.status, stage=Stage.DONE)) for report in nodes]
        failed = replace(nodes[0], status=NodeStatus(Stage.FAILED, nodes[0].status.offer, failure))
        state = leader.begin(rules, "0")
        for second, step in enumerate(([*nodes, Answered("1")], done, [failed], events, [], [])):
            state, _ = leader.step(rules, state, step, Now(second, 0))
        return state.view.phase, state.view.cause

    assert view_after() == (Phase.CLOSING, failure)
    assert view_after(Lost("1")) == (Phase.STOPPING, None)


def test_a_closed_connection_costs_no_restart_if_a_lost_leader_had_stopped_the_other_workers():
    rules, nodes = replace(RULES, expected_nodes=2, max_nodes=2), [ready(0, None), ready(1, None)]
    running = leader.step(rules, leader.begin(rules, "0"), [*nodes, Answered("1")], Now(0, 0))[0].view
    symptom = Failure("exception", "connection closed", 0, symptom=True)
    failed = replace(nodes[0], status=NodeStatus(Stage.FAILED, nodes[0].status.offer, symptom))
    state = leader.begin(rules, "0", running, term=1)
    steps = [Elected([failed, ready(1, None, "second")]), Answered("1")], [], [ready(0, None, "second")]
    for index, events in enumerate(steps):
        state, _ = leader.step(rules, state, events, Now(5 * index, 0))
    assert (state.view.phase, state.view.round, state.view.restarts) == (Phase.RUNNING, 2, 0)
