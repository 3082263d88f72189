"""Finds the NaNs and infinities in a part. It looks at bits, so that no thread pool of torch's starts in the agent."""

from __future__ import annotations

import math
import re
from enum import IntEnum

import torch
from msgspec import Struct

from .builder import tag_of
from .layout import FrozenFile, Views
from .messages import Kind
from .nodes import leaves, tensors_in

_FLOATS = {
    torch.float8_e4m3fn: (1, 0x7E, 0x7E),
    torch.float8_e5m2: (1, 0x7B, 0x7C),
    torch.float16: (2, 0x7BFF, 0x7C00),
    torch.bfloat16: (2, 0x7F7F, 0x7F80),
    torch.float32: (4, 0x7F7F_FFFF, 0x7F80_0000),
    torch.complex64: (4, 0x7F7F_FFFF, 0x7F80_0000),
    torch.float64: (8, (0x7FF0 << 48) - 1, 0x7FF0 << 48),
    torch.complex128: (8, (0x7FF0 << 48) - 1, 0x7FF0 << 48),
}
"""The bytes of a float, the highest bits that are finite, and the highest that are not a NaN."""
_CHUNK = 1 << 20
"""Bytes that are still in the CPU's cache when they are read again."""
_INDEX = re.compile(r"\[\d+\]")


class Finiteness(IntEnum):
    """Of a value's worst element."""

    FINITE, INFINITE, NAN = range(3)


class Scan(Struct):
    """A part's floats, by their paths. Scalars in lists are left out: they are logs, which grow without end."""

    arrays: dict[str, Finiteness] = {}
    scalars: dict[str, Finiteness] = {}
    dtensors: dict[str, str] = {}
    """For each path in a shard, the one that its DTensor has in the state."""


def scan(fd: int, kind: Kind, frozen: FrozenFile | None = None, known: dict[int, Finiteness] | None = None) -> Scan:
    """`known` has what earlier scans found in the frozen file, by offset. This one adds to it."""

    def finiteness(tensor: torch.Tensor) -> Finiteness:
        if known is None or (offset := frozen.offset_of(tensor) if frozen else None) is None:
            return _finiteness(tensor)
        if offset not in known:
            known[offset] = _finiteness(tensor)
        return known[offset]

    if kind == "values":  # Rank 0's are in the state.
        return Scan()
    tensors, found = Views(fd, frozen), Scan()
    for path, node in leaves(tensors.skeleton, tensors, root="per_rank" if kind == "rank" else kind):
        if type(node) is float:
            worst = Finiteness(math.isnan(node) + (not math.isfinite(node)))
            is_array = False
        elif tag_of(node) == "dtensor":
            found.dtensors[f"shard[{node[1]}]['tensor']"] = path
            continue
        elif floats := [tensors[index] for index in tensors_in(node) if tensors[index].dtype in _FLOATS]:
            worst = max(map(finiteness, floats))
            is_array = kind == "shard" or (tag_of(node) != "numpy_scalar" and floats[0].dim() > 0)
        else:
            continue
        if is_array or not _INDEX.search(path):
            (found.arrays if is_array else found.scalars)[path] = worst
    return found


def _finiteness(tensor: torch.Tensor) -> Finiteness:
    if not tensor.numel():
        return Finiteness.FINITE
    size, finite, infinite = _FLOATS[tensor.dtype]
    bits, highest = tensor.view(-1).view(torch.uint8).numpy().view(f"u{size}"), 0
    for start in range(0, len(bits), _CHUNK // size):
        chunk = bits[start : start + _CHUNK // size]
        # The largest positive float, and then the largest negative one without its sign.
        highest = max(highest, int(chunk.view(f"i{size}").max()), int(chunk.max()) - (1 << 8 * size - 1))
    return Finiteness((highest > finite) + (highest > infinite))
