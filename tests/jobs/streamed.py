"""Streams that have a state_dict, as programs have them. Each row that a source reads is counted in a file."""

import os
import random

import datasets
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import IterableDataset, get_worker_info

SHARD = 25


def count_a_row():
    with open(os.environ["ROWS_READ"], "ab") as file:
        file.write(b".")


def rows_read():
    """Since the last call."""
    with open(os.environ["ROWS_READ"], "ab") as file:
        count = file.tell()
        file.truncate(0)
    return count


def read_shards(shards):
    for shard in shards:
        for row in range(SHARD - shard % 3):
            count_a_row()
            yield {"x": shard * SHARD + row}


def source(shards, first=0):
    return datasets.IterableDataset.from_generator(read_shards, gen_kwargs={"shards": [*range(first, first + shards)]})


def tables(shards):
    return datasets.Dataset.from_dict({"x": range(shards * SHARD)}).to_iterable_dataset(shards)


def pairs(batch):
    """It gives fewer rows than it takes, as packing does."""
    return {"x": [a * 10_000 + b for a, b in zip(batch["x"][::2], batch["x"][1::2], strict=False)]}


def noisy(row):
    return {"x": row["x"] + random.random() + torch.rand(()).item()}


def noisy_batch(batch):
    return {"x": [x + random.random() for x in batch["x"]]}


def without_repeats(stream):
    """The first repeats come long after the rows that they repeat."""
    seen = set()

    def is_new(row):
        return not (row["x"] % 150 in seen or seen.add(row["x"] % 150)) or row["x"] % 2

    return stream.filter(is_new)


def shuffled(stream, **options):
    return stream.shuffle(1, buffer_size=6, **options)


OF_DATASETS = {
    "plain": source,
    "tables": lambda n: tables(n).with_format("torch"),
    "shuffled": lambda n: shuffled(source(n), max_buffer_input_shards=3),
    "shuffled tables": lambda n: tables(n).shuffle(1, buffer_size=14, max_buffer_input_shards=3).with_format("numpy"),
    "shuffled twice": lambda n: shuffled(shuffled(source(n), max_buffer_input_shards=1), max_buffer_input_shards=1),
    "packed": lambda n: shuffled(source(n), max_buffer_input_shards=2).map(pairs, batched=True, batch_size=7),
    "packed tables": lambda n: shuffled(tables(n).map(pairs, batched=True, batch_size=7)).with_format("torch"),
    "filtered": lambda n: source(n).filter(lambda row, index: index % 3 and row["x"] % 5, with_indices=True),
    "augmented": lambda n: shuffled(source(n), max_buffer_input_shards=2).map(noisy),
    "mixed": lambda n: datasets.interleave_datasets(
        [shuffled(source(n), max_buffer_input_shards=1), source(2, 999)],
        [0.9, 0.1],
        2,
        stopping_strategy="all_exhausted",
    ),
    "joined": lambda n: datasets.concatenate_datasets([source(n // 2), source(n // 2, 999)]).skip(5).repeat(2),
    "one node's rows": lambda n: split_dataset_by_node(shuffled(tables(2 * n + 1)), 1, 2),
}
"""Each takes a number of shards."""


class Counted(IterableDataset):
    """It keeps torchdata's contract to the letter. Its workers have shares of different lengths."""

    def __init__(self, shards):
        self.size, self.next = shards * SHARD, 0

    def rows(self):
        info = get_worker_info()
        return range(info.id, self.size // (1 + info.id), info.num_workers) if info else range(self.size)

    def __iter__(self):
        for row in self.rows()[self.next :]:
            self.next += 1
            count_a_row()
            yield {"x": row}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class StartsWhereItWasLoaded(Counted):
    start = 0

    def __iter__(self):
        self.next = self.start
        for row in self.rows()[self.start :]:
            self.next += 1
            count_a_row()
            yield {"x": row}

    def load_state_dict(self, state):
        self.start = self.next = state["next"]


class DropsItsBuffer(Counted):
    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 4:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class NeedsArguments(Counted):
    def state_dict(self, samples):
        return {"next": samples}


EXACT = OF_DATASETS | {"own": Counted, "own, which starts where it was loaded": StartsWhereItWasLoaded}
INEXACT = {
    "remembers something from row to row": lambda n: without_repeats(source(n)),
    "did not bring back the same batches": DropsItsBuffer,
    "same batches and random draws": lambda n: source(n).map(noisy_batch, batched=True, batch_size=23),
    "could not be saved": NeedsArguments,
}
"""By the reason that the log gives for reading them from the start."""


def as_tokens(row):
    tokens = torch.cat([torch.tensor([row["x"] % 100]), torch.randint(100, (3,))])
    return {"input_ids": tokens, "labels": tokens}


def tokens(size, is_split):
    """For the programs of trainers.py."""
    stream = shuffled(source(4 * (size // 100 + 1)), max_buffer_input_shards=1)
    if is_split:
        stream = split_dataset_by_node(stream, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return (stream if is_split else stream.take(size)).map(as_tokens, remove_columns=["x"])
