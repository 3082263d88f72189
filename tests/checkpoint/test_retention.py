"""The rules of what a node keeps, under seeded schedules of saves, copies, uploads and faults."""

import inspect
from collections import Counter

import pytest
from retention_simulator import simulate

from flytekitplugins_elastic.checkpoint.format.messages import Key, Step, Version
from flytekitplugins_elastic.checkpoint.server.memory import retention, room
from flytekitplugins_elastic.checkpoint.server.memory import retention_io as io
from flytekitplugins_elastic.checkpoint.server.memory.placement import Census, Placement

SCHEDULES = 150
LARGE = 2 * room.CHEAP_PART


def test_the_promises_hold():
    seen = sum(map(simulate, range(SCHEDULES)), Counter())
    # Or the schedules would have become too mild to show anything.
    assert {"a save waits for a copy", "a save is dropped", "a copy fails", "a hand-over", "an upload"} <= set(seen)


def plant(monkeypatch, module, right, wrong):
    source = inspect.getsource(module)
    assert source.count(right) == 1
    exec(source.replace(right, wrong), broken := {"__name__": module.__name__, "__package__": module.__package__})
    for name, value in broken.items():
        if inspect.isfunction(value):
            monkeypatch.setattr(module, name, value)


BUGS = {
    "trusts its own ranks": (
        *(retention, "if not saved.has_ranked_parts or len(state.placement.workers) == 1:", "if True:"),
        "is lost",
    ),
    "keeps one step too few": (room, "or version >= state.confirmed", "or version > state.confirmed", "saved is lost"),
    "forgets the step in a copy": (
        room,
        "in (state.copied, state.copying)",
        "== state.copied",
        "lost|written over|not copied",
    ),
    "copies in no room": (room, "and ranks == [key.rank]", "and False", "waits for ever"),
    "copies beside an upload": (room, "if not state.extra_buffers and any(", "if False and any(", "waits for ever"),
    "uploads the newest": (room, "> 1 and bool(_large_shards(state))", "> 1 and False", "waits for ever"),
    "follows a late plan": (retention, " if event.serial > self.state.plan", "", "is lost|waits for ever|not copied"),
    "drops a hand-over": (room, "copying) or version in state.handed_over", "copying)", "handed over is lost"),
    "writes under a reader": (room, "if slot.readers or not slot.is_written", "if not slot.is_written", "its reader"),
    "takes a fifth share": (room, "MIRRORED_BUFFERS = 4", "MIRRORED_BUFFERS = 5", "a node holds"),
}


@pytest.mark.parametrize(("module", "right", "wrong", "complaint"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, module, right, wrong, complaint):
    plant(monkeypatch, module, right, wrong)
    with pytest.raises(AssertionError, match=f"(?s)({complaint}).*make simulate SEED=\\d+"):
        for seed in range(10 * SCHEDULES):
            simulate(seed)


def shard(step):
    return Key(Step(Version(1, 0, step), 2, ("state", "shard")), "shard", 0)


def after_writing(state, *keys, has_memory=True):
    for key in keys:
        state, actions = retention.step(state, io.Write(key, LARGE, has_memory))
        for action in actions:
            if isinstance(action, io.Use):
                state, _ = retention.step(state, io.WriteEnded(action.slot, is_whole=True))
    return state


def steps_in(state):
    return sorted(slot.key.step.version.step for slot in state.slots.values())


@pytest.fixture
def copied_and_confirmed():
    """Of steps 1 and 2."""
    state = io.Retention(placement=Placement((1, 1)), copied=shard(1).step.version, confirmed=shard(2).step.version)
    return after_writing(state, shard(1), shard(1).step.key("shard", 1), shard(2))


def test_a_rank_that_saves_alone_takes_neither_a_complete_step_nor_more_memory(copied_and_confirmed):
    assert steps_in(after_writing(copied_and_confirmed, *map(shard, range(3, 9)))) == [1, 1, 2, 8]


def test_a_node_without_memory_gives_up_the_confirmed_step_but_never_the_copied_one(copied_and_confirmed):
    assert steps_in(after_writing(copied_and_confirmed, shard(3), has_memory=False)) == [1, 1, 3]
    state = after_writing(io.Retention(placement=Placement((1, 1)), confirmed=shard(2).step.version), shard(2))
    assert steps_in(after_writing(state, shard(3), has_memory=False)) == [2]


def test_second_copies_after_a_change_of_size_go_to_the_nodes_that_hold_least():
    step = Step(Version(1, 0, 35), 4, ("state", "shard"))
    held = {0: [0, 1, 2], 1: [2, 3], 2: []}
    census = Census(Placement((1, 1, 1)), {node: [step.key("shard", r) for r in ranks] for node, ranks in held.items()})
    sent = [{to: [key.rank for key in keys] for to, keys in census.second_copies(step, node).items()} for node in held]
    assert sent == [{2: [0, 1]}, {2: [3]}, {}]
