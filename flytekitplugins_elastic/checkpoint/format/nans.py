"""Finds the NaNs in a part. It looks at bits, so that no thread pool of torch's starts in the agent."""

from __future__ import annotations

import json
import math

import numpy as np

from ...system import map_file
from .layout import read_header, read_preamble

_INFINITIES = {
    "torch.float8_e4m3fn": (1, 1, 0x7E),
    "torch.float8_e5m2": (1, 1, 0x7C),
    "torch.float16": (2, 1, 0x7C00),
    "torch.bfloat16": (2, 1, 0x7F80),
    "torch.float32": (4, 1, 0x7F80_0000),
    "torch.complex64": (4, 2, 0x7F80_0000),
    "torch.float64": (8, 1, 0x7FF0 << 48),
    "torch.complex128": (8, 2, 0x7FF0 << 48),
}
"""The bytes of a float, the floats of an element, and the highest bits that are not a NaN."""


def count_nans(fd: int) -> int:
    """The tensors and plain numbers that hold one."""
    constants: list[str] = []
    _, table = json.loads(read_header(fd), parse_constant=constants.append)
    memory, count = map_file(fd, read_preamble(fd)[0]), constants.count("NaN")
    for dtype, shape, offset in table:
        if dtype in _INFINITIES and math.prod(shape):
            size, floats, highest = _INFINITIES[dtype]
            bits = np.frombuffer(memory, f"u{size}", floats * math.prod(shape), offset)
            count += int(bits.view(f"i{size}").max()) > highest or int(bits.max()) > highest | 1 << 8 * size - 1
    return count
