"""`load(into=)` gives what was saved, whatever start values `into` has."""

import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from checkpoint_servers import Cluster
from torch import nn

from flytekitplugins_elastic import checkpoint

pytestmark = pytest.mark.usefixtures("standalone")


@pytest.mark.parametrize(
    ("start", "saved"),
    [
        (torch.tensor(0), torch.tensor(0.75)),
        (torch.tensor(0.0), torch.tensor(2**24 + 1)),
        (torch.tensor(0.0), torch.tensor(0.1, dtype=torch.float64)),
        (torch.tensor([0, 0]), torch.tensor([0.75, 1.5])),
    ],
)
def test_a_start_value_takes_the_saved_dtype_in_place(start, saved):
    checkpoint.save({"best": saved}, step=0)
    assert checkpoint.load(into={"best": start})["best"] is start
    assert (start.dtype, start.tolist()) == (saved.dtype, saved.tolist())


def test_a_cast_that_changes_values_is_refused():
    checkpoint.save({"sums": torch.tensor([0.5, torch.nan]), "counts": torch.tensor([1, 300])}, step=0)
    assert checkpoint.load(into={"sums": torch.zeros(2, dtype=torch.bfloat16)})["sums"][0] == 0.5
    with pytest.raises(ValueError, match=re.escape("state['counts'] was saved as torch.int64, and the torch.uint8")):
        checkpoint.load(into={"counts": torch.zeros(2, dtype=torch.uint8)})


@pytest.mark.parametrize("place", [lambda m: m, nn.Module.state_dict, lambda m: dict(m.named_parameters())])
def test_a_module_casts_as_it_always_does(place):
    saved, fresh = nn.Linear(3, 3), nn.Linear(3, 3).bfloat16()
    checkpoint.save({"model": place(saved)}, step=0)
    checkpoint.load(into={"model": place(fresh)})
    assert torch.equal(fresh.weight, saved.weight.bfloat16())


@pytest.mark.parametrize("restores", [True, False])
def test_an_optimizer_that_load_could_not_restore_does_not_train_on_without_its_moments(restores):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    saved, fresh = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    saved.step()
    with Cluster() as cluster:
        (rank,) = cluster.start_round(cluster.new_node())
        rank.save({"optimizer": saved.state_dict()}, 1)
        state = rank.load({"optimizer": fresh.state_dict()})
    if restores:
        fresh.load_state_dict(state["optimizer"])
        fresh.step()
        assert fresh.state[weight]["step"] == 2
    else:
        with pytest.raises(RuntimeError, match=re.escape("state['optimizer'] was only its state_dict()")):
            fresh.step()


class Tally:
    def __init__(self):
        self.counts = defaultdict(lambda: defaultdict(lambda: 10))

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def test_a_defaultdict_keeps_its_default_or_says_why_not():
    tally, fresh = Tally(), Tally()
    tally.counts["a"]["b"] += 1
    checkpoint.save({"seen": defaultdict(list, a=[1]), "tally": tally}, step=0)
    for state in (checkpoint.load(into={"seen": None, "tally": fresh}), loaded := checkpoint.load()):
        assert (state["seen"]["a"], state["seen"]["new"]) == ([1], [])
    assert [fresh.counts["a"]["b"], fresh.counts["a"]["new"], fresh.counts["new"]["new"]] == [11, 10, 10]
    assert loaded["tally"] == {"counts": {"a": {"b": 11}}}
    with pytest.raises(KeyError, match=r"\['counts'\] was a defaultdict with a function of your own.*into="):
        loaded["tally"]["counts"]["new"]


def test_containers_are_restored_under_all_their_names_and_removed_keys_stay_removed():
    checkpoint.save({"pending": {"b": 2}, "done": {"a"}, "sums": np.ones(2), "more": np.full(2, 2.0)}, step=0)
    pending, done, sums = {"a": 1, "b": 2}, {"start"}, np.zeros(2)
    state = checkpoint.load(into={"pending": pending, "done": done, "sums": sums, "more": sums, "new": 5})
    assert (pending, done, sums.tolist(), state["more"].tolist(), state["new"]) == ({"b": 2}, {"a"}, [1, 1], [2, 2], 5)
