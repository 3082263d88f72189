"""The global generators at another world size, where no rank has a saved state of its own."""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import generators, ranks

_GENERATORS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (lambda: torch.get_rng_state().numpy(), lambda state: torch.set_rng_state(torch.from_numpy(state))),
)


def restore(saved: bytes) -> None:
    """Those that the program has seeded alike on every rank go on from rank 0's state. It is a collective.

    Some samplers shuffle with them, and would otherwise give the first epoch's order again.
    """
    digests: list[float] = [zlib.crc32(pickle.dumps(get())) for get, _ in _GENERATORS]
    extremes = ranks.largest(digests + [-digest for digest in digests])
    with generators.borrowed(saved):
        states = [get() for get, _ in _GENERATORS]
    for index, (_, put) in enumerate(_GENERATORS):
        if extremes[index] == -extremes[index + len(digests)]:
            put(states[index])
