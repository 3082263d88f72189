"""A module is saved under the names that it has when bare, so that it loads with or without DDP and torch.compile."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

from torch import nn

from .cow import make_markable

_COMPILED = "_orig_mod"
_met: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def meet(module: nn.Module) -> nn.Module:
    """Before the first state dict, whose tensors would keep the parameters where they are."""
    if id(module) not in _met:
        _met[id(module)] = module
        make_markable(module.parameters())
    return module


def unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    name, first = next(module.named_children(), ("", module))
    return unwrap(first) if name == _COMPILED else module


def bare_name(key: str) -> str:
    """Layers that are compiled one by one have the wrapper's name in the middle of their keys."""
    return key.replace(f"{_COMPILED}.", "")


def state_dict_of(stateful: Any) -> Any:
    if not isinstance(stateful, nn.Module):
        return stateful.state_dict()
    state = meet(unwrap(stateful)).state_dict()
    if not any(_COMPILED in key for key in state):
        return state
    bare: Any = OrderedDict((bare_name(key), value) for key, value in state.items())
    bare._metadata = {bare_name(f"{key}.")[:-1]: value for key, value in getattr(state, "_metadata", {}).items()}
    return bare
