"""The files in the blob store. They are users' data: docs/checkpoint-format.md describes them."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from .messages import CheckpointError, FileInfo, Kind, Step, Version

T = TypeVar("T")

FORMAT, FORMAT_WITH_FROZEN = 2, 3
"""Only the manifest of a step that has frozen tensors needs format 3."""
MANIFEST, PREVIOUS = "manifest.json", "previous.json"
PIECE_SIZE = 32 << 20
NO_OUTLINE = Raw(b"null")

_STEP_FOLDER = re.compile(r"step-(\d+)-(\d+)-(\d+)")
_REWIND = 1_000_000


class CorruptError(CheckpointError):
    pass


class Versioned(Struct):
    format: int


class StoredPart(Struct, omit_defaults=True):
    size: int
    pieces: list[str]
    """The xxh3_128 of each `PIECE_SIZE` bytes."""
    outline: Raw = NO_OUTLINE
    """Of a shard: each DTensor's offsets and shape, so that a reader fetches only the shards that it needs."""
    frozen: str | None = None
    """The name of the frozen file that it points into."""


class Health(Struct):
    nans: int = 0
    """How many tensors and numbers hold a NaN, or an infinity that they did not always hold."""
    diverged: list[str] = []
    """The paths of the first few that make the step unfit to resume from after a failure."""
    finite: list[str] = []
    """The xxh32 of the path of each that is finite, or was in an earlier step."""


class Manifest(Versioned):
    step: int
    world_size: int
    nans: int
    parts: dict[str, StoredPart]
    diverged: list[str] = []
    finite: list[str] = []
    run: str = ""

    @property
    def health(self) -> Health:
        return Health(self.nans, self.diverged, self.finite)


class TorchFile(Struct):
    size: int
    xxh3_128: str
    outline: Raw = msgspec.field(default=NO_OUTLINE, name="pieces")


class FirstManifest(Versioned):
    """Format 1, in which each part is one file of `torch.save`."""

    step: int
    world_size: int
    files: dict[str, TorchFile]

    @property
    def parts(self) -> dict[str, TorchFile]:
        return {name.removesuffix(".pt"): file for name, file in self.files.items()}

    @property
    def health(self) -> Health:
        return Health()


class Previous(Versioned):
    folder: str | None


class Persisted(Versioned):
    name: str | None
    version: Version


class FileIndex(Versioned):
    files: dict[str, FileInfo]


def encode(document: Versioned) -> bytes:
    return msgspec.json.encode(document) + b"\n"


def decode(data: bytes, kind: type[T], uri: str) -> T:
    try:
        if (found := msgspec.json.decode(data, type=Versioned).format) > FORMAT_WITH_FROZEN:
            raise CheckpointError(f"{uri} has format {found}, which needs a newer flytekitplugins-elastic.")
        document: Any = msgspec.json.decode(data, type=FirstManifest if (kind, found) == (Manifest, 1) else kind)
    except msgspec.DecodeError as error:
        raise CorruptError(f"its {uri.rpartition('/')[2]} cannot be read: {error}") from None
    return document  # type: ignore[no-any-return]


def folder_name(version: Version) -> str:
    return f"step-{version.step:012d}-{version.round}-{version.rewinds * _REWIND + version.repeat}"


def version_in(name: str) -> Version | None:
    if not (match := _STEP_FOLDER.fullmatch(name)):
        return None
    rewinds, repeat = divmod(int(match[3]), _REWIND)
    return Version(int(match[2]), rewinds, int(match[1]), repeat)


def step_of(manifest: Manifest | FirstManifest, version: Version) -> Step:
    if isinstance(manifest, FirstManifest):  # Its rounds began again with each attempt, so the highest step counts.
        version = Version(0, 0, version.step, version.round * _REWIND + version.repeat)
    kinds: tuple[Kind, ...] = ("state", "rank", "shard", "values")
    stored = {name.partition("-")[0] for name in manifest.parts}
    run = manifest.run if isinstance(manifest, Manifest) else ""
    return Step(version, manifest.world_size, tuple(kind for kind in kinds if kind in stored), run)


def frozen_part(name: str) -> str:
    return f"frozen-{name}"


def piece_uri(prefix: str, index: int, digest: str) -> str:
    """With the hash in its name, a late or repeated upload cannot change what a manifest stands for."""
    return f"{prefix}.{index}.{digest}"


def piece_count(size: int) -> int:
    return -(-size // PIECE_SIZE)


def piece_size(size: int, index: int) -> int:
    return min(PIECE_SIZE, size - index * PIECE_SIZE)
