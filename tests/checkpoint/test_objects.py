"""Objects with `state_dict` and `load_state_dict`, saved and restored as they are."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins_elastic import ElasticSampler, checkpoint

pytestmark = pytest.mark.usefixtures("standalone")


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))


WRAPPERS = {
    "bare": lambda model: model,
    "DDP": nn.parallel.DistributedDataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "FSDP2": fsdp,
}


def fresh(wrapper, seed):
    torch.manual_seed(seed)
    model = WRAPPERS[wrapper](nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    data = torch.arange(96.0).reshape(24, 4).sin()
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "loader": StatefulDataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(0)),
    }


def train(state, batches, steps):
    losses = []
    for _, batch in zip(range(steps), batches, strict=False):
        state["optimizer"].zero_grad()
        state["scaler"].scale(loss := state["model"](batch).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["schedule"].step()
        losses.append((loss.item(), state["scaler"].get_scale()))
    return losses


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ("bare", "bare"),
        ("DDP", "compiled"),
        ("compiled", "DDP"),
        ("FSDP2", "FSDP2"),
        ("bare", "FSDP2"),
        ("FSDP2", "bare"),
    ],
)
def test_fresh_objects_go_on_as_the_saved_ones_would(group, saved, loaded):
    state = fresh(saved, seed=0)
    train(state, batches := iter(state["loader"]), 3)
    checkpoint.save(state, step=3)
    expected = train(state, batches, 3)
    resumed = fresh(loaded, seed=1)
    assert checkpoint.load(into=resumed) is resumed
    assert train(resumed, resumed["loader"], 3) == expected


def test_a_sampler_is_restored_and_objects_load_as_plain_state_dicts():
    sampler, other = (ElasticSampler(range(10), rank=0, world_size=1) for _ in range(2))
    sampler.advance(4)
    checkpoint.save({"sampler": sampler}, step=0, per_rank=[sampler])
    assert checkpoint.load() == {"sampler": sampler.state_dict()}
    checkpoint.load_per_rank(into=[other])
    assert list(other) == list(sampler)


def test_a_fresh_optimizers_state_dict_gets_a_warning_that_names_the_fix(caplog):
    def as_dicts(state):
        return {name: state[name].state_dict() for name in ("model", "optimizer", "schedule")}

    state = fresh("bare", seed=0)
    train(state, state["loader"], 1)
    checkpoint.save(as_dicts(state), step=1)
    checkpoint.load(into=as_dicts(fresh("bare", seed=1)))
    assert re.search(r"no tensor for state\['optimizer'\]\['state'\]\[0\].*put the object itself", caplog.text)


def test_an_object_that_the_checkpoint_has_nothing_for_gets_a_warning(caplog):
    checkpoint.save({"step": 1}, step=1)
    checkpoint.load(into={"step": 0, "average": nn.Linear(1, 1)})
    assert "the checkpoint has nothing for state['average']" in caplog.text


def test_a_model_of_another_shape_is_refused_by_key():
    checkpoint.save({"model": nn.Linear(2, 2)}, step=1)
    with pytest.raises(ValueError, match=r"(?s)state\['model'\] does not take the state.*weight"):
        checkpoint.load(into={"model": nn.Linear(3, 2)})
