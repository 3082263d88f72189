"""Stored checkpoints for programs that do not have this package, or the classes that the job had."""

from __future__ import annotations

import asyncio
import datetime
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from ..system.log import logger
from .client.connection import current_client
from .client.filler import Filler
from .client.reader import Reader, wanted_keys
from .client.session import uri_of
from .format.builder import Path as KeyPath
from .format.builder import tag_of
from .format.location import any_filesystem
from .format.manifest import Manifest
from .format.messages import CheckpointError, FindStep, Key, Resume
from .server.blob.catalog import Catalog, read_manifest, steps_at
from .server.blob.store import BlobStore


def describe(source: str) -> list[dict[str, Any]]:
    async def read() -> list[dict[str, Any]]:
        blob, rows = BlobStore(any_filesystem), []
        steps = await steps_at(blob, uri_of(source) or "")
        names: dict[str, list[str | None]] = defaultdict(list)
        for folder in {stored.folder.rpartition("/")[0] for stored in steps}:
            for marker in await (catalog := Catalog(blob, folder)).persisted():
                names[catalog.folder_of(marker.version)].append(marker.name)
        for stored in reversed(steps):
            manifest = await read_manifest(blob, stored.folder)
            rows.append(
                {
                    "run": stored.step.run or None,
                    "step": manifest.step,
                    "world_size": manifest.world_size,
                    "bytes": sum(part.size for part in manifest.parts.values()),
                    "nans": manifest.nans if isinstance(manifest, Manifest) else None,
                    "persisted": names[stored.folder],
                    "uri": stored.folder,
                }
            )
        return rows

    if not (rows := asyncio.run(read())):
        raise CheckpointError(f"{source} holds no checkpoint.")
    return rows


def export(source: str, file: Path, step: int | None, key: str | None) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as drafts:
        client = current_client()
        resume = client.ask(FindStep(None, uri_of(source), step, 0), Resume)
        reader = Reader(client, resume, None)
        select = None if key is None else partial(wanted_keys, [key])
        state, _ = reader.fill(Key(resume.step, "state"), None, "state", select, _PlainFiller)
        if key is not None:
            if not (isinstance(state, Mapping) and key in state):
                raise ValueError(f"The state has no key {key!r}.")
            state = state[key]
        draft = os.path.join(drafts, file.name)
        if file.suffix == ".safetensors":
            _save_tensors(state, draft)
        else:
            torch.save(state, draft)
        os.replace(draft, file)


class _PlainFiller(Filler):
    """Builds only what `torch.load(weights_only=True)` reads."""

    def build(self, node: Any, path: KeyPath) -> Any:
        if tag_of(node) == "enum":
            return node[2]
        value = super().build(node, path)
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"):
            value = value.tolist()
        if isinstance(value, bytes) and not self._is_in_key:
            value = np.frombuffer(value, np.uint8)
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
        if isinstance(value, PurePath | datetime.date | datetime.time | datetime.timedelta):
            return str(value)
        return tuple(value) if isinstance(value, range | frozenset) else value

    def sequence(self, node: list[Any], items: list[Any]) -> Any:
        return items if node[0] == "deque" else super().sequence(node, items)

    def mapping(self, node: list[Any], items: dict[Any, Any], path: KeyPath) -> Any:
        return super().mapping(node[:4], items, path)  # Without a defaultdict's factory.

    def instance(self, node: list[Any], contents: Any, attributes: dict[str, Any], path: KeyPath) -> Any:
        return attributes if contents is None else contents


def _save_tensors(state: Any, path: str) -> None:
    from safetensors.torch import save_file

    leaves = list(_leaves(state, ()))
    tensors = {name: value.to_dense() for name, value in leaves if isinstance(value, torch.Tensor)}
    if len(tensors) < sum(isinstance(value, torch.Tensor) for _, value in leaves):
        raise ValueError("Two tensors would get the same dotted name: export to a .pt file, or pick one --key.")
    if not tensors:
        raise ValueError("There is no tensor to write: export to a .pt file.")
    if others := [name for name, _ in leaves if name not in tensors]:
        logger.warning("safetensors holds tensors alone, so %d values are left out, such as %s", len(others), others[0])
    seen: set[int] = set()
    for name, tensor in tensors.items():  # The format has no ties.
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    save_file(tensors, path, {"format": "pt"})


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) or (isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield ".".join(map(str, path)) or "state", value
