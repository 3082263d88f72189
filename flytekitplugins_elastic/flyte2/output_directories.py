"""A returned `Dir` gets the files that every node wrote into its folder, as it would if the nodes shared a disk.

`Dir.from_local` uploads rank 0's folder at once, when other nodes may still be writing. So the epilogue gathers their
files in that folder, and uploads those too.
"""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flyte.io import Dir
from flyte.models import TaskContext

from ..engine.output_types import field_types
from ..engine.worker.directories import SealedStore, merge_directories
from ..engine.worker.node_record import NodeRecord
from . import internals
from .storage import filesystem

_RETURNED = "returned directories"


@dataclass(frozen=True)
class OutputDirectories:
    """The job's epilogue."""

    record: str
    """The start of the names of this node's files that outlive the round."""
    context: TaskContext
    settings: Any

    def __call__(self) -> None:
        store = SealedStore(os.environ)
        returned = [(os.path.abspath(folder), uri) for folder, uri in json.loads(store.get(_RETURNED))]
        changed = merge_directories(sorted({folder for folder, _ in returned}), store, NodeRecord(self.record))
        with internals.entered(self.context, self.settings):
            for folder, uri in returned:
                if uri and os.environ["GROUP_RANK"] == "0":
                    _update(uri, folder, {path for path in map(Path, changed) if path.is_relative_to(folder)})


def _update(uri: str, folder: str, paths: set[Path]) -> None:
    store = filesystem(uri)
    for path in paths:
        target = f"{uri.rstrip('/')}/{path.relative_to(folder)}"
        if path.exists():
            store.put_file(str(path), target)
        elif store.exists(target):
            store.rm_file(target)


class Uploads:
    """In rank 0, from before the function runs. A `Dir` does not say which folder it came from, so this notes it."""

    def __init__(self) -> None:
        self._env, self._start = dict(os.environ), Path.cwd()  # The function may change both.
        self._folders: dict[str, Path] = {}
        for name in ("from_local", "from_local_sync"):
            setattr(Dir, name, classmethod(self._noting(getattr(Dir, name).__func__)))

    def announce(self, value: object) -> None:
        folders = [(each, self._folder_of(each)) for each in _directories_in(value)]
        # Ranks that upload a folder each, and hand their `Dir`s to rank 0, have left no file out.
        gathered = {each.name for each, folder in folders if folder is None}
        returned = [
            (str(self._on_any_node(folder)), each.path if "://" in each.path else None)
            for each, folder in folders
            if folder and each.name not in gathered
        ]
        SealedStore(self._env).set(_RETURNED, json.dumps(returned).encode())

    def _folder_of(self, directory: Dir[Any]) -> Path | None:
        is_local = os.path.isdir(directory.path)
        return Path(os.path.abspath(directory.path)) if is_local else self._folders.get(directory.path)

    def _on_any_node(self, folder: Path) -> Path:
        """Each node may start in a folder of its own."""
        return folder.relative_to(self._start) if folder.is_relative_to(self._start) else folder

    def _noting(self, upload: Callable[..., Any]) -> Callable[..., Any]:
        def note(directory: Dir[Any], given: Mapping[str, Any]) -> Dir[Any]:
            if given.get("remote_destination") is None:  # A program that names one arranges who uploads what.
                self._folders[directory.path] = Path(os.path.abspath(given["local_path"]))
            return directory

        async def in_a_coroutine(*args: Any, **kwargs: Any) -> Dir[Any]:
            return note(await upload(*args, **kwargs), signature.bind(*args, **kwargs).arguments)

        def at_once(*args: Any, **kwargs: Any) -> Dir[Any]:
            return note(upload(*args, **kwargs), signature.bind(*args, **kwargs).arguments)

        signature = inspect.signature(upload)
        return in_a_coroutine if inspect.iscoroutinefunction(upload) else at_once


def _directories_in(value: Any) -> Iterator[Dir[Any]]:
    if isinstance(value, Dir):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _directories_in(item)
    else:
        for name in field_types(type(value)):
            yield from _directories_in(getattr(value, name, None))
