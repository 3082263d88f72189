"""The blob access that checkpoints are handed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BlobLocation:
    filesystem: Callable[[str], Any]
    """Gives the fsspec filesystem of a path."""
    folder: str
    previous: str | None = None
    """The folder of the task's previous attempt."""
