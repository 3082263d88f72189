"""What differs between ranks, gathered into the state that they share.

Unlike `per_rank`, it is then on every node at once, and a job of another size can still read it.
"""

from __future__ import annotations

import math
import os
import time
from array import array
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..checkpoint.format import layout
from ..checkpoint.format.tree import Flat
from ..system.collectives import device
from ..system.collectives import largest as largest
from ..system.collectives import world_size as world_size
from ..system.memory import memory_file

_ROW_STEP, _PIECE = 4096, 16 << 20


def rank() -> int:
    return int(os.environ.get("RANK", dist.get_rank() if dist.is_initialized() else 0))


def is_first_on_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def wait_for_all() -> None:
    largest([0])


def pack(own: Any) -> bytes:
    packed = layout.Packed(Flat(own))
    return layout.Scratch(packed.size).to_bytes(packed)


def gather(own: bytes) -> torch.Tensor:
    """One row for each rank. torch's collectives of objects would send pickles."""
    return _rows_of(own.ljust(_width_for(largest([len(own)])[0]), b"\0"))


class Exchange:
    """Does what `pack`, `gather` and `largest` do, for a save: in one collective, unless a rank's value has grown."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """What the last collective took, with the wait for slower ranks."""
        self._layout: layout.Layout | None = None
        self._scratch, self._width = layout.Scratch(_ROW_STEP), _ROW_STEP

    def run(self, own: Any, numbers: list[float]) -> tuple[torch.Tensor, list[float]]:
        data = self._pack(own)
        head = array("d", [len(data), *numbers]).tobytes()
        while True:
            width, began = self._width, time.perf_counter()
            rows = _rows_of(head + data[:width].ljust(width, b"\0"))
            size, *most = rows[:, : len(head)].contiguous().cpu().numpy().view(np.float64).max(0).tolist()
            self._width, self.seconds = _width_for(size), time.perf_counter() - began
            if size <= width:
                return rows[:, len(head) : len(head) + self._width].contiguous(), most

    def _pack(self, own: Any) -> bytes:
        packed = layout.Packed(Flat(own), self._layout)
        if self._scratch.capacity < packed.layout.end:
            self._scratch = layout.Scratch(2 * packed.layout.end)
        self._layout = packed.layout
        return self._scratch.to_bytes(packed)


def _width_for(size: float) -> int:
    """Rounded up, since a state whose shapes change needs a new layout."""
    return math.ceil(size / _ROW_STEP) * _ROW_STEP


def _rows_of(own: bytes) -> torch.Tensor:
    row = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    if world_size() == 1:
        return row[None]
    rows = torch.empty(world_size(), len(row), dtype=torch.uint8, device=device())
    dist.all_gather(list(rows), row.to(rows.device))
    return rows


def unpack(rows: torch.Tensor) -> tuple[Any, bool]:
    """This rank's value and True. In a job of another size, rank 0's and False."""
    is_own = len(rows) == int(os.environ.get("WORLD_SIZE", world_size()))
    return read(rows[rank() if is_own else 0]), is_own


def read(row: torch.Tensor) -> Any:
    with open(memory_file("ranks"), "wb") as file:
        file.write(row.cpu().numpy().data)
        file.flush()
        return layout.read_copy(file.fileno())


def broadcast(size: int, data: torch.Tensor | None) -> None:
    """Rank 0's bytes fill the `data` of the others. A rank that has no use for them gives None."""
    for start in range(0, size if world_size() > 1 else 0, _PIECE):
        end = min(size, start + _PIECE)
        piece = (torch.empty(end - start, dtype=torch.uint8) if data is None else data[start:end]).to(device())
        dist.broadcast(piece, 0)
        if data is not None and rank():
            data[start:end] = piece
