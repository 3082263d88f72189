"""Steps whose weights have turned to NaN or infinity: which are kept, and which one a job resumes from."""

import json
import math

import numpy as np
import pytest
import torch
from checkpoint_servers import Cluster, in_folder, loaded_steps, on_loop, save
from servers import wait_for

from flytekitplugins_elastic.checkpoint.format import layout
from flytekitplugins_elastic.checkpoint.format.nans import Finiteness, scan
from flytekitplugins_elastic.checkpoint.format.tree import Flat
from flytekitplugins_elastic.checkpoint.server.memory.buffer import Buffer

MASK = torch.full((3, 3), -math.inf).triu(1)


def state_at(step, weight=1.0, **more):
    return {"step": step, "weights": torch.tensor([1.0, weight]), "mask": MASK, "best": math.inf, **more}


def stored_steps(folder):
    return sorted(json.loads(path.read_text())["step"] for path in folder.glob("*/manifest.json"))


def store(node, ranks, state):
    save(ranks, state["step"], state=state)
    assert node.flush().result() is None


def wait_until_judged(node):
    wait_for(lambda: on_loop(node, lambda own: own.finite), "the scan of the first step")


def scanned(value):
    packed = layout.Packed(Flat(value))
    layout.Target((buffer := Buffer().resize(packed.size)).fd).write(packed)
    return scan(buffer.fd, "state")


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float16", "bfloat16", "float32", "float64", "complex64"])
def test_the_worst_element_is_found_wherever_it_is(dtype):
    dtype, state = getattr(torch, dtype), {"empty": torch.ones(0), "whole numbers": torch.tensor([-1])}
    expected = {"state['empty']": Finiteness.FINITE}
    for worst, value in zip(Finiteness, (torch.finfo(dtype).max, math.inf, math.nan), strict=True):
        for sign in (1, -1):
            (weights := torch.ones(300_000, dtype=torch.float64))[-1] = math.copysign(value, sign)
            state[name := f"{worst.name} {sign}"] = weights.to(dtype)
            expected[f"state[{name!r}]"] = worst
    assert scanned(state).arrays == expected


def test_scalars_are_told_from_arrays_and_logs_are_left_out():
    scalars = {"a": math.inf, "b": torch.tensor(math.nan), "c": np.float32(1)}
    found = scanned({**scalars, "d": [np.array([math.inf])], "log": [{"loss": math.nan}]})
    assert (found.arrays, found.scalars) == ({"state['d'][0]": 1}, {"state['a']": 1, "state['b']": 2, "state['c']": 0})


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_the_newest_finite_step_is_kept_and_a_retry_resumes_from_it(tmp_path, caplog, bad):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        for step in range(9):  # The best loss turns finite just as the weights stop being so.
            store(node, ranks, state_at(step, bad, best=0.5) if step > 4 else state_at(step))
            assert step != 4 or stored_steps(tmp_path) == [2, 3, 4]
        assert stored_steps(tmp_path) == [4, 6, 7, 8]
        ranks = cluster.start_round(node := cluster.new_node())
        assert loaded_steps(ranks) == [4]
        assert "step 8 has NaN or infinity in state['weights'], where earlier steps had none: going back to step 4" in (
            caplog.text
        )
        for step in (5, 6, 7):
            store(node, ranks, state_at(step))
        assert stored_steps(tmp_path) == [5, 6, 7, 8], "what the job left is kept until it has got as far"
        store(node, ranks, state_at(9))
        assert stored_steps(tmp_path) == [6, 7, 9]


def test_a_failure_goes_back_for_one_ranks_part_and_a_new_first_node_can_tell_too(tmp_path):
    def save_parts(ranks, step, weight):
        for rank in ranks:
            rank.save(state_at(step), step, torch.tensor([1.0, weight if rank.client.rank else 0]))

    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        save_parts(ranks, 1, 1.0)
        nodes[0].flush().result()
        for step in range(2, 7):
            save_parts(ranks, step, math.nan)
        assert loaded_steps(cluster.start_round(*nodes)) == [6, 6], "without a failure, nothing changes"
        ranks = cluster.start_round(*reversed(nodes), follows_failure=True)
        assert loaded_steps(ranks) == [1, 1]
        assert ranks[1].load_per_rank().tolist() == [1, 1]


@pytest.mark.parametrize(("bad_steps", "expected"), [(1, 2), (4, None)])
def test_with_nothing_stored_a_failure_goes_back_in_memory_or_to_the_start(bad_steps, expected):
    with Cluster() as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        save(ranks, 1, state=state_at(1))
        wait_until_judged(node)
        for step in range(2, 3 + bad_steps):
            save(ranks, step, state=state_at(step, math.nan if step > 2 else 1.0))
        assert loaded_steps(cluster.start_round(node, follows_failure=True)) == [expected]


def test_metrics_and_values_that_never_were_finite_cost_no_step(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        store(node, ranks, state_at(1, loss=0.5, score=torch.tensor(1.0)))
        for step in range(2, 6):
            store(node, ranks, state_at(step, loss=math.nan, score=torch.tensor(math.inf), new_mask=MASK.clone()))
        assert loaded_steps(cluster.start_round(node, follows_failure=True)) == [5]
        assert loaded_steps(cluster.start_round(cluster.new_node())) == [5]


def test_a_job_that_succeeded_is_not_undone_by_the_next_execution(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        store(node, ranks, state_at(1))
        store(node, ranks, state_at(2, -math.inf))
        assert node.flush(has_succeeded=True).result() is None
        assert loaded_steps(cluster.start_round(cluster.new_node())) == [2]


def test_a_job_with_only_diverged_steps_stored_stops(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        save(ranks, 1, state=state_at(1))
        wait_until_judged(node)
        store(node, ranks, state_at(2, math.nan))
        with pytest.raises(RuntimeError, match=r"has diverged: step 2 has NaN or infinity in state\['weights'\]"):
            cluster.start_round(cluster.new_node())
    assert stored_steps(tmp_path) == [2]
