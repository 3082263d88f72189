"""A run makes way for the next, and finds its last step again on any node, in any attempt and at any world size."""

import shutil

import pytest
import torch
from checkpoint_servers import Cluster, in_folder, together

from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError


def save(ranks, run, step):
    state = {"weights": torch.full((20_000,), float(step)), "run": run}
    together(lambda rank: rank.save(state, step, f"{run} of rank {rank.client.rank}", run=run), ranks)


def last_of(ranks, run):
    def read(rank):
        state = rank.load_keys({"weights": None, "run": None}, run)
        return state and (state["run"], state["weights"][-1].item(), rank.load_per_rank(run=run))

    return together(read, ranks)


def test_each_run_gets_its_own_last_step(tmp_path):
    with Cluster(in_folder(tmp_path / "1")) as cluster:
        nodes = cluster.new_nodes(2)
        ranks = cluster.start_round(*nodes)
        for run, step in (("sft", 7), ("sft", 8), ("", 0), *(("dpo", step) for step in range(5))):
            save(ranks, run, step)
            nodes[0].flush().result()
        ranks = cluster.start_round(cluster.new_node(), nodes[1])
        assert last_of(ranks, "sft") == [("sft", 8, f"sft of rank {rank}") for rank in range(2)]
        assert last_of(ranks, "later") == [None, None]
        assert [(rank.load()["run"], rank.steps()) for rank in ranks] == [("", [0])] * 2
    with Cluster(in_folder(tmp_path / "2", previous=tmp_path / "1")) as cluster:
        ranks = cluster.start_round(cluster.new_node())
        assert last_of(ranks, "sft") == [("sft", 8, None)]
        uri = ranks[0].persist("best")
        assert "/1/step-000000000008-" in uri
        save(ranks, "", 1)
        assert (last_of(ranks, "dpo"), last_of(ranks, "")) == ([("dpo", 4, None)], [("", 1, " of rank 0")])
        shutil.rmtree(uri)
        save(ranks, "dpo", 5)
        with pytest.raises(CheckpointError, match="Step 8, the last of sft, is missing or damaged"):
            last_of(ranks, "sft")


def test_without_a_blob_store_an_earlier_run_begins_again(capfd):
    with Cluster() as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        save(ranks, "sft", 8)
        save(ranks, "dpo", 1)
        assert "After a fault, sft and any run after it begin again" in capfd.readouterr().err
        ranks = cluster.start_round(node)
        assert (last_of(ranks, "sft"), last_of(ranks, "dpo")) == ([None], [("dpo", 1, "dpo of rank 0")])
