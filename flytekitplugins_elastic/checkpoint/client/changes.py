"""Tells which tensors have changed since the last save, without reading them all.

A tensor that has lost its mark is compared whole. One that has it may still have been written, through a pointer that
is older than the mark. So each check also takes a sample of every tensor, and compares a few blocks, all in their turn.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ...system.log import logger
from ..format import cow
from ..format.messages import SMALL_PART

K = TypeVar("K", bound=Hashable)

BLOCK = 16 << 20
BYTES_PER_CHECK, BYTES_PER_SECOND = 256 << 10, 8 << 20
"""How fast the blocks take their turns. Saves that are far apart can afford more each."""
_SAMPLE = 64


@dataclass
class Sighting:
    """How a tensor was when it was last seen."""

    mark: cow.Mark | None
    sample: bytes | None = None
    """None until its first check, which takes it as it is."""


class ChangeDetector(Generic[K]):
    def __init__(self) -> None:
        self._turns: deque[tuple[K, int]] = deque()
        self._credit, self._checked_at = 0.0, time.monotonic()

    def changed(
        self,
        tensors: Mapping[K, torch.Tensor],
        sightings: Mapping[K, Sighting],
        is_same: Callable[[K, int, torch.Tensor], bool | None],
    ) -> set[K]:
        """`is_same` is given a block and its first row. It gives None if it has nothing to compare that with."""

        def compare(key: K, row: int) -> bool | None:
            return is_same(key, row, block_at(tensors[key], row))

        changed = set()
        due = self._take_turns(tensors)
        for (key, tensor), sample in zip(tensors.items(), samples_of([*tensors.values()]), strict=True):
            if (last := sightings[key]).sample is None:
                last.sample = sample
            elif not cow.has_mark(tensor, last.mark):
                if sample == last.sample and all(compare(key, row) for row in block_rows(tensor)):
                    last.mark = cow.mark(tensor)
                else:
                    changed.add(key)
            elif sample != last.sample or any(compare(key, row) is False for row in due.get(key, ())):
                cow.distrust(tensor)
                changed.add(key)
                if sample == last.sample:
                    logger.warning(
                        "a tensor of shape %s was written without torch's knowledge, and the last few steps may have "
                        "been saved with its old values. From now on it is copied at every save",
                        tuple(tensor.shape),
                    )
        return changed

    def _take_turns(self, tensors: Mapping[K, torch.Tensor]) -> dict[K, set[int]]:
        last, self._checked_at = self._checked_at, time.monotonic()
        self._credit = min(self._credit, 0) + BYTES_PER_CHECK + BYTES_PER_SECOND * (self._checked_at - last)
        due: dict[K, set[int]] = defaultdict(set)
        may_start_over = True
        while self._credit > 0 and (self._turns or may_start_over):
            if not self._turns:
                self._turns.extend((key, row) for key, tensor in tensors.items() for row in block_rows(tensor))
                may_start_over = False
                continue
            key, row = self._turns.popleft()
            if key in tensors:
                due[key].add(row)
                self._credit -= max(block_at(tensors[key], row).nbytes, SMALL_PART)
        return due


def block_rows(tensor: torch.Tensor) -> range:
    """The first row of each block."""
    rows = len(tensor) if tensor.dim() else 1
    return range(0, rows, max(1, rows * BLOCK // max(1, tensor.nbytes)))


def block_at(tensor: torch.Tensor, row: int) -> torch.Tensor:
    return tensor if tensor.nbytes <= BLOCK else tensor[row : row + block_rows(tensor).step]


def samples_of(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Evenly spread elements of each large one. They are fetched together, since each fetch waits for the GPU."""
    groups: dict[tuple[torch.device, int], dict[int, torch.Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes > SMALL_PART:
            groups[tensor.device, tensor.itemsize][index] = _spread(tensor).view(torch.uint8)
    samples: dict[int, bytes] = {}
    for group in groups.values():
        samples.update(zip(group, map(bytes, torch.stack([*group.values()]).cpu().numpy()), strict=True))
    return [samples.get(index, b"") for index in range(len(tensors))]


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    stride = tensor.numel() // _SAMPLE - 1 | 1
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.as_strided((_SAMPLE, 1), (stride, 1))
    return tensor[torch.unravel_index(torch.arange(_SAMPLE, device=tensor.device) * stride, tensor.shape)][:, None]
