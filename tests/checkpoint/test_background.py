"""`save(background=True)` keeps the state as it was at the call, whatever the program does next."""

import copy
import ctypes
import threading
from types import SimpleNamespace

import pytest
import torch
from states import assert_same

from flytekitplugins_elastic import checkpoint
from flytekitplugins_elastic.checkpoint.client import background
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError


@pytest.fixture
def gate(monkeypatch, standalone):
    """Copies on the thread wait until it is open."""
    gate = threading.Event()
    gate.copied = 0

    def copy_late(*span):
        assert gate.wait(60)
        gate.copied += span[2]
        ctypes.memmove(*span)

    monkeypatch.setattr(background, "ctypes", SimpleNamespace(memmove=copy_late))
    yield gate
    gate.set()


class Job:
    def __init__(self, gate, max_norm=None):
        layers = torch.nn.Embedding(512, 512, max_norm=max_norm), torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512)
        self.model, self.gate = torch.nn.Sequential(*layers), gate
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def save(self, step):
        self.gate.clear()
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        checkpoint.save(state, step=step, background=True)
        return copy.deepcopy(state)

    def passes(self):
        self.model(torch.randint(512, [4])).square().mean().backward()
        self.gate.set()

    def step(self):
        self.passes()
        self.optimizer.step()


@pytest.mark.parametrize("has_closure", [False, True])
def test_the_copy_runs_beside_the_passes_and_ends_before_the_step(gate, has_closure):
    job = Job(gate)
    for step in range(5):
        saved, gate.copied = job.save(step), 0
        job.optimizer.step(closure=job.passes) if has_closure else job.step()
        assert gate.copied == [0, 2 << 20, 6 << 20, 6 << 20, 6 << 20][step]
        assert_same(checkpoint.load(), saved)


def test_a_weight_that_the_forward_pass_changes_is_copied_at_once(gate):
    job = Job(gate, max_norm=0.1)
    for step in range(4):
        saved, gate.copied = job.save(step), 0
        job.step()
        assert_same(checkpoint.load(), saved)
    assert gate.copied == 5 << 20


def test_an_unforeseen_write_costs_one_save_and_never_tears_it(gate, capfd):
    job = Job(gate)
    for step in range(4):
        job.save(step)
        if step == 3:
            job.model[1].weight.data.clamp_(-0.01, 0.01)
        job.step()
    assert "a save is skipped" in capfd.readouterr().err
    with pytest.raises(CheckpointError, match="Step 3 has not been saved"):
        checkpoint.load()
    saved = job.save(4)
    job.model[1].weight.data.zero_()
    job.step()
    assert_same(checkpoint.load(), saved)
