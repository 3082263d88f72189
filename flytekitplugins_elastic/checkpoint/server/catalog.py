"""The steps that a folder of the blob store holds, with those of the task's earlier attempts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import xxhash

from ...log import logger
from ...threads import together
from ..format import manifest as files
from ..format.manifest import FORMAT, MANIFEST, PREVIOUS, CorruptError, FirstManifest, Manifest, Persisted, Previous
from ..format.messages import CheckpointError, Step, Version
from .blob import BlobStore

T = TypeVar("T")

KEEP = 3
PERSISTED = "persisted"
FLYTE_SUBFOLDER = "elastic"

Attempts = dict[str, list[str]]
"""The names in each attempt's folder, from the newest attempt."""


@dataclass(frozen=True)
class StoredStep:
    step: Step
    folder: str


class Catalog:
    def __init__(self, blob: BlobStore, folder: str, previous: str | None = None) -> None:
        self.blob, self.folder, self._previous = blob, folder, previous
        self._is_linked = False
        self._nans: dict[Version, int] = {}

    def folder_of(self, version: Version) -> str:
        return f"{self.folder}/{files.folder_name(version)}"

    async def link(self, only_if_used: bool = False) -> None:
        """Flyte tells an attempt only of the one before, which may have saved nothing."""
        if self._is_linked or (only_if_used and not (self._previous and await self.blob.names(self._previous))):
            return
        if PREVIOUS not in await self.blob.names(self.folder):
            await self.blob.write(f"{self.folder}/{PREVIOUS}", files.encode(Previous(FORMAT, self._previous)))
        self._is_linked = True

    async def attempts(self) -> Attempts:
        attempts: Attempts = {}
        folders = [self.folder, self._previous]
        while folders:
            if (folder := folders.pop(0)) and folder not in attempts:
                attempts[folder] = await self.blob.names(folder)
                if PREVIOUS in attempts[folder] and not (folder == self.folder and self._previous):
                    link = await self._read_or_skip(f"{folder}/{PREVIOUS}", Previous)
                    folders.append(link.folder if link else None)
        return attempts

    def warn_if_cut_off(self, attempts: Attempts) -> None:
        for folder, names in attempts.items():
            if folder != self.folder and not names:
                logger.warning(
                    "starting with no checkpoint, and CANNOT TELL whether an earlier attempt stored one: %s is empty. "
                    "That attempt ended before its first checkpoint call, or could not write there. If one before it "
                    "has steps, pass its folder to checkpoint.load(source=). checkpoint_path needs no such chain",
                    folder,
                )

    async def steps(self, attempts: Attempts, after: Version | None = None, warn: bool = False) -> list[StoredStep]:
        """From the newest. A folder whose name is not after `after` is not read."""

        async def read(folder: str, version: Version) -> StoredStep | None:
            try:
                return StoredStep(files.step_of(await read_manifest(self.blob, folder), version), folder)
            except CorruptError as error:
                if warn:
                    logger.warning("skipping the checkpoint %s: %s", folder, error)
                return None

        found = [(folder, version) for folder, version in step_folders(attempts) if after is None or version > after]
        steps = []
        for start in range(0, len(found), 16):
            steps += await together(read(*each) for each in found[start : start + 16])
        return sorted(filter(None, steps), key=lambda stored: stored.step.version, reverse=True)

    async def has(self, version: Version) -> bool:
        return MANIFEST in await self.blob.names(self.folder_of(version))

    async def publish(self, version: Version, manifest: Manifest) -> None:
        folder = self.folder_of(version)
        names = set(await self.blob.names(folder))
        for name, part in manifest.parts.items():
            if any(files.piece_uri(name, *piece) not in names for piece in enumerate(part.pieces)):
                raise CheckpointError(f"{folder} lacks the {name} that a node wrote: use a folder that all nodes share")
        await self.blob.write(f"{folder}/{MANIFEST}", files.encode(manifest))
        self._nans[version] = manifest.nans

    async def persist(self, version: Version, name: str | None) -> None:
        label = files.folder_name(version) if name is None else xxhash.xxh3_64_hexdigest(name.encode())
        await self.blob.write(f"{self.folder}/{PERSISTED}/{label}.json", files.encode(Persisted(FORMAT, name, version)))

    async def persisted(self) -> list[Persisted]:
        markers = []
        for name in await self.blob.names(folder := f"{self.folder}/{PERSISTED}"):
            if version := files.version_in(name.removesuffix(".json")):
                markers.append(Persisted(FORMAT, None, version))
            elif name.endswith(".json") and (data := await self.blob.read(uri := f"{folder}/{name}")):
                markers.append(files.decode(data, Persisted, uri))
        return markers

    async def prune(self, newest: Version) -> None:
        """Keeps the last few steps, the persisted ones, and the newest that has the fewest NaNs."""
        names = await self.blob.names(self.folder)
        older = {v: folder for folder, v in step_folders({self.folder: names}) if v <= newest}
        persisted = {marker.version for marker in await self.persisted()} if PERSISTED in names else set()
        whole = [v for v in sorted(older, reverse=True) if await self._count_nans(v, older[v]) is not None]
        for version in older.keys() - {*whole[:KEEP], *sorted(whole, key=self._nans.__getitem__)[:1], *persisted}:
            await self.blob.remove(f"{older[version]}/{MANIFEST}")
            await self.blob.remove(older[version])
            self._nans.pop(version, None)

    async def _count_nans(self, version: Version, folder: str) -> int | None:
        if version not in self._nans:
            try:
                manifest = await read_manifest(self.blob, folder)
            except CorruptError:
                return None
            self._nans[version] = manifest.nans if isinstance(manifest, Manifest) else 0
        return self._nans[version]

    async def _read_or_skip(self, uri: str, kind: type[T]) -> T | None:
        try:
            return files.decode(await self.blob.read(uri) or b"", kind, uri)
        except CorruptError as error:
            logger.warning("cannot follow %s to the attempts before it: %s", uri, error)
            return None


def step_folders(attempts: Attempts) -> list[tuple[str, Version]]:
    named = ((f"{folder}/{name}", files.version_in(name)) for folder, names in attempts.items() for name in names)
    return [(folder, version) for folder, version in named if version]


async def read_manifest(blob: BlobStore, folder: str) -> Manifest | FirstManifest:
    if (data := await blob.read(uri := f"{folder}/{MANIFEST}")) is None:
        raise CorruptError(f"it has no {MANIFEST}, so its upload was cut short")
    return files.decode(data, Manifest, uri)


async def steps_at(blob: BlobStore, source: str) -> list[StoredStep]:
    """`source` is one step's folder under any name, a job's folder, or the Flyte checkpoint path that holds one."""
    names = await blob.names(source)
    if MANIFEST in names:
        manifest = await read_manifest(blob, source)
        return [StoredStep(files.step_of(manifest, Version(0, 0, manifest.step)), source)]
    catalog = Catalog(blob, f"{source}/{FLYTE_SUBFOLDER}" if FLYTE_SUBFOLDER in names else source)
    return await catalog.steps(await catalog.attempts())
