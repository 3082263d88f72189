"""Datasets, samplers and loaders as programs have them. The first token of a sample is its index."""

import os
import random

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

BATCH = 2


def ranks():
    return int(os.environ["WORLD_SIZE"])


def rank():
    return int(os.environ["RANK"])


def size():
    """Five batches for each rank, and so an epoch whose third step is short."""
    return 5 * BATCH * ranks()


def sample(index, *rest):
    tokens = torch.tensor([index, *map(int, rest)])
    return {"input_ids": tokens, "labels": tokens}


class Plain(Dataset):
    def __init__(self, length=None):
        self.length = length or size()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(range(self.length)[index])

    def load(self, index):
        return sample(index, index % 7, index % 5, index % 3)


class Augmented(Plain):
    def load(self, index):
        return sample(index, torch.randint(100, ()), np.random.randint(100), random.randrange(100))


class OwnGenerators(Plain):
    def __init__(self, length=None):
        super().__init__(length)
        self.transforms = [{"rng": np.random.default_rng(1)}]
        self.python, self.legacy, self.made_later = random.Random(2), np.random.RandomState(3), None

    def load(self, index):
        self.made_later = self.made_later or torch.Generator().manual_seed(4)
        first = self.transforms[0]["rng"].integers(50) + self.legacy.randint(50)
        return sample(index, first, self.python.randrange(100), torch.randint(100, (), generator=self.made_later))


class Stream(IterableDataset):
    """It shuffles through a buffer, with the global generators."""

    def __init__(self, is_sharded=False, length=None):
        self.samples, self.is_sharded = Augmented(length), is_sharded

    def __iter__(self):
        info, buffer = data.get_worker_info(), []
        indices = range(len(self.samples))[rank() :: ranks()] if self.is_sharded else range(len(self.samples))
        for index in indices[info.id :: info.num_workers] if info else indices:
            buffer.append(index)
            if len(buffer) > 2:
                yield self.samples[buffer.pop(int(torch.randint(3, ())))]
        yield from (self.samples[index] for index in buffer)


class DrawsAsItGoes(Sampler):
    def __len__(self):
        return size()

    def __iter__(self):
        for _ in range(size()):
            yield (int(torch.randint(size(), ())) + random.randrange(size())) % size()


class CountsItsEpochs(Sampler):
    def __init__(self):
        self.epoch, self.rng = 0, np.random.default_rng(0)

    def __len__(self):
        return size()

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.rng.permutation(size()), self.epoch).tolist())


class Batches(data.BatchSampler):
    """Under DDP, Lightning drops a batch sampler of torch's own class."""


def seeded():
    return torch.Generator().manual_seed(3)


def stateful(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Augmented(), BATCH, shuffle=True, **options)


def with_sampler(make):
    return lambda **options: DataLoader(Augmented(), BATCH, sampler=make(), **options)


SAMPLERS = {
    "SequentialSampler": with_sampler(lambda: data.SequentialSampler(range(size()))),
    "RandomSampler": lambda **options: DataLoader(Augmented(), BATCH, shuffle=True, **options),
    "SubsetRandomSampler": with_sampler(lambda: data.SubsetRandomSampler(range(size()))),
    "WeightedRandomSampler": with_sampler(lambda: data.WeightedRandomSampler(range(1, size() + 1), size())),
    "DistributedSampler": with_sampler(lambda: data.DistributedSampler(range(size()), ranks(), rank())),
    "BatchSampler": lambda **options: DataLoader(
        Augmented(), batch_sampler=Batches(data.RandomSampler(range(size())), BATCH, False), **options
    ),
}
"""All of torch's."""

OWN_LOADERS = {
    "a seeded shuffle": lambda **options: DataLoader(Augmented(), BATCH, True, generator=seeded(), **options),
    "a dataset with generators": lambda **options: DataLoader(OwnGenerators(), BATCH, True, **options),
    "a sampler that draws as it goes": with_sampler(DrawsAsItGoes),
    "a sampler that counts epochs": with_sampler(CountsItsEpochs),
    "a shuffled stream": lambda **options: DataLoader(Stream(is_sharded=True), BATCH, drop_last=True, **options),
    "StatefulDataLoader": stateful,
}

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}


def worker_modes(name):
    """A library's sampler is the same to the workers as any other, so one stands for them all with plain workers."""
    is_shipped = name.endswith("Sampler") or name in ("group_by_length", "batch_rebalance", "sequential")
    return [how for how in WORKERS if how != "workers" or not is_shipped or name == "RandomSampler"]
