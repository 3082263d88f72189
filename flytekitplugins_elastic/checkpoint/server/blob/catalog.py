"""The steps that a folder of the blob store holds, with those of the task's earlier attempts."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import xxhash

from ....system.log import logger
from ....system.threads import together
from ...format import manifest as files
from ...format.manifest import (
    FORMAT,
    MANIFEST,
    PREVIOUS,
    CorruptError,
    FirstManifest,
    Health,
    Manifest,
    Persisted,
    Previous,
    StoredPart,
)
from ...format.messages import CheckpointError, Step, Version
from .store import BATCH, BlobStore

KEEP = 3
PERSISTED = "persisted"
SUCCEEDED = "succeeded"
"""In the folder of a step that has diverged, and that its job ended well with all the same."""
FLYTE_SUBFOLDER = "elastic"
LINK = "elastic-checkpoints.json"
"""In an attempt's output prefix. It names the folder of that attempt's steps."""

Attempts = dict[str, list[str]]
"""The names in each attempt's folder, from the newest attempt."""


class UnfinishedError(CorruptError):
    """A step's folder has no manifest, so the step never existed or is being pruned."""


@dataclass(frozen=True)
class StoredStep:
    step: Step
    folder: str
    health: Health


class Catalog:
    def __init__(
        self, blob: BlobStore, folder: str, previous: str | None = None, output_prefix: str | None = None
    ) -> None:
        self.blob, self.folder, self._previous = blob, folder, previous
        parent, _, number = (output_prefix or "").rstrip("/").rpartition("/")
        self._own_link = f"{parent}/{number}/{LINK}" if number.isdecimal() else None
        earlier = range(int(number) if self._own_link and previous else 0)
        self._earlier_links = [f"{parent}/{each}/{LINK}" for each in reversed(earlier)]
        self._is_linked = self._is_announced = self._has_warned_of_link = False
        self._damaged: dict[str, str] = {}
        self._health: dict[Version, Health] = {}
        self.last_published: tuple[str, dict[str, StoredPart]] = folder, {}
        """The folder and the parts of a step from which the next can take its frozen tensors."""

    def folder_of(self, version: Version) -> str:
        return f"{self.folder}/{files.folder_name(version)}"

    async def link(self, only_if_used: bool = False) -> None:
        """Flyte tells an attempt only of the one before, which may have saved nothing."""
        if only_if_used and not (self._previous and await self.blob.names(self._previous)):
            return
        if not self._is_linked and PREVIOUS not in await self.blob.names(self.folder):
            await self.blob.write(f"{self.folder}/{PREVIOUS}", files.encode(Previous(FORMAT, self._previous)))
        self._is_linked = True
        await self._announce()

    async def _announce(self) -> None:
        """Lets every later attempt find this one, even if those in between write nothing. Steps do not wait for it."""
        if self._own_link and not self._is_announced:
            try:
                await self.blob.write(self._own_link, files.encode(Previous(FORMAT, self.folder)))
                self._is_announced = True
            except CheckpointError as error:
                if not self._has_warned_of_link:
                    logger.warning("cannot tell later attempts where the steps are, and will keep trying: %s", error)
                self._has_warned_of_link = True

    async def attempts(self) -> Attempts:
        attempts: Attempts = {}
        folders = [self.folder, self._previous, *[await self._follow(link) for link in self._earlier_links]]
        while folders:
            if (folder := folders.pop(0)) and folder not in attempts:
                attempts[folder] = await self.blob.names(folder)
                if PREVIOUS in attempts[folder] and not (folder == self.folder and self._previous):
                    folders.append(await self._follow(f"{folder}/{PREVIOUS}"))
        return attempts

    def warn_if_cut_off(self, attempts: Attempts) -> None:
        """Only the attempts of another execution, which this one recovers, are out of reach."""
        for folder, names in () if self._earlier_links else attempts.items():
            if folder != self.folder and not names:
                logger.warning(
                    "starting with no checkpoint, and CANNOT TELL whether an earlier attempt stored one: %s is empty. "
                    "That attempt ended before its first checkpoint call, or could not write there. If one before it "
                    "has steps, pass its folder to checkpoint.load(source=). checkpoint_path needs no such chain",
                    folder,
                )

    async def steps(self, attempts: Attempts, after: Version | None = None) -> list[StoredStep]:
        """From the newest. A folder whose name is not after `after` is not read."""

        async def read(folder: str, version: Version) -> StoredStep | None:
            try:
                manifest = await read_manifest(self.blob, folder)
            except UnfinishedError:
                return None
            except CorruptError as error:
                self.note_damage(folder, str(error))
                return None
            return StoredStep(files.step_of(manifest, version), folder, manifest.health)

        found = [(folder, version) for folder, version in step_folders(attempts) if after is None or version > after]
        steps = []
        for start in range(0, len(found), BATCH):
            steps += await together(read(*each) for each in found[start : start + BATCH])
        return sorted(filter(None, steps), key=lambda stored: stored.step.version, reverse=True)

    def note_damage(self, folder: str, why: str) -> None:
        if folder not in self._damaged:
            logger.warning("skipping the checkpoint %s: %s", folder, why)
        self._damaged[folder], self.last_published = why, (self.folder, {})

    def raise_if_damaged(self) -> None:
        """For when no step was found. To go on from nothing would prune what may yet be mended."""
        if self._damaged:
            folder, why = max(self._damaged.items())
            raise CheckpointError(
                f"No stored step can be loaded, and {folder} is damaged: {why}. Nothing has been changed. Restore the "
                "folder from a backup. To start from nothing, move it away or use another checkpoint_path."
            )

    async def has(self, version: Version) -> bool:
        return MANIFEST in await self.blob.names(self.folder_of(version))

    async def find(self, version: Version) -> str | None:
        """The folder of a stored step, which may be an earlier attempt's."""
        folders = [folder for folder, each in step_folders(await self.attempts()) if each == version]
        return next(iter([folder for folder in folders if MANIFEST in await self.blob.names(folder)]), None)

    async def publish(self, version: Version, manifest: Manifest) -> None:
        folder = self.folder_of(version)
        names = set(await self.blob.names(folder))
        for name, part in manifest.parts.items():
            if any(files.piece_uri(name, *piece) not in names for piece in enumerate(part.pieces)):
                raise CheckpointError(f"{folder} lacks the {name} that a node wrote: use a folder that all nodes share")
        await self.blob.write(f"{folder}/{MANIFEST}", files.encode(manifest))
        self._health[version], self.last_published = manifest.health, (folder, manifest.parts)

    async def note_success(self, version: Version) -> None:
        if (health := await self._health_of(version, folder := self.folder_of(version))) and health.diverged:
            await self.blob.write(f"{folder}/{SUCCEEDED}", b"")

    async def is_fit_to_resume(self, stored: StoredStep) -> bool:
        return not stored.health.diverged or SUCCEEDED in await self.blob.names(stored.folder)

    async def persist(self, version: Version, name: str | None) -> None:
        label = files.folder_name(version) if name is None else xxhash.xxh3_64_hexdigest(name.encode())
        await self.blob.write(f"{self.folder}/{PERSISTED}/{label}.json", files.encode(Persisted(FORMAT, name, version)))

    async def persisted(self) -> list[Persisted]:
        markers = []
        for name in await self.blob.names(folder := f"{self.folder}/{PERSISTED}"):
            if version := files.version_in(name.removesuffix(".json")):
                markers.append(Persisted(FORMAT, None, version))
            elif name.endswith(".json") and (data := await self.blob.read(uri := f"{folder}/{name}")) is not None:
                markers.append(files.decode(data, Persisted, uri))
        return markers

    async def prune(self, newest: Version) -> None:
        names = await self.blob.names(self.folder)
        older = {v: folder for folder, v in step_folders({self.folder: names}) if v <= newest}
        persisted = {marker.version for marker in await self.persisted()} if PERSISTED in names else set()
        whole = {v: health for v in sorted(older, reverse=True) if (health := await self._health_of(v, older[v]))}
        for version in older.keys() - _worth_keeping(whole) - persisted:
            await self.blob.remove(f"{older[version]}/{MANIFEST}")
            await self.blob.remove_folder(older[version])
            self._health.pop(version, None)
            self._damaged.pop(older[version], None)

    async def _health_of(self, version: Version, folder: str) -> Health | None:
        if version not in self._health:
            with contextlib.suppress(CorruptError):
                self._health[version] = (await read_manifest(self.blob, folder)).health
        return self._health.get(version)

    async def _follow(self, link: str) -> str | None:
        try:
            data = await self.blob.read(link)
            return None if data is None else files.decode(data, Previous, link).folder
        except CorruptError as error:
            self.note_damage(link.rpartition("/")[0], str(error))
            return None


def _worth_keeping(steps: dict[Version, Health]) -> set[Version]:
    """Takes them from the newest."""
    sound = [version for version, health in steps.items() if not health.diverged]
    fewest_nans = sorted(steps, key=lambda version: steps[version].nans)
    # A job that has gone back keeps what it left, until it has got as far again.
    furthest = [version for version in sorted(steps, key=lambda version: -version.step)[:1] if version not in sound]
    return {*list(steps)[:KEEP], *sound[:1], *fewest_nans[:1], *furthest}


def step_folders(attempts: Attempts) -> list[tuple[str, Version]]:
    named = ((f"{folder}/{name}", files.version_in(name)) for folder, names in attempts.items() for name in names)
    return [(folder, version) for folder, version in named if version]


async def read_manifest(blob: BlobStore, folder: str) -> Manifest | FirstManifest:
    if (data := await blob.read(uri := f"{folder}/{MANIFEST}")) is None:
        raise UnfinishedError(f"it has no {MANIFEST}, so its upload was cut short")
    return files.decode(data, Manifest, uri)


async def steps_at(blob: BlobStore, source: str) -> list[StoredStep]:
    """`source` is one step's folder under any name, a job's folder, or the Flyte checkpoint path that holds one."""
    names = await blob.names(source)
    if MANIFEST in names:
        manifest = await read_manifest(blob, source)
        return [StoredStep(files.step_of(manifest, Version(0, 0, manifest.step)), source, manifest.health)]
    is_flytes = FLYTE_SUBFOLDER in names and not any(map(files.version_in, names))
    catalog = Catalog(blob, f"{source}/{FLYTE_SUBFOLDER}" if is_flytes else source)
    return await catalog.steps(await catalog.attempts())
