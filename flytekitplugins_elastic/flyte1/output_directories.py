"""An output directory gets the files that every node wrote into it, as it would if the nodes shared a disk."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flytekit import FlyteDirectory

from ..engine.output_types import field_types, may_hold
from ..engine.worker.directories import SealedStore, merge_directories
from ..engine.worker.node_record import NodeRecord
from .node_paths import Place, Roots

_RETURNED = "returned directories"


def may_hold_directories(kind: Any) -> bool:
    return may_hold(kind, FlyteDirectory)


@dataclass(frozen=True)
class OutputDirectories:
    """The job's epilogue. A script's directories are declared, and a function's are those that rank 0 returns."""

    working_directory: str
    record: str
    """The start of the names of this node's files that outlive the round."""
    declared: Sequence[Place] | None = None

    def __call__(self) -> None:
        store, roots = SealedStore(os.environ), Roots.here(self.working_directory)
        places = json.loads(store.get(_RETURNED)) if self.declared is None else self.declared
        merge_directories([roots.path_of(place) for place in places], store, NodeRecord(self.record))


def announce(value: Any, kinds: Sequence[Any], roots: Roots, env: Mapping[str, str]) -> None:
    """On rank 0, with the variables that it started with."""
    outputs = value if isinstance(value, tuple) and len(value) == len(kinds) else (value,)
    paths = (path for output, kind in zip(outputs, kinds, strict=False) for path in _local_directories(output, kind))
    SealedStore(env).set(_RETURNED, json.dumps(sorted({roots.place_of(path) for path in paths})).encode())


def _local_directories(value: Any, kind: Any) -> Iterator[str]:
    if isinstance(value, FlyteDirectory):
        if not value.remote_source and os.path.isdir(value.path):
            yield os.fspath(value.path)
    elif isinstance(value, str | os.PathLike):
        if may_hold_directories(kind) and os.path.isdir(path := getattr(value, "path", value)):
            yield os.fspath(path)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _local_directories(item, kind)
    else:
        for name, field_kind in field_types(type(value)).items():
            yield from _local_directories(getattr(value, name, None), field_kind)
