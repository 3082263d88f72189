"""What the position in a shuffled, packed stream of `datasets` costs: to take at each step, and to go back to."""

import statistics
import time
from collections.abc import Iterator
from itertools import chain, islice

import datasets
from torch.utils.data import DataLoader

from flytekitplugins_elastic.frameworks import ranks
from flytekitplugins_elastic.frameworks.position import Position

STEPS, BATCH, SHARD, BUFFER = (100, 1000, 10_000), 8, 1000, 1000
rows_read = 0


def read(shards: list[int]) -> Iterator[dict[str, str]]:
    global rows_read
    for number in chain.from_iterable(range(shard * SHARD, (shard + 1) * SHARD) for shard in shards):
        rows_read += 1
        yield {"text": f"After {number:07} comes {number + 1:07}. "}


def pack(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    tokens = list("".join(batch["text"]).encode())
    return {"input_ids": [tokens[start : start + 32] for start in range(0, len(tokens) - 31, 32)]}


def position() -> Position:
    stream = datasets.IterableDataset.from_generator(read, gen_kwargs={"shards": list(range(200))})
    stream = stream.shuffle(seed=0, buffer_size=BUFFER).map(pack, batched=True, batch_size=100, remove_columns=["text"])
    return Position(DataLoader(stream.with_format("torch"), BATCH), ranks=1, ahead=1)


def resume(saved: dict) -> tuple[float, int]:
    """The seconds and the rows until the next batch."""
    resumed, rows, began = position(), rows_read, time.perf_counter()
    resumed.resume(saved, is_own=True)
    next(iter(resumed.tracked))
    return time.perf_counter() - began, rows_read - rows


def main(repeats: int, steps: tuple[int, ...] = STEPS) -> None:
    followed, saved, costs = position(), {}, []
    for step, _ in enumerate(islice(followed.tracked, max(steps) + 1)):
        began = time.perf_counter()
        state = followed.state(step)
        costs.append(time.perf_counter() - began)
        if step in steps:
            saved[step] = state
    print(f"taking a position: {statistics.median(costs) * 1e6:.0f} us")
    for step, state in saved.items():
        seconds, rows = statistics.median_low(resume(state) for _ in range(repeats))
        whole_seconds, whole_rows = resume(state | {"stream": None})
        print(
            f"a resume at step {step}: {seconds:.2f} s and {rows} rows, from a position of {len(ranks.pack(state))} "
            f"bytes. From the epoch's start: {whole_seconds:.2f} s and {whole_rows} rows"
        )
