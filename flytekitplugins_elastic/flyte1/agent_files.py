"""A task may return an `elastic-agent://` path, which ends with the job. Its contents become the output."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import tempfile
import typing
from collections.abc import Mapping
from typing import Any

import fsspec
from flytekit import FlyteDirectory, FlyteFile
from flytekit.core.context_manager import FlyteContext

from ..checkpoint.format.classes import attributes_of, set_attributes
from ..checkpoint.format.location import copy_to_disk

PROTOCOL = "elastic-agent"


def file_outputs(outputs: Mapping[str, Any]) -> tuple[bool, ...]:
    """For each output, whether its type makes a file of a text."""
    return tuple(map(_takes_paths, outputs.values()))


def export_agent_files(value: Any, outputs: tuple[bool, ...], ctx: FlyteContext) -> Any:
    """Gives the value with local copies, which flytekit uploads as it does any local file."""

    def export(item: Any, takes_paths: bool) -> Any:
        if isinstance(item, FlyteFile) and _is_ours(item.path):
            return type(item)(_copy_out(item.path, ctx), remote_path=item.remote_path, metadata=item.metadata)
        if isinstance(item, FlyteDirectory) and _is_ours(item.path):
            target: Any = item.remote_directory
            return type(item)(_copy_out(item.path, ctx), remote_directory=target)
        if takes_paths and _is_ours(item):
            return _copy_out(item, ctx)
        if type(item) in (list, dict):
            pairs = enumerate(item) if type(item) is list else item.items()
            changes = {key: new for key, old in pairs if (new := export(old, takes_paths)) is not old}
            item = copy.copy(item) if changes else item
            for key, new in changes.items():
                item[key] = new
        elif dataclasses.is_dataclass(type(item)) or hasattr(type(item), "model_fields"):
            fields = attributes_of(item)
            types = typing.get_type_hints(type(item)) if any(map(_is_ours, fields.values())) else {}
            set_attributes(item, {name: export(old, _takes_paths(types.get(name))) for name, old in fields.items()})
        return item

    if isinstance(value, tuple) and len(value) == len(outputs):
        items = [export(*pair) for pair in zip(value, outputs, strict=True)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else tuple(items)
    return export(value, any(outputs))


def _is_ours(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(f"{PROTOCOL}:")


def _takes_paths(kind: Any) -> bool:
    is_file = isinstance(kind, type) and not typing.get_origin(kind) and issubclass(kind, FlyteFile | FlyteDirectory)
    return is_file or any(map(_takes_paths, typing.get_args(kind)))


def _copy_out(uri: Any, ctx: FlyteContext) -> str:
    filesystem, path = fsspec.url_to_fs(uri)
    if not filesystem.exists(path):
        raise FileNotFoundError(f"The task returns {uri}, and no such file had been written when rank 0 returned.")
    name = re.sub(r"[*?[]", "_", os.path.basename(path)) or "files"  # flytekit's upload would read it as a pattern.
    local = os.path.join(tempfile.mkdtemp(dir=ctx.file_access.local_sandbox_dir), name)
    copy_to_disk(filesystem, path, local)
    return local
