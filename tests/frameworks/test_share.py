"""Dealing a step's micro-batches, and that they are those which the libraries would give to the full job."""

import os
from functools import partial
from itertools import chain, product

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from flytekitplugins_elastic import ElasticSampler, progress, resumable
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.frameworks import lightning_batch, transformers_batch
from flytekitplugins_elastic.frameworks.share import Share


def test_a_step_has_each_micro_batch_once_and_the_fewest_passes_that_all_ranks_can_make():
    for full, first, batches in product(range(2, 9), range(5), range(1, 5)):
        for ranks in range(1, full):
            shares = [Share(rank, ranks, full) for rank in range(ranks)]
            steps = [share.step(first, batches) for share in shares]
            taken = [[number for number in chain(*step) if number is not None] for step in steps]
            assert sorted(chain(*taken)) == [*range(first * full, (first + batches) * full)]
            assert len({tuple(map(len, step)) for step in steps}) == 1
            assert len([*chain(*steps[0])]) == max(map(len, taken))
            assert all(len(step) == batches and None not in (batch[-1] for batch in step) for step in steps)
            assert shares[0].busy_ranks(first, batches) == [r for r in range(ranks) if steps[r][0][0] is not None]
            epoch = [range(index * full, (index + 1) * full) for index in range(first + batches)]
            assert taken == [[*share.deal(epoch)][share.taken(first) :] for share in shares]


def test_a_loss_that_has_kept_the_number_of_ranks_is_refused():
    from flytekitplugins_elastic.frameworks.rank_count import refuse_a_kept_number

    class Loss(torch.nn.Module):
        def forward(self, loss):
            return loss * self.world_size

        def asks(self, loss):
            return loss * self.args.num_processes * torch.distributed.get_world_size()

    module = Loss()
    module.world_size = num_ranks = 2
    kept = [module, module.forward, lambda loss: loss * num_ranks, lambda loss: loss * int(os.environ["WORLD_SIZE"])]
    for loss in [*kept, partial(lambda loss, world_size: loss * world_size, world_size=2)]:
        with pytest.raises(SetupError, match="a loss that takes the number of ranks from"):
            refuse_a_kept_number(loss)
    for loss in (None, module.asks, torch.nn.CrossEntropyLoss(), torch.sum, lambda loss: loss * 2):
        refuse_a_kept_number(loss)


class Uneven:
    """A batch sampler without a batch size."""

    def __init__(self, size, drop_last):
        self.batches, self.drop_last = [[index] * (1 + index % 3) for index in range(size)], drop_last

    def __iter__(self):
        return iter(self.batches)


def test_the_full_batches_are_accelerates():
    from accelerate.data_loader import BatchSamplerShard

    for size, full, drop_last, kind in product(range(1, 26), (2, 3), (False, True), ("plain", "split", "uneven")):
        if kind == "uneven":
            inner = Uneven(size, drop_last)
        else:
            inner = BatchSampler(range(size), 6 if kind == "split" else 2, drop_last)
        shards = [BatchSamplerShard(inner, full, rank, kind == "split") for rank in range(full)]
        expected = [list(batch) for batch in zip(*shards, strict=True)]
        assert list(transformers_batch.batches_of(shards[0], full)) == expected, (size, full, drop_last, kind)


def test_the_full_batches_are_those_of_distributed_samplers():
    def loader(rank, ranks):
        sampler = DistributedSampler(range(size), ranks, rank, drop_last=drops_samples)
        sampler.set_epoch(5)
        return DataLoader(range(size), batch_size, sampler=sampler, drop_last=drops_batch, collate_fn=lambda each: each)

    for size, drops_samples, (batch_size, drops_batch) in product(  # noqa: B007
        range(1, 20), (False, True), [(2, False), (2, True), (None, False)]
    ):
        expected = [list(batch) for batch in zip(*(loader(rank, 3) for rank in range(3)), strict=True)]
        batches = lightning_batch.FullBatches(loader(1, 2), 3)
        assert (list(batches), batches.length) == (expected, len(expected))


def test_a_samplers_steps_weigh_the_same_samples_alike_at_any_world_size():
    order = list(ElasticSampler(range(23), rank=0, world_size=1))
    for ranks, micro_batch in product((1, 2, 3, 7), (None, 1, 4)):
        options = {"world_size": ranks, "global_batch": 10, "micro_batch": micro_batch}
        samplers = [ElasticSampler(range(23), rank=rank, **options) for rank in range(ranks)]
        length, steps = len(samplers[0]), list(zip(*(sampler.steps() for sampler in samplers), strict=True))
        assert (len(steps), sum(len(step[0]) for step in steps)) == (3, length)
        for first, step in zip((0, 10, 20), steps, strict=True):
            assert len(set(map(len, step))) == 1
            weights, samples = torch.zeros(23), order[first : first + 10]
            for batch, weight in chain(*step):
                weights[batch] += weight / len(batch) / ranks
            assert weights.tolist() == pytest.approx([(index in samples) / len(samples) for index in range(23)])


def test_a_sampler_with_a_global_batch_refuses_what_would_lose_its_weights():
    from accelerate.data_loader import prepare_data_loader
    from accelerate.state import PartialState

    PartialState(cpu=True)
    sampler = ElasticSampler(range(8), global_batch=4)
    loader = DataLoader(range(8), batch_sampler=sampler)
    for misuse, message in (
        (lambda: list(loader), "need their weights"),
        (lambda: sampler.advance(2), "advances by itself"),
        (lambda: list(sampler.steps(DataLoader(range(8), 2, sampler=sampler))), "has to be the batch sampler"),
        (lambda: list(sampler.steps(prepare_data_loader(loader))), "Accelerate's or Fabric's"),
        (lambda: list(ElasticSampler(range(8)).steps()), "needs to know their size"),
        (lambda: ElasticSampler(range(8), global_batch=0), "global_batch=0 is not valid"),
        (lambda: ElasticSampler(range(8), micro_batch=2), "give global_batch too"),
    ):
        with pytest.raises(ValueError, match=message):
            misuse()


def test_a_sampler_says_when_its_batch_has_changed(monkeypatch):
    said = []
    monkeypatch.setattr(progress, "_on_verdict", lambda kind, step, text: said.append(text))
    state = ElasticSampler(range(100)).state_dict()
    for ranks, samples in ((3, 4), (3, 4), (2, 6), (1, 6)):
        sampler = ElasticSampler(range(100), rank=0, world_size=ranks)
        sampler.load_state_dict(state)
        sampler.advance(samples)
        state = sampler.state_dict()
    assert said == ["the global batch has changed from 12 to 6 samples in each step"]


def test_a_global_batch_is_refused_beside_a_scheduler_that_steps_for_each_rank(monkeypatch):
    from accelerate import Accelerator

    for name, value in (("FLYTE_ELASTIC_MIN_NODES", "1"), ("FLYTE_ELASTIC_MAX_NODES", "4"), ("GROUP_WORLD_SIZE", "1")):
        monkeypatch.setenv(name, value)
    sampler, optimizer = ElasticSampler(range(8), global_batch=8), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert [len(batch) for batch, _ in next(sampler.steps())] == [2] * 4, "a rank's part at the maximum of nnodes"
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    accelerator = Accelerator(cpu=True)
    resumable(accelerator)
    with pytest.raises(SetupError, match="step_scheduler_with_optimizer=False"):
        accelerator.prepare(optimizer, schedule)


def test_a_prepared_loader_says_when_its_batch_has_changed(monkeypatch):
    from accelerate import Accelerator

    def state_with(batch_size):
        accelerator = Accelerator(cpu=True)
        accelerator.prepare(DataLoader(range(8), batch_size))
        return resumable(accelerator)

    said = []
    monkeypatch.setattr(progress, "_on_verdict", lambda kind, step, text: said.append(text))
    for batch_size in (4, 2):
        state_with(batch_size).load_state_dict(state_with(4).state_dict())
    assert said == ["the global batch has changed from 4 to 2 samples in each batch of the loader"]


def test_an_elastic_sampler_that_would_be_sharded_again_is_refused():
    from accelerate.data_loader import prepare_data_loader
    from accelerate.state import PartialState
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    PartialState(cpu=True)
    sampler = ElasticSampler(range(8), rank=0, world_size=2)
    by_accelerate = prepare_data_loader(DataLoader(range(8), sampler=sampler), num_processes=2, process_index=0)
    for wrapper in (by_accelerate, DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)):
        with pytest.raises(ValueError, match="shards it a second time"):
            list(wrapper)
    assert len(list(DataLoader(range(8), sampler=sampler))) == 4


def test_an_elastic_sampler_whose_position_would_be_reset_is_refused():
    import accelerate
    import lightning

    for prepare in (
        accelerate.Accelerator(cpu=True).prepare,
        lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders,
    ):
        sampler = ElasticSampler(range(8))
        sampler.load_state_dict({"epoch": 3, "done": 2, "size": 8, "seed": 0})
        with pytest.raises(ValueError, match="sets its epoch back"):
            list(prepare(DataLoader(range(8), sampler=sampler)))
