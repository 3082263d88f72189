"""Looks into the states of callbacks and data modules, which may hold anything that a checkpoint can."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from . import ranks

_SMALL = 4096


def is_small(state: Any) -> bool:
    """Enough so for every rank to save its own. Of a larger one, such as averaged weights, only rank 0's is saved."""
    pending, count = [state], 0
    while pending and count <= _SMALL:
        item = pending.pop()
        if isinstance(item, dict | list | tuple):
            count += len(item)
            pending += item.values() if isinstance(item, dict) else item
        elif hasattr(item, "to_local") or hasattr(item, "state_dict"):
            return False
        elif isinstance(item, torch.Tensor | np.ndarray):
            count += item.nbytes // 4
    return count <= _SMALL


def placed(saved: Any, own: Any) -> Any:
    """With each tensor on the device of its counterpart."""
    if isinstance(saved, torch.Tensor):
        return saved.to(own.device) if isinstance(own, torch.Tensor) else saved
    if isinstance(saved, dict) and isinstance(own, dict):
        saved.update({key: placed(item, own.get(key)) for key, item in saved.items()})
    elif type(saved) in (list, tuple) and isinstance(own, list | tuple) and len(own) == len(saved):
        return type(saved)(map(placed, saved, own))
    return saved


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(item, other[key]) for key, item in one.items())
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, str | int | None):
        return bool(one == other)
    if isinstance(one, torch.Tensor):
        return type(one) is torch.Tensor and one.device == other.device and torch.equal(one, other)
    return ranks.pack(one) == ranks.pack(other)
