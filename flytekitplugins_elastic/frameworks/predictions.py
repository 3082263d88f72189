"""The outputs of a `predict` so far, which a restart takes in place of predicting them again.

They are `elastic-agent://` files, so they have a second copy and are uploaded. Each worker appends to files of its own,
with no collective. A file is written again until it is full, so a write costs no more at the end than at the start.
"""

from __future__ import annotations

import os
import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from torch import nn

from ..checkpoint.client.filesystem import AgentFileSystem
from ..checkpoint.format.messages import CheckpointError
from ..progress import heartbeat
from ..system.limits import memory_use
from ..system.log import logger
from . import generators, ranks
from .adapters import sampled_digest
from .options import RunOptions
from .patches import replaced
from .trace import digest_of

ROOT = "/.predictions"
FULL = 4 << 20
MEMORY_SHARE = 1 / 8
"""Of a node's memory, for all of a task's predictions."""
_PROBES = 8

started: Counter[str] = Counter()
"""How often this worker has begun each prediction."""


class PredictedBatch(msgspec.Struct, array_like=True):
    place: list[int]
    """Where it is in the data, in the library's own terms."""
    packed: bytes
    generators: bytes | None
    """The global ones after it. A file leaves them out while they stay the same."""
    rank: int
    world_size: int

    def outputs(self) -> Any:
        return ranks.read(torch.frombuffer(bytearray(self.packed), dtype=torch.uint8))

    @property
    def is_own(self) -> bool:
        return (self.rank, self.world_size) == (ranks.rank(), ranks.world_size())


class PredictionLog:
    """A prediction is known by what goes into it, so other weights or other data never get its outputs.

    Making one is a collective. `inputs` are plain values that stand for the data and the settings.
    """

    def __init__(self, options: RunOptions, model: nn.Module, inputs: Any) -> None:
        self._files, self._every = AgentFileSystem(), options.every
        self._folder = self._folder_for(_agreed((options.name, [*map(_digest_of_weight, model.parameters())], inputs)))
        sizes = {path: info["size"] for path, info in self._files.find(ROOT, detail=True).items()}
        self._earlier = [path for path in sizes if path.startswith(f"{self._folder}/")]
        self._room = memory_use()[1] * MEMORY_SHARE - sum(sizes.values())
        self._entries: list[msgspec.Raw] = []
        self._part = self._unwritten = 0
        self._generators: bytes | None = None
        self._due, self._is_open = 0.0, True
        ranks.wait_for_all()  # So that no listing has a file of this start.

    def read(self, rank: int | None = None) -> Iterator[PredictedBatch]:
        """From the oldest. Of the other ranks at this world size, it gives only the batches of `rank`."""
        for path in sorted(self._earlier, key=_numbers_in):
            _, world_size, writer, _ = _numbers_in(path)
            if world_size != ranks.world_size() or writer in (rank, ranks.rank()):
                state = None
                for batch in msgspec.msgpack.decode(self._files.cat_file(path), type=list[PredictedBatch]):
                    state = batch.generators = batch.generators or state
                    yield batch

    def append(self, place: list[int], outputs: Any, copies: int = 1) -> None:
        """`copies` is the number of ranks that append as much."""
        heartbeat()
        if not self._is_open:
            return
        try:
            packed = ranks.pack(outputs)
        except TypeError as error:
            return self.give_up(str(error).partition(": use")[0].replace("state", "the output", 1))
        state = generators.capture()
        news, self._generators = None if state == self._generators else state, state
        entry = msgspec.msgpack.encode(PredictedBatch(place, packed, news, ranks.rank(), ranks.world_size()))
        self._room -= len(entry) * copies
        if self._room < 0:
            return self.give_up(f"the task's predictions would take over {MEMORY_SHARE:.0%} of a node's memory")
        self._entries.append(msgspec.Raw(entry))
        self._unwritten += 1
        if self._unwritten >= self._every if self._every else time.monotonic() >= self._due:
            self._write()

    def give_up(self, why: str) -> None:
        if self._is_open:
            self._write()
            self._is_open = False
            logger.warning("predict keeps no more batches, so a restart predicts those from here on again: %s", why)

    def finish(self) -> None:
        self._write()
        if self._is_open and not ranks.rank():
            self._put(f"{self._folder}.finished", _execution().encode())

    def _folder_for(self, identity: str) -> str:
        """A later execution goes on with an unfinished one. Its code may differ, so it repeats a finished one."""
        started[identity] += 1
        folder = f"{ROOT}/{identity}-{started[identity]}"
        is_old = (
            self._files.exists(mark := f"{folder}.finished") and self._files.cat_file(mark).decode() != _execution()
        )
        return f"{folder}-{xxhash.xxh3_64_hexdigest(_execution().encode())}" if is_old else folder

    def _write(self) -> None:
        if not (self._is_open and self._unwritten):
            return
        began, data = time.monotonic(), msgspec.msgpack.encode(self._entries)
        # The earlier files only ever grow in number, so their count tells this start from those before.
        self._put(f"{self._folder}/{len(self._earlier)}-{ranks.world_size()}-{ranks.rank()}-{self._part}", data)
        if len(data) >= FULL:
            self._entries, self._generators, self._part = [], None, self._part + 1
        # Many ranks write less often, since an upload waits for a moment at which none does.
        pause = (time.monotonic() - began) * max(20, 4 * ranks.world_size())
        self._unwritten, self._due = 0, time.monotonic() + pause

    def _put(self, path: str, data: bytes) -> None:
        try:
            self._files.pipe_file(path, data)
        except (OSError, CheckpointError) as error:
            self._unwritten = 0
            self.give_up(str(error))


def probe(loader: Any, size: int) -> list[int]:
    """Stands for the data of a plain loader, at any world size.

    The loader reads the samples, since a dataset that opens its files in workers must not have opened them before.
    """
    indices = [[index] for index in sorted({i * (size - 1) // (_PROBES - 1) for i in range(_PROBES if size else 0)})]
    generator = torch.Generator().manual_seed(0)
    with (
        generators.borrowed(generators.capture()),
        replaced(loader, batch_sampler=indices, generator=generator, persistent_workers=False),
    ):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        return [size, *map(digest_of, loader)]


def collections_of(owner: Any) -> dict[str, int]:
    """The sizes of those that a step might add its outputs to. A step that does so cannot be skipped."""
    kinds = list, dict, set
    return {name: len(value) for name, value in vars(owner).items() if isinstance(value, kinds)}


def first_change(before: dict[str, int], after: dict[str, int]) -> str | None:
    return next((name for name, size in after.items() if size != before.get(name, 0)), None)


def _agreed(identity: Any) -> str:
    """Where the ranks' own differ, as when each has its own data, it holds for this world size alone."""
    own = xxhash.xxh3_64_intdigest(repr(identity).encode()) >> 16  # It is sent as a float.
    highest, lowest = (abs(int(number)) for number in ranks.largest([own, -own]))
    return f"{highest:x}" if highest == lowest else f"{highest:x}-{lowest:x}-{ranks.world_size()}"


def _digest_of_weight(parameter: Any) -> str:
    weight = getattr(parameter, "ds_tensor", parameter)  # This rank's part, under DeepSpeed's ZeRO stage 3.
    if hasattr(weight, "full_tensor"):
        weight = weight.detach().to(weight.device_mesh.device_type).full_tensor()
    # Other kinds, such as quantised weights, may not support slicing. They do not train either.
    is_plain = type(weight) in (torch.Tensor, nn.Parameter) and weight.layout is torch.strided and not weight.is_meta
    return sampled_digest(weight) if is_plain else type(weight).__name__


def _numbers_in(path: str) -> list[int]:
    return [int(number) for number in path.rpartition("/")[2].split("-")]


def _execution() -> str:
    """The same in each of Flyte's attempts."""
    return os.environ.get("FLYTE_INTERNAL_EXECUTION_ID") or os.environ.get("TORCHELASTIC_RUN_ID", "")
