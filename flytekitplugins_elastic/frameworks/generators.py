"""The global random generators of Python, NumPy and torch, as one value."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import torch

from .. import cuda


def capture() -> bytes:
    name, keys, *rest = np.random.get_state()
    numpy_state = name, np.asarray(keys).tobytes(), *rest
    cpu, *gpus = (state.numpy().tobytes() for state in (torch.get_rng_state(), *cuda.generator_states()))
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


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
