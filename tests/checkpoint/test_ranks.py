"""Ranks that do not save the same thing."""

import re

import pytest
import torch
from checkpoint_servers import Cluster, in_folder, loaded_steps, save


@pytest.fixture(params=[1, 2], ids=["two nodes", "one node"])
def job(request, tmp_path):
    with Cluster(in_folder(tmp_path), workers=request.param) as cluster:
        nodes = cluster.new_nodes(2 // request.param)
        yield cluster, nodes, cluster.start_round(*nodes)


@pytest.mark.parametrize(
    ("other", "error"),
    [
        ({"layer.1": torch.ones(2)}, "Rank 0 saves state['model']['layer.0'], and rank 1 does not."),
        ({"layer.0": torch.ones(2), "head": 1}, "Rank 1 saves state['model']['head'], and rank 0 does not."),
        ({"layer.0": torch.ones(3)}, "state['model']['layer.0'] has shape (2,) on rank 0, and shape (3,) on rank 1."),
    ],
)
def test_different_keys_or_shapes_are_refused_and_the_step_is_never_loaded(job, other, error):
    cluster, nodes, ranks = job
    ranks[0].save({"model": {"layer.0": torch.ones(2)}}, 1)
    with pytest.raises(ValueError, match=re.escape(error) + ".*per_rank"):
        ranks[1].save({"model": other}, 1)
    assert [rank.load() for rank in cluster.start_round(*nodes)] == [None, None]


@pytest.mark.parametrize(
    "value", [lambda rank: 10 + rank, lambda rank: torch.full((99,), rank)], ids=["plain", "tensor"]
)
def test_different_values_get_one_warning(job, caplog, value):
    for step in range(9):
        for rank in job[2]:
            rank.save({"step": step, "loader": {"position": value(rank.client.rank)}}, step)
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert re.match(r"state\['loader'\]\['position'\] differs between rank 0 and rank 1.*per_rank", warning)


def test_batch_norms_own_statistics_are_no_difference(job, caplog):
    for rank in job[2]:
        (layer := torch.nn.BatchNorm1d(2))(torch.randn(4, 2))
        rank.save({"model": layer}, 1)
    assert "differs" not in caplog.text


def test_per_rank_on_rank_0_alone_gets_one_warning(job, caplog):
    _, nodes, ranks = job
    for step in range(5):
        save(ranks[:1], step, per_rank=True)
    for node in (*nodes, *nodes):
        node.inventory().result()
    assert caplog.text.count("rank 0 saves and rank 1 does not") == 1


def test_replicated_state_may_be_saved_by_rank_0_alone(job, caplog):
    cluster, nodes, ranks = job
    for step in range(5):
        save(ranks[:1], step)
    nodes[0].flush().result()
    assert loaded_steps(cluster.start_round(cluster.new_node()))[0] == 4
    assert "does not" not in caplog.text
