"""A fork copies every random generator, so each worker reseeds those that were given no seed.

A generator does not show whether it was given its seed, so that is noted while libraries are imported ahead.
"""

from __future__ import annotations

import contextlib
import gc
import random
import secrets
import sys
from collections.abc import Iterator
from itertools import compress
from typing import Any

_seed, _set_state, _random_bits = random.Random.seed, random.Random.setstate, secrets.randbits
_unseeded: dict[int, random.Random] = {}
"""By their ids, since a subclass need not be hashable."""
_entropy: set[int] = set()
"""What has been drawn from the system for seeds. numpy keeps that number in each `SeedSequence`."""
_of_numpy: list[Any] = []
"""The `SeedSequence`s that were made from it, and the `BitGenerator`s that were made from those."""


@contextlib.contextmanager
def noting_seeds() -> Iterator[None]:
    """Around an import. What it makes must not be frozen yet."""

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        _seed(self, a, version)
        if a is None or (type(a) is int and a in _entropy):
            _unseeded[id(self)] = self
        else:
            _unseeded.pop(id(self), None)

    def setstate(self: random.Random, state: Any) -> None:
        _set_state(self, state)
        _unseeded.pop(id(self), None)

    drawn = len(_entropy)
    with (
        _replaced(random.Random, "seed", seed),
        _replaced(random.Random, "setstate", setstate),
        _replaced(secrets, "randbits", _draw_entropy),  # numpy takes this name when it is imported, and keeps it.
    ):
        yield
    if len(_entropy) > drawn:
        _find_those_of_numpy()


def count_used() -> int:
    """numpy's unseeded generators that have left their first state. They may have been given another on purpose."""
    return sum(
        _plain(each.state) != _plain(type(each)(each.seed_seq).state)
        for each in _of_numpy
        if hasattr(each, "seed_seq") and _is_unseeded(each)
    )


def reseed(keep_chosen_seed: bool) -> None:
    """`keep_chosen_seed` is for a fork of the caller, which may have seeded torch for its workers."""
    random.seed()
    for generator in _unseeded.values():
        _seed(generator)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    unseeded = [*filter(_is_unseeded, _of_numpy)]
    for sequence in (getattr(each, "seed_seq", each) for each in unseeded):
        sequence.__init__(**sequence.state | {"entropy": None})
    for each in unseeded:
        if hasattr(each, "seed_seq"):
            each.state = type(each)(each.seed_seq).state
    # torch's own seeds have 53 random bits. People choose small ones.
    if (torch := sys.modules.get("torch")) and not (keep_chosen_seed and torch.initial_seed() < 2**32):
        torch.default_generator.seed()


def _draw_entropy(bits: int) -> int:
    number = _random_bits(bits)
    if bits >= 32 and secrets.randbits is _draw_entropy:  # A shorter number could equal a seed that someone chose.
        _entropy.add(number)
    return number


def _find_those_of_numpy() -> None:
    if numpy_random := sys.modules.get("numpy.random"):
        kinds = set(map(id, (numpy_random.SeedSequence, *numpy_random.BitGenerator.__subclasses__())))
        known, objects = set(map(id, _of_numpy)), gc.get_objects()
        found = compress(objects, map(kinds.__contains__, map(id, map(type, objects))))  # There may be a million.
        _of_numpy.extend(each for each in found if id(each) not in known and _is_unseeded(each))


def _is_unseeded(generator: Any) -> bool:
    entropy = getattr(getattr(generator, "seed_seq", generator), "entropy", None)
    return type(entropy) is int and entropy in _entropy


def _plain(state: Any) -> Any:
    """Arrays have no plain `==`."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:  # Or a library has put its own there.
            setattr(owner, name, original)
