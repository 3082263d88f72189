"""The format in the blob store. These files are users' data: docs/checkpoints.md describes them.

previous.json               the folder of the attempt before
step-000000000042-1-0/      step, round and repeat
    state.pt  rank-N.pt  shard-N.pt
    manifest.json           written last: without it, the step does not exist
"""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec
import torch
import xxhash

from ...log import logger
from ..format import layout
from ..format.location import BlobLocation
from ..format.messages import CheckpointError, Key, Kind, Step, Version
from ..format.tree import Flat
from .buffers import Buffer

FORMAT = 1
KEEP = 3
MANIFEST, PREVIOUS = "manifest.json", "previous.json"

_STEP_FOLDER = re.compile(r"step-(\d+)-(\d+)-(\d+)")
_CHUNK = 4 << 20


class CorruptError(CheckpointError):
    pass


class _File(msgspec.Struct, omit_defaults=True):
    size: int
    xxh3_128: str
    pieces: Any = None
    """Of a shard: each DTensor's offsets and shape, so that a reader fetches only the shards that it needs."""


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    step: int
    world_size: int
    files: dict[str, _File]


class _Previous(_Versioned):
    folder: str


class BlobStore:
    def __init__(self, location: BlobLocation) -> None:
        self._location = location
        self._manifests: dict[str, _Manifest] = {}
        self._is_linked = False

    @property
    def is_retry(self) -> bool:
        return self._location.previous is not None

    def link_previous_attempt(self) -> None:
        """Flyte tells an attempt only of the one before, which may have saved nothing."""
        folder, previous = self._location.folder, self._location.previous
        if previous and not self._is_linked and PREVIOUS not in self._names_in(folder) and self._names_in(previous):
            self._write_json(f"{folder}/{PREVIOUS}", _Previous(FORMAT, previous))
        self._is_linked = True

    def has(self, step: Step) -> bool:
        return MANIFEST in self._names_in(self._folder_of(step))

    def write(self, step: Step, part: Callable[[Key], Buffer], pace: Callable[[int], None]) -> None:
        folder, files = self._folder_of(step), {}
        filesystem = self._location.filesystem(folder)
        for key in step.parts():
            buffer = part(key)
            with filesystem.open(f"{folder}/{_file_name(key)}", "wb") as file:
                sink: Any = _Sink(file, pace)
                torch.save(layout.read_views(buffer.fd, revive=False), sink)
                pieces = layout.read_outline(buffer.fd) if key.kind == "shard" else None
                files[_file_name(key)] = _File(sink.size, sink.digest.hexdigest(), pieces)
        self._write_json(f"{folder}/{MANIFEST}", _Manifest(FORMAT, step.version.step, step.world_size, files))
        self._prune(step.version)

    def steps(self) -> Iterator[tuple[Step, str]]:
        """Newest first, over all attempts, each with its folder."""
        found: list[tuple[Version, str]] = []
        attempts, seen = [self._location.folder, self._location.previous], set()
        while attempts:
            if (attempt := attempts.pop(0)) and attempt not in seen:
                seen.add(attempt)
                names = self._names_in(attempt)
                found += [(version, f"{attempt}/{name}") for version, name in _versions(names)]
                if PREVIOUS in names:
                    with _skipping(attempt):
                        attempts.append(self._read_json(f"{attempt}/{PREVIOUS}", _Previous).folder)
        for version, folder in sorted(found, key=lambda entry: entry[0].step, reverse=True):
            step = None
            with _skipping(folder):
                manifest = self._manifest(folder)
                kinds: tuple[Kind, ...] = ("state", "rank", "shard")
                kinds = tuple(kind for kind in kinds if any(name.startswith(kind) for name in manifest.files))
                # Round 0, since the rounds of another attempt say nothing about this one's.
                step = Step(Version(version.step, 0), manifest.world_size, kinds)
            if step:
                yield step, folder

    def verify(self, folder: str, key: Key) -> None:
        self._download(folder, key, lambda _: None)

    def read(self, folder: str, key: Key) -> layout.Packed:
        with tempfile.NamedTemporaryFile(prefix="flyte-elastic-", suffix=".pt") as copy:
            self._download(folder, key, copy.write)
            copy.flush()
            return layout.Packed(Flat(torch.load(copy.name, weights_only=True, mmap=True)))

    def outline(self, folder: str, key: Key) -> Any:
        return self._manifest(folder).files[_file_name(key)].pieces

    def _download(self, folder: str, key: Key, sink: Callable[[bytes], object]) -> None:
        name, digest = _file_name(key), xxhash.xxh3_128()
        try:
            expected = self._manifest(folder).files[name]
            with self._location.filesystem(folder).open(f"{folder}/{name}", "rb") as file:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
                    sink(chunk)
        except (FileNotFoundError, KeyError):
            raise CorruptError(f"{name} is missing") from None
        if digest.hexdigest() != expected.xxh3_128:
            raise CorruptError(f"{name} does not match its checksum")

    def _manifest(self, folder: str) -> _Manifest:
        if folder not in self._manifests:
            self._manifests[folder] = self._read_json(f"{folder}/{MANIFEST}", _Manifest)
        return self._manifests[folder]

    def _read_json(self, path: str, kind: Any) -> Any:
        name = path.rpartition("/")[2]
        try:
            data = self._location.filesystem(path).cat_file(path)
            if (found := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
                raise CheckpointError(f"{path} has format {found}, which needs a newer flytekitplugins-elastic.")
            return msgspec.json.decode(data, type=kind)
        except FileNotFoundError:
            raise CorruptError(f"it has no {name}, so its upload was cut short") from None
        except msgspec.DecodeError as error:
            raise CorruptError(f"its {name} cannot be read: {error}") from None

    def _write_json(self, path: str, value: _Versioned) -> None:
        self._location.filesystem(path).pipe_file(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")

    def _prune(self, newest: Version) -> None:
        folder = self._location.folder
        older = [f"{folder}/{name}" for version, name in _versions(self._names_in(folder)) if version <= newest]
        kept = [path for path in older if MANIFEST in self._names_in(path)][:KEEP]
        for path in set(older) - set(kept):
            self._location.filesystem(path).rm(path, recursive=True)

    def _names_in(self, folder: str) -> list[str]:
        try:
            return [
                path.rstrip("/").rpartition("/")[2]
                for path in self._location.filesystem(folder).ls(folder, detail=False)
            ]
        except FileNotFoundError:
            return []

    def _folder_of(self, step: Step) -> str:
        version = step.version
        return f"{self._location.folder}/step-{version.step:012d}-{version.round}-{version.repeat}"


class _Sink:
    """What `torch.save` writes to: it hashes, and lets the uploader set the pace."""

    def __init__(self, file: BinaryIO, pace: Callable[[int], None]) -> None:
        self._file, self._pace = file, pace
        self.size, self.digest = 0, xxhash.xxh3_128()

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK):
            chunk = view[start : start + _CHUNK]
            self._pace(len(chunk))
            self.digest.update(chunk)
            self._file.write(chunk)
        self.size += len(view)

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def _skipping(folder: str) -> Iterator[None]:
    try:
        yield
    except CorruptError as error:
        logger.warning("skipping the checkpoint %s: %s", folder, error)


def _versions(names: list[str]) -> list[tuple[Version, str]]:
    matches = (match for name in names if (match := _STEP_FOLDER.fullmatch(name)))
    return sorted(((Version(*map(int, match.groups())), match[0]) for match in matches), reverse=True)


def _file_name(key: Key) -> str:
    return "state.pt" if key.kind == "state" else f"{key.kind}-{key.rank}.pt"
