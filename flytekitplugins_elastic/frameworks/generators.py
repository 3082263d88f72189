"""The global random generators of Python, NumPy and torch, as one value."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import torch


def capture() -> bytes:
    name, keys, *rest = np.random.get_state()
    numpy_state = name, np.asarray(keys).tobytes(), *rest
    cuda = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else None
    return msgspec.msgpack.encode((random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes(), cuda))


def restore(state: bytes) -> None:
    (version, words, gauss), (name, keys, *rest), cpu, cuda = msgspec.msgpack.decode(state)
    random.setstate((version, tuple(words), gauss))
    numpy_state: Any = name, np.frombuffer(keys, np.uint32), *rest
    np.random.set_state(numpy_state)
    torch.set_rng_state(_as_tensor(cpu))
    if cuda and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(_as_tensor(cuda))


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
