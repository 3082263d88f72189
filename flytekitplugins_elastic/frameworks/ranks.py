"""What differs between ranks, gathered into the state that they share.

Unlike `per_rank`, it is then on every node at once, and a job of another size can still read it.
"""

from __future__ import annotations

import math
import os
from typing import Any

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


def gather(own: bytes, size: float | None = None) -> torch.Tensor:
    """One row for each rank, padded to `size`. torch's collectives of objects would send pickles."""
    size = size or largest([len(own)])[0]
    # Rounded up, since a state whose shapes change needs a new layout.
    row = bytearray(own.ljust(math.ceil(size / _ROW_STEP) * _ROW_STEP, b"\0"))
    tensor = torch.frombuffer(row, dtype=torch.uint8)
    if world_size() == 1:
        return tensor[None]
    rows = torch.empty(world_size(), len(row), dtype=torch.uint8, device=device())
    dist.all_gather(list(rows), tensor.to(rows.device))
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
