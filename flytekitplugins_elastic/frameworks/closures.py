"""Tells whether a function remembers something between calls, such as leftover tokens or the texts that it has seen."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from . import generators
from .trace import digest_of

_DEPTH, _LENGTH = 6, 32
_NO_MEMORY = {"accelerate", "datasets", "logging", "tokenizers", "transformers", "lightning", "pytorch_lightning"}
"""The objects of these packages change as they are used, in their caches and counters, but their results do not."""


def memory_of(*roots: Any) -> int:
    """A digest of what they can reach. Of a long container it sees only the length."""
    seen: set[int] = set()
    found: list[Any] = []
    level = list(roots)
    for _ in range(_DEPTH):
        parents, level = level, []
        for value in parents:
            if isinstance(value, str | bytes | int | float):
                found.append(value)
            elif id(value) not in seen:
                seen.add(id(value))
                found.append(_summary(value))
                level += _parts(value)
    return hash(tuple(each for each in found if each is not None))  # So a tokenizer may be loaded at the first call.


def _summary(value: Any) -> Any:
    if isinstance(value, list | tuple | dict | set | deque | bytearray):
        return len(value)
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return digest_of(value)
    return generators.state_of(value) if generators.is_own_generator(value) else None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict | deque):
        return [] if len(value) > _LENGTH else [*(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type | ModuleType | torch.nn.Module) or _package_of(type(value)) in _NO_MEMORY:
        return []
    if "transformers" in map(_package_of, type(value).__mro__):  # A program's own tokenizer or Trainer.
        return []
    attributes = dict(getattr(value, "__dict__", ()))
    parts = [each for name, each in attributes.items() if name not in ("trainer", "_trainer")]
    if isinstance(value, FunctionType):
        parts += [value.__defaults__, value.__kwdefaults__, *_closure_of(value)]
        if _package_of(value) not in _NO_MEMORY:
            parts += [value.__globals__.get(name) for name in _names_in(value.__code__)]
    return parts


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]
