"""Small values in a state that differ between ranks."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checkpoint_servers import Cluster, in_folder, loaded_steps, on_loop, wait_until_copied
from flytekit import task
from servers import wait_for
from states import assert_same, everything

from flytekitplugins_elastic import Elastic, checkpoint
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError, Greet
from flytekitplugins_elastic.checkpoint.server.steps import comparer


@dataclass
class Stream:
    offset: int
    table: torch.Tensor


def state_of(step, rank):
    items = {
        "step": step,
        "weights": torch.full((20_000,), step),
        "cursor": 100 * rank + step,
        "offsets": {f"file-{rank}": [step] * (rank + 1)},
        "loss": torch.tensor(step + rank / 4),
        "stream": Stream(rank, torch.arange(20_000)),
        "by_class": {np.int64(7): (torch.ones(20_000), np.full(3, rank))},
    }
    return dict(reversed(items.items())) if rank % 2 else items


def save_steps(ranks, last, differs_from):
    for step in range(1, last + 1):
        for each in ranks:
            each.save(state_of(step, each.client.rank if step >= differs_from else 0), step)
            each.client.ask(Greet(), int)


def assert_own(ranks, step, **where):
    for rank, each in enumerate(ranks):
        state, expected = each.load(**where), state_of(step, rank)
        assert state.pop("stream").offset == expected.pop("stream").offset
        assert_same(state, expected)


@pytest.mark.parametrize("differs_from", [1, 5, 7], ids=["the first save", "between comparisons", "the last save"])
def test_each_rank_gets_its_own_from_every_tier(tmp_path, caplog, differs_from):
    with Cluster(in_folder(tmp_path), workers=2) as cluster:
        save_steps(ranks := cluster.start_round(*(nodes := cluster.new_nodes(2))), 7, differs_from)
        assert_own(ranks, 7)
        wait_until_copied(nodes, 7)
        assert caplog.text.count("Each rank will get its own back") == 1
        assert_own(cluster.start_round(*nodes), 7)
        nodes[0].close()
        assert_own(cluster.start_round(nodes[1], newcomer := cluster.new_node()), 7)
        newcomer.flush().result()
        assert_own(cluster.start_round(*cluster.new_nodes(2)), 7)
    with Cluster(workers=4) as cluster:
        assert_own(cluster.start_round(cluster.new_node()), 7, source=tmp_path)


@pytest.mark.parametrize("ending", ["restart", "flush", "persist"])
def test_a_difference_that_no_server_has_heard_of_yet_is_found(tmp_path, monkeypatch, ending):
    async def lose_the_digests(*_):
        pass

    monkeypatch.setattr(comparer.Comparer, "compare_digests", lose_the_digests)
    with Cluster(in_folder(tmp_path)) as cluster:
        save_steps(ranks := cluster.start_round(*(nodes := cluster.new_nodes(2))), 3, differs_from=3)
        if ending != "restart":
            ranks[0].persist() if ending == "persist" else nodes[0].flush().result()
            nodes = cluster.new_nodes(2)
        assert_own(cluster.start_round(*nodes), 3)


def test_another_world_size_gets_an_error_or_goes_without_those_keys(tmp_path, caplog, standalone):
    with Cluster(in_folder(tmp_path)) as cluster:
        save_steps(cluster.start_round(*(nodes := cluster.new_nodes(2))), 1, differs_from=1)
        wait_until_copied(nodes, 1)
        nodes[0].flush().result()
        for members in ([nodes[1]], cluster.new_nodes(3)):
            for rank in cluster.start_round(*members):
                with pytest.raises(CheckpointError, match="differed between the 2 ranks that saved step 1"):
                    rank.load()
                with pytest.raises(CheckpointError, match=re.escape("state['cursor'] differed") + ".*per_rank"):
                    rank.load({"step": 0, "cursor": 0})
                assert_same(rank.load({"step": 0}), {"step": 1, "weights": torch.full((20_000,), 1)})
    caplog.clear()
    assert checkpoint.load(source=tmp_path, into={"step": 0}) == {"step": 1}
    assert "differed" not in caplog.text
    assert checkpoint.load(source=tmp_path)["cursor"] == 1
    assert "this is rank 0's" in caplog.text


def test_equal_and_uncompared_values_need_no_copy_and_fit_any_world_size(caplog):
    with Cluster() as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for rank, each in enumerate(ranks):
            logs = {"seconds": rank, "history": torch.full((20_000,), rank)}
            each.save({"all": everything(), "logs": logs}, 1, uncompared=["logs"])
            assert_same(each.load()["all"], everything())
        assert on_loop(nodes[1], lambda node: node.round.complete.kinds) == ("state",)
        assert_same(cluster.start_round(nodes[1])[0].load()["all"], everything())
    assert "differ" not in caplog.text


def test_a_first_step_does_not_count_if_a_rank_dies_before_it_has_saved():
    with Cluster(workers=2) as cluster, ThreadPoolExecutor() as pool:
        ranks = cluster.start_round(node := cluster.new_node())
        comparer.FIRST_PATIENCE = 60
        saving = pool.submit(ranks[0].save, {"step": 1, "cursor": 0}, 1)
        wait_for(lambda: node._service.round.comparer._savers, "rank 0's save")
        node.inventory().result()
        assert isinstance(saving.exception(), OSError)
        assert loaded_steps(cluster.start_round(node)) == [None, None]


def test_a_cursor_outlives_a_killed_worker_beside_ddps_buffers():
    @task(task_config=Elastic(nproc_per_node=2, max_restarts=1))
    def train() -> list[int]:
        dist.init_process_group("gloo")
        rank, layer = dist.get_rank(), torch.nn.Linear(2, 2)
        layer.register_buffer("queue", torch.zeros(20_000))
        model = torch.nn.parallel.DistributedDataParallel(layer)
        state = {"model": model.module, "step": 0, "cursor": 100 * rank}
        is_resumed = checkpoint.load(into=state)
        while state["step"] < 5:
            model(torch.ones(2)).sum().backward()
            layer.queue += rank
            state |= {"step": state["step"] + 1, "cursor": state["cursor"] + 1}
            checkpoint.save(state, step=state["step"])
            dist.barrier()
            if rank == 1 and state["step"] == 3 and not is_resumed:
                os.kill(os.getpid(), signal.SIGKILL)
        dist.all_gather_object(cursors := [None, None], state["cursor"] if is_resumed else -1)
        return cursors

    assert train() == [5, 105]
