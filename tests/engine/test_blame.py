"""Who is blamed for a hang, in the states that NCCL leaves ranks in."""

import pytest

from flytekitplugins_elastic.engine.protocol import leader
from flytekitplugins_elastic.engine.protocol.blame import DEFAULT_GROUP, explain
from flytekitplugins_elastic.engine.protocol.leader_io import LeaderRules
from flytekitplugins_elastic.engine.protocol.messages import (
    Collective,
    Failure,
    Node,
    NodeStatus,
    Offer,
    Phase,
    Report,
    Stack,
    Stage,
)
from flytekitplugins_elastic.engine.protocol.roll_call import Answered
from flytekitplugins_elastic.engine.protocol.timers import Now

RULES = LeaderRules(1, 2, 2, max_restarts=9, join_timeout=600, last_call=30, silence=10)
WAITS = Collective(DEFAULT_GROUP, entered=7, waits_in=7, name="all_reduce")
RAN_AHEAD = Collective(DEFAULT_GROUP, entered=9, waits_in=7, name="all_reduce")
WENT_THROUGH, ABSENT = Collective(DEFAULT_GROUP, entered=7), Collective(DEFAULT_GROUP, entered=6)
WAITS_IN_NEXT, ABSENT_FROM_NEXT = Collective("group 1", 3, 3, "all_gather"), Collective("group 1", 2)


def at(line, *collectives, stopped=False):
    return {"text": line, "collectives": collectives, "stopped": stopped}


def view_after_two_hangs(*places):
    """Each node has one rank, and rank 0's clock runs out first."""
    nodes = [Node(str(rank), f"worker-{rank}", rank) for rank in range(2)]
    stacks = [(Stack((rank,), nodes[rank].name, **place),) if place else () for rank, place in enumerate(places)]
    hang = Failure("hang", "made no progress", 0, "worker-0", 0, output="rank 0's last line")

    def tell(state, *statuses, also=()):
        return leader.step(RULES, state, [*map(Report, nodes, statuses), *also], Now(0, 0))[0]

    def ready(round):
        return [NodeStatus(Stage.READY, Offer(f"{rank} {round}"), stacks=stacks[rank]) for rank in range(2)]

    state = tell(leader.begin(RULES, "0"), *ready(0), also=[Answered("1")])
    for round in range(2):
        assert (state.view.phase, len(state.view.members)) == (Phase.RUNNING, 2)
        first, second = (member.offer for member in state.view.members)
        state = tell(state, NodeStatus(Stage.FAILED, first, hang), NodeStatus(Stage.RUNNING, second))
        state = tell(state, *ready(round + 1))
    assert state.view.restarts == 2
    return state.view


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        (at("sync()", WAITS), at("sync()", WAITS), "every rank has entered"),
        (at("loss.item()", WAITS), at("save()", RAN_AHEAD), "every rank has entered"),
        (at("log()", WENT_THROUGH), at("save()", WAITS), "every rank has entered"),
        (at("loss.item()", WAITS, ABSENT_FROM_NEXT), at("save()", WAITS, WAITS_IN_NEXT), "every rank has entered"),
        (at("read()"), at("read()"), "all ranks are at the same line"),
        (at("sent.wait()"), at("received.wait()"), "every rank waits for another"),
        (None, None, "no rank told where it was"),
    ],
)
def test_a_hang_that_points_at_no_rank_excludes_no_node(first, second, why):
    view = view_after_two_hangs(first, second)
    assert (view.excluded, view.cause.rank, view.cause.host, view.cause.output) == ((), None, "", "")
    text = explain(view.cause)
    assert text.startswith(f"The job made no progress: {why}")
    assert all(place["text"] in text for place in (first, second) if place)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (at("sync()", WAITS), at("sync()", ABSENT)),
        (at("sync()", WAITS), at("sync()", WAITS, stopped=True)),
        (at("sync()", WAITS_IN_NEXT), at("read()")),  # It has yet to use that group.
        (at("received.wait()"), at("read()")),
    ],
)
def test_a_hang_that_points_at_a_rank_excludes_its_node(first, second):
    view = view_after_two_hangs(first, second)
    assert [exclusion.node_id for exclusion in view.excluded] == ["1"]
    assert explain(view.cause).startswith("rank 1 on worker-1 made no progress")
