"""`elastic-agent://` files in the blob store. An index is never changed, and a reader merges all that it finds."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Iterable, Mapping

import xxhash
from msgspec.structs import replace

from ...system.log import logger
from ...system.threads import together
from ..format import manifest
from ..format.manifest import FORMAT, CorruptError, FileIndex, piece_count, piece_uri
from ..format.messages import CheckpointError, FileInfo, StoredFile
from .blob.catalog import Attempts, Catalog
from .blob.store import BlobStore, patiently
from .files import Files, Index, up_to_date
from .memory.buffer import Buffer
from .node import NodeCheckpoints
from .peers.messages import ForgetFiles, HeldFiles, HoldFiles, UploadFile
from .peers.team import Team

FILES = "files"
CALM, CALM_PATIENCE = 0.05, 5.0
"""An upload waits for so long a moment in which no file is being written, for up to this long."""
LONG_OPEN = 300.0
"""A file that has been open for this long is taken for a log, and is not waited for."""


async def read_index(blob: BlobStore, attempts: Attempts) -> Index:
    indexes = []
    for folder in (f"{attempt}/{FILES}" for attempt, names in attempts.items() if FILES in names):
        for index in (await _indexes_in(blob, folder, warn=True)).values():
            indexes.append({path: _within(folder, info) for path, info in index.items()})
    return _merge(indexes)


async def open_file(node: NodeCheckpoints, path: str) -> Buffer | None:
    try:
        return await _download(node, path)
    except CorruptError:  # Another node may have written it again, and that upload has removed this one.
        assert node.catalog is not None
        attempts = await patiently(node.catalog.attempts)
        node.files.adopt(await patiently(lambda: read_index(node.blob, attempts)))
    try:
        return await _download(node, path)
    except CorruptError as error:
        raise CheckpointError(f"elastic-agent:/{path} is damaged in {node.catalog.folder}: {error}.") from None


def hold_files(node: NodeCheckpoints) -> tuple[Files, HeldFiles]:
    opened = node.round.last_opened.values() if node.round and node.connected_workers else ()
    is_writing = any(at is not None and time.monotonic() - at < LONG_OPEN for at in opened)
    return node.files.snapshot(), HeldFiles(node.files.stock(), node.files.listing(), is_writing)


async def upload_file(node: NodeCheckpoints, catalog: Catalog, held: Files, path: str) -> FileInfo:
    info, contents = held.get(path)
    assert info is not None, "it was listed when it was held"
    if contents is None:
        return info
    name = xxhash.xxh3_128_hexdigest(repr((path, info.stamp)).encode())
    prefix = f"{catalog.folder}/{FILES}/{name}"
    digests = await together(node.pieces.upload(prefix, contents, i) for i in range(piece_count(contents.size)))
    return replace(info, stored=StoredFile(name, tuple(digests)))


async def store_files(node: NodeCheckpoints, catalog: Catalog, team: Team, known: Index) -> list[str]:
    """Has each file that is newer than `known` uploaded by a node that holds it. Gives the URIs that this outdates."""
    if not (listings := await _hold_one_moment(team, known)):
        return []
    indexes = await _indexes_in(node.blob, folder := f"{catalog.folder}/{FILES}")
    known |= _merge([known, *indexes.values()])
    shares: dict[int, list[str]] = {member: [] for member in listings}
    deletions = {path: info for path, info in _merge(listings.values()).items() if info.size is None}
    for turn, (path, info) in enumerate((news := _news(listings.values(), known)).items()):
        if path not in deletions:
            holders = [member for member, listing in listings.items() if listing.get(path) == info]
            shares[holders[turn % len(holders)]].append(path)
    if not news:
        return []

    async def upload(member: int) -> Index:
        return {path: await team.ask(member, UploadFile(path), FileInfo) for path in shares[member]}

    merged = _merge([*indexes.values(), deletions, *await together(map(upload, shares))])
    if deletions or any(info.size is None for info in merged.values()):
        # A deletion stays only while another index could bring the file back.
        earlier = {attempt: names for attempt, names in (await catalog.attempts()).items() if attempt != catalog.folder}
        others = [*indexes.values(), await read_index(node.blob, earlier)]
        listed = {path for index in others for path, info in index.items() if info.size is not None}
        merged = {path: info for path, info in merged.items() if info.size is not None or path in listed}
    if node.claim:
        await node.claim.renew()
    await node.blob.write(
        f"{folder}/index-{node.generation}-{time.time_ns()}.json", manifest.encode(FileIndex(FORMAT, merged))
    )
    known |= deletions | merged
    if len(listings) == len(team.peers.nodes):
        await _forget(team, {path: info for path, info in deletions.items() if path not in merged}, known)
    outdated = {info.stored for index in indexes.values() for info in index.values()}
    outdated -= {info.stored for info in merged.values()}
    pieces = (piece_uri(file.prefix, *piece) for file in outdated if file for piece in enumerate(file.pieces))
    return [f"{folder}/{name}" for name in (*indexes, *pieces)]


async def _hold_one_moment(team: Team, known: Index) -> dict[int, Index]:
    """Each node's files, unless none is new. What all say twice in a row was true on all of them at once."""
    began = time.monotonic()
    last: dict[int, HeldFiles] = {}
    while (waited := time.monotonic() - began) < CALM_PATIENCE or not last:
        nodes: dict[int, HeldFiles] = await team.ask_the_living(HoldFiles(), HeldFiles)
        if not _news((held.listing for held in nodes.values()), known):
            return {}
        if nodes == last and not any(held.is_writing for held in nodes.values()):
            if not (members := up_to_date({member: held.stock for member, held in nodes.items()})):
                logger.warning("the newest elastic-agent:// files are not uploaded, since some went with lost nodes")
            return {member: nodes[member].listing for member in members}
        await asyncio.sleep(CALM if waited < CALM_PATIENCE / 2 else CALM / 50)  # A program may write at every step.
        last = nodes
    logger.info("elastic-agent:// files are being written, so their upload waits for the next turn")
    return {}


async def _forget(team: Team, deletions: Index, known: Index) -> None:
    """No node forgets a deletion before all have dropped their copies of the file."""
    with contextlib.suppress(CheckpointError):
        for is_known_to_all in (False, True) if deletions else ():
            await team.ask_all(ForgetFiles(deletions, is_known_to_all))
        for path in deletions:
            del known[path]


async def _download(node: NodeCheckpoints, path: str) -> Buffer | None:
    info, contents = node.files.get(path)
    if info and info.stored and info.size is not None:
        contents = await node.pieces.download(info.stored.prefix, info.size, info.stored.pieces)
        os.ftruncate(contents.fd, info.size)
        node.files.cache(path, info, contents)
    return contents


async def _indexes_in(blob: BlobStore, folder: str, warn: bool = False) -> dict[str, Index]:
    """One that is damaged counts as empty, if there is another. An index is removed before its files are."""
    names = [name for name in await blob.names(folder) if name.startswith("index-")]
    contents = await together(blob.read(f"{folder}/{name}") for name in names)
    if None in contents:  # A newer one has just taken its place.
        return await _indexes_in(blob, folder, warn)
    indexes: dict[str, Index] = {name: {} for name in names}
    damaged = []
    for name, data in zip(names, contents, strict=True):
        try:
            indexes[name] = manifest.decode(data or b"", FileIndex, uri := f"{folder}/{name}").files
        except (CorruptError, UnicodeDecodeError):
            damaged.append(uri)
    if damaged and len(damaged) == len(names):
        raise CheckpointError(
            f"{damaged[0]} is empty or damaged, and no other index of elastic-agent:// files is beside it: "
            "restore it, or delete it to go on without the files that it listed."
        )
    for uri in damaged if warn else ():
        logger.warning("%s is empty or damaged, so elastic-agent:// files come from the index beside it", uri)
    return indexes


def _merge(indexes: Iterable[Mapping[str, FileInfo]]) -> Index:
    return dict(sorted((entry for index in indexes for entry in index.items()), key=lambda entry: entry[1].stamp))


def _news(listings: Iterable[Index], known: Index) -> Index:
    unstored = ((path, info) for path, info in _merge(listings).items() if not info.stored)
    return {path: info for path, info in unstored if path not in known or info.stamp > known[path].stamp}


def _within(folder: str, info: FileInfo) -> FileInfo:
    """An index has names and no URIs, so that its folder can be moved."""
    return replace(info, stored=replace(info.stored, prefix=f"{folder}/{info.stored.prefix}")) if info.stored else info
