"""Where a resume or a standby departs from DDP's usual set-up."""

import inspect
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel, distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from flytekitplugins_elastic.frameworks import ddp


class WithoutItsBias(torch.nn.Linear):
    def state_dict(self, **options):
        return {"weight": super().state_dict(**options)["weight"]}


@pytest.fixture
def broadcast():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with mock.patch.object(distributed, "_sync_module_states") as spy:
        yield spy
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("kind", "is_sent"), [(torch.nn.Linear, False), (WithoutItsBias, True)])
def test_weights_are_sent_only_if_the_resume_will_not_restore_them(broadcast, kind, is_sent):
    with ddp.without_first_broadcast(model := kind(2, 2)):
        DistributedDataParallel(model)
        assert broadcast.call_count == is_sent
        DistributedDataParallel(torch.nn.Linear(2, 2))
    DistributedDataParallel(model)
    assert broadcast.call_count == is_sent + 2


@pytest.mark.usefixtures("broadcast")
def test_a_later_run_is_prepared_with_its_own_wrapper():
    model = torch.nn.Linear(2, 2)
    wrappers = [DistributedDataParallel(model) for _ in range(2)]
    assert [*map(ddp._wrapper_of, wrappers)] == wrappers


def test_the_mark_that_keeps_accelerate_from_wrapping_a_model():
    """`wrap_ahead` takes it off, and would not notice another name."""
    assert "model._is_accelerate_prepared = True" in inspect.getsource(Accelerator.prepare_model)
