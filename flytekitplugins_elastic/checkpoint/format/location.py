"""Where in the blob store checkpoints go, and how fast.

fsspec's `rm`, `get`, `put`, `cp` and `cat` read `*`, `?` and `[` in a path as a pattern, which may match another job's
files. This package uses only the calls that take a path literally, such as `rm_file` and `get_file`.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ...config import parse_positive
from .inputs import RunInputs

SHORTEST_INTERVAL, LONGEST_INTERVAL = 30.0, 600.0
BYTES_PER_INTERVAL = 256 << 20
"""The interval grows by its shortest for each of these, since many stores bill what is deleted for days."""


@dataclass(frozen=True)
class Claimant:
    """Who asks for a folder that outlives its job."""

    job: str
    attempt: str | None = None
    previous_attempt: str | None = None
    inputs: RunInputs = field(default_factory=RunInputs)
    """They have to be those that the run in the folder was started with."""


@dataclass(frozen=True)
class BlobLocation:
    filesystem: Callable[[str], Any]
    """Gives the fsspec filesystem of a path."""
    folder: str
    previous: str | None = None
    """The folder of the task's previous attempt."""
    claimant: Claimant | None = None
    output_prefix: str | None = None
    """The attempt's. Flyte ends it in the attempt's number, so a retry can name those of all earlier attempts."""


@dataclass(frozen=True)
class UploadPolicy:
    interval: float | None = None
    mib_per_second: float = 200

    @classmethod
    def parse(cls, env: Mapping[str, str]) -> UploadPolicy:
        def setting(name: str) -> float | None:
            return parse_positive(name, env[name], "use a positive number") if env.get(name) else None

        rate = setting("FLYTE_ELASTIC_UPLOAD_MIB_PER_SECOND") or cls.mib_per_second
        return cls(setting("FLYTE_ELASTIC_UPLOAD_INTERVAL"), rate)

    def interval_after(self, size: int) -> float:
        return self.interval or min(LONGEST_INTERVAL, SHORTEST_INTERVAL * max(1, size / BYTES_PER_INTERVAL))


def any_filesystem(uri: str) -> Any:
    """For a process that no front end has set up. In a plain task, Flyte's SDK has the store's address and keys."""
    options = {"use_listings_cache": False} if "://" in uri else {}
    if flytekit := sys.modules.get("flytekit"):
        return flytekit.FlyteContextManager.current_context().file_access.get_filesystem_for_path(uri, **options)
    if (flyte2 := sys.modules.get("flyte.storage")) and "://" in uri:  # It has replaced fsspec's stores.
        from .obstore_adapter import adapted

        return adapted(flyte2.get_underlying_filesystem(path=uri, asynchronous=False))
    return fsspec.url_to_fs(uri, **options)[0]


def copy_to_disk(filesystem: Any, uri: str, target: str) -> None:
    """A file, or a folder with all that is in it."""
    if not filesystem.isdir(uri):
        filesystem.get_file(uri, target)
        return
    os.makedirs(target, exist_ok=True)
    for _, folders, files in filesystem.walk(uri, maxdepth=1, on_error="raise"):
        for name in {*folders, *files} - {"", ".", ".."}:  # S3's marker of the folder itself has no name.
            copy_to_disk(filesystem, f"{uri.rstrip('/')}/{name}", os.path.join(target, name))


def write_whole(filesystem: Any, uri: str, data: bytes, exclusive: bool = False) -> None:
    """No reader sees half of it. An exclusive write fails if the name is taken."""
    if not isinstance(filesystem, LocalFileSystem):
        filesystem.pipe_file(uri, data, **({"mode": "create"} if exclusive else {}))
        return
    path = uri.removeprefix("file://")
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as drafts:
        with open(draft := os.path.join(drafts, "draft"), "wb") as file:
            file.write(data)
        (os.link if exclusive else os.replace)(draft, path)


def copy_within(filesystem: Any, source: str, target: str) -> None:
    """The bytes do not pass through this machine."""
    if isinstance(filesystem, LocalFileSystem):
        os.link(source.removeprefix("file://"), target.removeprefix("file://"))
    else:
        filesystem.cp_file(source, target)
