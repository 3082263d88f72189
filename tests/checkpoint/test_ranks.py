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


def large(rank):
    tensor = torch.ones(300, 300)
    tensor[123, 45] = rank
    return tensor


def layer_with(tensor):
    (layer := torch.nn.Linear(300, 300)).load_state_dict({"weight": torch.ones(300, 300), "bias": tensor[123]})
    return layer


@pytest.mark.parametrize(
    "value", [large, lambda r: large(r).T, lambda r: [1, large(r).numpy()], lambda r: layer_with(large(r))]
)
def test_a_large_tensor_or_model_that_differs_in_one_element_is_refused(job, value):
    cluster, nodes, ranks = job
    save(ranks, 1, state={"step": 1, "memory": value(0)})
    ranks[0].save({"step": 2, "memory": value(0)}, 2)
    with pytest.raises(ValueError, match=r"state\['memory'\].* differs between rank 0 and rank 1.*per_rank"):
        ranks[1].save({"step": 2, "memory": value(1)}, 2)
    assert loaded_steps(cluster.start_round(*nodes)) == [1, 1]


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
