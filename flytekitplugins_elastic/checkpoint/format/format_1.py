"""Reads a part that was stored in format 1."""

from __future__ import annotations

from typing import Any

import torch

from ...system.memory import OwnOffset
from .layout import Packed
from .leaves import array_from
from .tree import Flat, Sharded

_MARK = "__flyte_elastic__"


def read_torch_file(fd: int) -> Packed:
    file: Any = OwnOffset(fd)
    return Packed(Flat(_revive(torch.load(file, weights_only=True, map_location="cpu"))))


def _revive(value: Any) -> Any:
    """What `weights_only` refuses was stored as a marked dict."""
    if type(value) in (list, tuple):
        return type(value)(map(_revive, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_MARK)
    if kind == "dtensor":
        return Sharded(value["index"], value["shape"], value["dtype"])
    if kind in ("bytes", "bytearray"):
        return (bytes if kind == "bytes" else bytearray)(value["bytes"].numpy())
    if kind in ("ndarray", "numpy_scalar"):
        array = array_from(value["dtype"], value["shape"], value["bytes"])
        return array if kind == "ndarray" else array[()]
    for key, item in value.items():
        value[key] = _revive(item)
    return value
