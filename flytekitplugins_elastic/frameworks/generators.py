"""Random generators: the global ones of Python, NumPy and torch as one value, and those that objects hold."""

from __future__ import annotations

import json
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import msgspec
import numpy as np
import torch

from ..progress import keep_alive
from ..system import cuda

HeldState = dict[str, tuple[str, Any]]
"""For each path from the root, the kind of value that is there and its state."""
ReaderGenerators = tuple[bytes | None, HeldState] | None
"""Of a process that loads batches: the global ones, unless it never drew from them, and those that its data holds."""

_EPOCHS = ("epoch", "_epoch", "current_epoch")
_OWNER = "_generator_pid"
"""Transformers' collators make a new generator in any process but this one."""
_GLOBAL = {id(vars(random)["_inst"]), id(np.random.mtrand._rand), id(torch.default_generator)}
_OPAQUE = (type, ModuleType, FunctionType, MethodType, torch.nn.Module, torch.Tensor)
_DEPTH, _LENGTH = 6, 32


def capture(with_gpus: bool = True) -> bytes:
    name, keys, *rest = np.random.get_state()
    numpy_state = name, np.asarray(keys).tobytes(), *rest
    states = torch.get_rng_state(), *(cuda.generator_states() if with_gpus else ())
    cpu, *gpus = (state.numpy().tobytes() for state in states)
    return msgspec.msgpack.encode((random.getstate(), numpy_state, cpu, gpus))


def restore(state: bytes) -> None:
    (version, words, gauss), (name, keys, *rest), cpu, gpus = msgspec.msgpack.decode(state)
    random.setstate((version, tuple(words), gauss))
    numpy_state: Any = name, np.frombuffer(keys, np.uint32), *rest
    np.random.set_state(numpy_state)
    torch.set_rng_state(_as_tensor(cpu))
    # A checkpoint may have the state of the worker's own GPU alone, or None.
    cuda.set_generator_states([_as_tensor(each) for each in ([gpus] if isinstance(gpus, bytes) else gpus or ())])


@contextmanager
def borrowed(state: bytes | None) -> Iterator[None]:
    """What is drawn inside repeats an earlier draw, and leaves no trace. With None it is an ordinary draw."""
    own = state and capture()
    if state:
        restore(state)
    try:
        yield
    finally:
        if own:
            restore(own)


def isolated(items: Iterator[Any], salt: int, skip: int = 0) -> Iterator[Any]:
    """After its first item, `items` draws from global generators of its own, so training cannot change what it yields.

    Each is seeded from the one that it stands for. Ranks that draw the same numbers therefore go on doing so.
    """
    pending = list(islice(items, 1))
    shared = _swap()
    random.seed(random.getrandbits(62) + salt)
    np.random.seed([np.random.randint(2**31), salt])
    torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + salt)
    try:
        for _ in range(skip):
            keep_alive()
            pending = pending and list(islice(items, 1))
    finally:
        own = _swap(shared)
    while pending:
        yield pending.pop()
        shared = _swap(own)
        try:
            pending = list(islice(items, 1))
        finally:
            own = _swap(shared)


def _swap(state: Any = None) -> Any:
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if state:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.set_rng_state(state[2])
    return before


class HeldGenerators:
    """The generators in the attributes of some objects and of their parts, and the epoch that seeds them."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._found: dict[str, tuple[Any, Any]] = {}
        """Each path's container, and the key in it."""
        self.search()

    def search(self) -> None:
        """Some objects make their generator when it is first used."""
        self._found, seen = {}, set(_GLOBAL)
        level: list[tuple[str, Any, Any]] = [(name, self._roots, name) for name in self._roots]
        for _ in range(_DEPTH):
            parents, level = level, []
            for path, container, key in parents:
                value = container[key]
                if key in _EPOCHS and type(value) is int:
                    self._found[path] = container, key
                elif id(value) not in seen:
                    seen.add(id(value))
                    if is_own_generator(value):
                        self._found[path] = container, key
                    elif (parts := _parts_of(value)) is not None:
                        keys = parts if isinstance(parts, dict) else range(len(parts))
                        level += [(f"{path}.{key}", parts, key) for key in keys if key not in ("trainer", "_trainer")]

    def capture(self) -> HeldState:
        values = ((path, container[key]) for path, (container, key) in self._found.items())
        return {path: (_KINDS[type(value)], state_of(value)) for path, value in values if type(value) in _KINDS}

    def restore(self, saved: HeldState) -> None:
        if saved.keys() - self._found.keys():
            self.search()
        for path, (kind, state) in saved.items():
            container, key = self._found.get(path) or self._unused_place(path)
            if container is not None and (value := _with_state(container[key], kind, state)) is not container[key]:
                container[key], self._found[path] = value, (container, key)
            if isinstance(container, dict) and _OWNER in container:
                container[_OWNER] = os.getpid()

    def _unused_place(self, path: str) -> tuple[Any, Any]:
        *owners, name = path.split(".")
        parts: Any = self._roots
        for owner in owners:
            parts = _parts_of(parts.get(owner)) if isinstance(parts, dict) else None
        return (parts, name) if isinstance(parts, dict) and parts.setdefault(name) is None else (None, None)


_KINDS: dict[type, str] = {
    int: "epoch",
    random.Random: "python",
    np.random.Generator: "numpy",
    np.random.RandomState: "numpy_legacy",
    torch.Generator: "torch",
}


def _parts_of(value: Any) -> Any:
    if type(value) in (list, tuple, dict):  # A long one is data.
        return value if len(value) <= _LENGTH else None
    parts = None if isinstance(value, _OPAQUE) else getattr(value, "__dict__", None)
    return parts if type(parts) is dict else None


def is_own_generator(value: Any) -> bool:
    return type(value) in _KINDS.keys() - {int} and id(value) not in _GLOBAL


def state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random):
        return msgspec.msgpack.encode(value.getstate())
    if isinstance(value, int):
        return value
    state = value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def _with_state(value: Any, kind: str, state: Any) -> Any:
    """`value` is None if its owner has not made it yet."""
    if kind == "torch":
        return (value or torch.Generator()).set_state(_as_tensor(state))
    if kind == "python":
        value, (version, words, gauss) = value or random.Random(), msgspec.msgpack.decode(state)
        value.setstate((version, tuple(words), gauss))
    elif kind == "numpy":
        value = value or np.random.default_rng()
        value.bit_generator.state = json.loads(state)
    elif kind == "numpy_legacy":
        value = value or np.random.RandomState()
        value.set_state(json.loads(state))
    return state if kind == "epoch" else value


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
