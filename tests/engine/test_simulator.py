"""The leader's and the nodes' rules under thousands of schedules of faults. `make chaos` runs 100,000."""

import inspect
import os
import subprocess
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
from simulator import simulate

from flytekitplugins_elastic.checkpoint.server.memory import placement
from flytekitplugins_elastic.engine.protocol import election, leader, node, standby_leader, standby_node

SCHEDULES = 2000


def test_the_promises_hold():
    jobs = [simulate(seed) for seed in range(SCHEDULES)]
    # Or the schedules would have become too mild to show anything.
    assert set(Counter(job.ending for job in jobs)) == {
        "outputs",
        "exception",
        "exit",
        "hang",
        "setup",
        "timeout",
        "no pod is left",
    }
    outcomes = sum((job.checks.standbys.outcomes for job in jobs if job.leader_rules.standby), Counter())
    assert set(outcomes) >= {(stop, were_used) for stop in ("failure", "joined", "evicted") for were_used in (0, 1)}


def test_a_seed_replays_its_schedule(capsys):
    stories = [(simulate(278, verbose=True), capsys.readouterr().out)[1] for _ in range(2)]
    assert stories[0] == stories[1]
    assert "meets the fault" in stories[0]


@pytest.mark.long
def test_a_schedule_depends_on_neither_the_hash_seed_nor_those_before_it():
    def ends(hash_seed, seeds):
        code = f"import simulator; print(sorted((n, simulator.simulate(n).clock.now) for n in {seeds}))"
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", code], env=env, cwd=Path(__file__).parents[1] / "support")

    assert ends("1", range(200)) == ends("2", range(200)[::-1])


def with_bug(module, right, wrong):
    source = inspect.getsource(module)
    assert source.count(right) == 1
    broken = types.ModuleType(module.__name__)
    broken.__package__ = module.__package__
    exec(source.replace(right, wrong), vars(broken))
    return {module.__name__.rpartition(".")[2]: broken}


def rare(*bug):
    """Only one schedule in hundreds shows it."""
    return pytest.param(*bug, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("module", "right", "wrong", "complaint"),
    [
        (
            node,
            "        if view.phase is Phase.CLOSED:\n",
            "        if view.phase in (Phase.STORING, Phase.CLOSED):\n",
            "exits with 0 before the result is stored",
        ),
        (leader, "cause = first_cause([cause, *nodes.failures()])", "cause = nodes.failures()[0]", "is a symptom"),
        (node, 'io.Exit("evicted"), flush=True', 'io.Exit("evicted")', "takes its checkpoint with it"),
        (node, "            self._remind()\n", "", "a long wait says nothing"),
        (node, "elif self._awaits_last_save():", "elif False:", "known ahead loses a step"),
        rare(node, " and not self._awaits_last_save():", ":", "known ahead loses a step"),
        (node, "if view.is_eviction else", "if False else", "no grace in an eviction"),
        rare(
            leader,
            "members, cut_off = self.nodes.connected(ready)",
            "members, cut_off = ready, []",
            "link that is down",
        ),
        rare(leader, "is_in_the_way and rules.may_resign", "False", "a job that could go on"),
        (leader, "if self._awaits_gpu_memory():", "if False:", "does not wait for a node to free its memory"),
        (leader, '.device == "cpu" and', '.device == "none" and', "CPU workers join a GPU job"),
        rare(election, 'self._has_lasted(f"bid {entry.index}", BID_STANDS)', "False", "could go on|without end"),
        (placement, "self.ranks_of((node - 1) %", "self.ranks_of((node + 1) %", "a copied step is lost with one node"),
    ],
    ids=[
        "early exit",
        "wrong blame",
        "no flush",
        "silence",
        "no save before a join",
        "no save before an eviction",
        "no grace",
        "link",
        "stubborn",
        "no wait for memory",
        "mixed devices",
        "no failover",
        "wrong neighbour",
    ],
)
def test_a_planted_bug_is_caught(module, right, wrong, complaint):
    rules = with_bug(module, right, wrong)
    with pytest.raises(AssertionError, match=f"(?s)({complaint}).*make simulate SEED=\\d+"):
        for seed in range(SCHEDULES):
            simulate(seed, **rules)


@pytest.mark.parametrize(
    ("module", "right", "wrong", "complaint"),
    [
        (standby_leader, "if view.phase is not Phase.RUNNING and view.cause and", "if False and", "after a GPU error"),
        (standby_leader, "or self.standby.failures >= MAX_FAILURES", "", "fail without bound"),
        (standby_leader, "is not None and (bool(", "is None and (bool(", "joins before its standbys are ready"),
        (standby_node, "return self._node_id not in view.standby.dismissed", "return False", "stops too soon"),
        rare(
            standby_leader,
            "if _ids(plan.members) != _ids(members):\n            return Standby",
            "if False:\n            return Standby",
            "other members",
        ),
        rare(
            standby_leader,
            "if self.standby.promoted else []",
            "if False else []",
            "spent on no failure|without end|with restarts left",
        ),
    ],
    ids=["GPU error", "no bound", "early join", "early eviction", "other members", "failed promotion"],
)
def test_a_planted_bug_about_standbys_is_caught(monkeypatch, module, right, wrong, complaint):
    (broken,) = with_bug(module, right, wrong).values()
    user, name = (leader, "StandbyPlanner") if module is standby_leader else (node, "NodeStandbys")
    monkeypatch.setattr(user, name, getattr(broken, name))
    with pytest.raises(AssertionError, match=f"(?s)({complaint}).*make simulate SEED=\\d+"):
        for seed in range(0, 10 * SCHEDULES, 3):
            simulate(seed)
