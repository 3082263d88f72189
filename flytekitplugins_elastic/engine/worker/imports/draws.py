"""The draws from Python's global generator that an import may make ahead, because they only label something.

Any other draw keeps a library from being imported ahead, since its result may matter. A program that seeds before it
imports would still miss these, so each is taken back here, and made again when the program comes to that import.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from .hook import AfterImport

_HARMLESS = {"rich.style"}
"""rich numbers a terminal's links from a random start. Lightning, Transformers and flytekit all import it."""
_MAX_WORDS = 16

taken_back: dict[str, int] = {}
"""For each module, how many of the generator's 32-bit words it had drawn."""


def take_back(module: str, names: Sequence[str], importer: str) -> AfterImport | None:
    """A listener for the import hook."""
    return partial(_rewind, module, random.getstate()) if module in _HARMLESS and module not in sys.modules else None


def repeat(module: str) -> None:
    random.getrandbits(32 * taken_back[module])


def _rewind(module: str, before: tuple[Any, ...], has_succeeded: bool) -> None:
    """If a few draws do not explain the generator's state, it stays, and counts as a hazard."""
    after, trial = random.getstate(), random.Random()
    trial.setstate(before)
    for words in range(1, _MAX_WORDS + 1):
        trial.getrandbits(32)
        if trial.getstate() == after:
            taken_back[module] = words
            return random.setstate(before)
