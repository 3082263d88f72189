"""What can be saved, outside any task."""

import gc
import random
import re
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from states import assert_same, everything

from flytekitplugins_elastic import ElasticSampler, checkpoint, heartbeat
from flytekitplugins_elastic.system import limits

pytestmark = pytest.mark.usefixtures("standalone")


def test_everything_comes_back():
    assert checkpoint.load() is None
    heartbeat()
    checkpoint.save(everything(), step=0, per_rank={"random": torch.get_rng_state()})
    state = checkpoint.load()
    assert_same(state, everything())
    assert state["tied"][0] is state["tied"][1]
    assert torch.equal(checkpoint.load_per_rank()["random"], torch.get_rng_state())


def test_a_loaded_state_is_freed_as_soon_as_it_is_dropped():
    checkpoint.save({"weights": torch.ones(3)}, step=0)
    gc.disable()
    try:
        weights = weakref.ref(checkpoint.load()["weights"])
        assert weights() is None
    finally:
        gc.enable()


def test_every_dtype():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype) and ".q" not in str(value)}
    bits = torch.arange(32, dtype=torch.uint8) % 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checkpoint.save({str(dtype): bits.clone().view(dtype)[::1] for dtype in dtypes}, step=0)
        state = checkpoint.load()
    assert len(state) > 25
    for name, tensor in state.items():
        assert (str(tensor.dtype), tensor.view(torch.uint8).tolist()) == (name, bits.tolist())


def test_training_changes_neither_what_was_saved_nor_what_was_loaded():
    weight, array = torch.nn.Parameter(torch.zeros(3)), np.zeros(3)
    checkpoint.save([weight, array], step=1)
    weight.data += 1
    array += 1
    loaded, filled = checkpoint.load(), checkpoint.load(into=[None, None])
    for step in range(2, 6):
        checkpoint.save([weight, array], step=step)
    assert [value.sum() for value in (*loaded, *filled)] == [0] * 4
    checkpoint.load()[0].zero_()
    assert checkpoint.load()[0].sum() == 3


def test_a_state_may_grow_shrink_and_repeat_a_step():
    for step, size in [(1, 10), (2, 1_000_000), (3, 5), (3, 6), (4, 2_000_000)]:
        checkpoint.save(torch.arange(size), step=step)
        assert torch.equal(checkpoint.load(), torch.arange(size))


def test_into_is_filled_in_place():
    saved, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    assert checkpoint.load(into={}) is None
    checkpoint.save({"model": saved.state_dict(), "step": 4}, step=4)
    state = {"model": fresh.state_dict(), "step": 0}
    assert checkpoint.load(into=state) is state
    assert (state["step"], torch.equal(fresh.weight, saved.weight)) == (4, True)
    with pytest.raises(ValueError, match=re.escape("state['model']['weight'] was saved with shape (2, 2)")):
        checkpoint.load(into={"model": torch.nn.Linear(3, 2).state_dict()})


@pytest.mark.parametrize(
    ("value", "what"),
    [
        (random.Random(), "a Random"),
        (np.array([object()]), "an array of Python objects"),
        (torch.empty(2, device="meta"), "a quantized, nested or meta tensor"),
        ({torch.ones(1): 1}, "keyed by a Tensor"),
    ],
)
def test_anything_else_is_refused_by_its_key_and_loses_nothing(value, what):
    checkpoint.save("good", step=1)
    with pytest.raises(TypeError, match=re.escape(f"state['extra'][1] is {what}")):
        checkpoint.save({"extra": [0, value]}, step=2)
    assert checkpoint.load() == "good"


@pytest.mark.parametrize("step", [-1, 1.5, "6", 4])
def test_a_wrong_step_is_refused(step):
    checkpoint.save("good", step=5)
    with pytest.raises(ValueError, match="step="):
        checkpoint.save("bad", step=step)


def test_a_state_over_the_memory_limit_is_refused(tmp_path, monkeypatch):
    files = {
        "own": "0::/",
        "memory.max": 2**30,
        "memory.current": 2**30 - 2**26,
        "memory.stat": f"inactive_file {2**25}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    checkpoint.save(torch.ones(2**20), step=1)
    with pytest.raises(RuntimeError, match="needs 128 MiB more memory, and this node has 96 MiB left"):
        checkpoint.save(torch.empty(2**25), step=2)
    assert len(checkpoint.load()) == 2**20


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 60), st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3)), max_size=4))
def test_the_sampler_neither_repeats_nor_skips_across_world_sizes(size, stretches):
    seen, state = [], {"epoch": 3, "done": 0, "size": size, "seed": 1}
    for world_size, batch, steps in [*stretches, (4, size, 1)]:
        for rank in range(world_size):
            sampler = ElasticSampler(range(size), rank=rank, world_size=world_size)
            sampler.load_state_dict(state)
            sampler.set_epoch(3)
            indices = list(sampler)
            assert len(indices) == len(sampler)
            seen += (taken := indices[: batch * steps])
            sampler.advance(len(taken))
        state = sampler.state_dict()
    assert set(seen) == set(range(size))
    assert len(seen) - size < 5, "only the last stretch may be padded"
    sampler.set_epoch(4)
    assert len(sampler) == -(-size // 4)
