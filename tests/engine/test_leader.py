"""Rules of the leader that the simulator's schedules are too short for."""

from flytekitplugins_elastic.engine.protocol import leader
from flytekitplugins_elastic.engine.protocol.leader_io import LeaderRules
from flytekitplugins_elastic.engine.protocol.messages import Node, NodeStatus, Phase, Report, Stage
from flytekitplugins_elastic.engine.protocol.roll_call import Answered
from flytekitplugins_elastic.engine.protocol.timers import Now

RULES = LeaderRules(2, 3, 3, max_restarts=3, join_timeout=5, last_call=30, silence=10)


def test_nodes_that_are_still_importing_are_not_timed_out_with_the_absent():
    def phase_after_a_minute(present):
        reports = [Report(Node(str(n), f"worker-{n}", n), NodeStatus(Stage.PREPARING)) for n in range(present)]
        state, _ = leader.step(RULES, leader.begin(RULES, "0"), [*reports, Answered("1")], Now(0, 0))
        return leader.step(RULES, state, [], Now(60, 0))[0].view.phase

    assert [phase_after_a_minute(1), phase_after_a_minute(2)] == [Phase.CLOSING, Phase.GATHERING]
