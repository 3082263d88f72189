"""Where in the blob store checkpoints go, and how fast."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...config import parse_positive


@dataclass(frozen=True)
class BlobLocation:
    filesystem: Callable[[str], Any]
    """Gives the fsspec filesystem of a path."""
    folder: str
    previous: str | None = None
    """The folder of the task's previous attempt."""


@dataclass(frozen=True)
class UploadPolicy:
    interval: float = 30
    mib_per_second: float = 200

    @classmethod
    def parse(cls, env: Mapping[str, str]) -> UploadPolicy:
        def setting(name: str, default: float) -> float:
            return parse_positive(name, env.get(name) or default, "use a positive number")

        return cls(
            setting("FLYTE_ELASTIC_UPLOAD_INTERVAL", cls.interval),
            setting("FLYTE_ELASTIC_UPLOAD_MIB_PER_SECOND", cls.mib_per_second),
        )
