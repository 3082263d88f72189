"""`elastic-agent://` files in the blob store. An index is never changed, and a reader merges all that it finds."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping

import xxhash
from msgspec.structs import replace

from ...threads import together
from ..format import manifest
from ..format.manifest import FORMAT, CorruptError, FileIndex, piece_count, piece_uri
from ..format.messages import CheckpointError, FileInfo, ListFiles, StoredFile
from .blob import BlobStore, patiently
from .buffers import Buffer
from .catalog import Attempts, Catalog
from .node import NodeCheckpoints
from .peer_messages import UploadFile
from .peers import Team

FILES = "files"

Index = dict[str, FileInfo]


async def read_index(blob: BlobStore, attempts: Attempts) -> Index:
    indexes = []
    for folder in (f"{attempt}/{FILES}" for attempt, names in attempts.items() if FILES in names):
        for index in (await _indexes_in(blob, folder)).values():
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


async def upload_file(node: NodeCheckpoints, catalog: Catalog, path: str) -> FileInfo:
    info, contents = node.files.get(path)
    assert info is not None, "a node forgets no path"
    if contents is None:
        return info
    name = xxhash.xxh3_128_hexdigest(repr((path, info.stamp)).encode())
    prefix = f"{catalog.folder}/{FILES}/{name}"
    digests = await together(node.pieces.upload(prefix, contents, i) for i in range(piece_count(contents.size)))
    return replace(info, stored=StoredFile(name, tuple(digests)))


async def store_files(node: NodeCheckpoints, catalog: Catalog, team: Team, known: Index) -> list[str]:
    """Has each file that is newer than `known` uploaded by a node that holds it. Gives the URIs that this outdates."""
    listings: dict[int, Index] = await team.ask_the_living(ListFiles(), Index)
    news = {p: info for p, info in _merge(listings.values()).items() if not info.stored and _is_news(known, p, info)}
    if not news:
        return []
    indexes = await _indexes_in(node.blob, folder := f"{catalog.folder}/{FILES}")
    known |= _merge([known, *indexes.values()])
    shares: dict[int, list[str]] = {member: [] for member in listings}
    for turn, (path, info) in enumerate(news.items()):
        if _is_news(known, path, info):
            holders = [member for member, listing in listings.items() if listing.get(path) == info]
            shares[holders[turn % len(holders)]].append(path)
    if not any(shares.values()):
        return []

    async def upload(member: int) -> Index:
        return {path: await team.ask(member, UploadFile(path), FileInfo) for path in shares[member]}

    merged = _merge([*indexes.values(), *await together(map(upload, shares))])
    if node.claim:
        await node.claim.renew()
    await node.blob.write(
        f"{folder}/index-{node.epoch}-{time.time_ns()}.json", manifest.encode(FileIndex(FORMAT, merged))
    )
    known |= merged
    outdated = {info.stored for index in indexes.values() for info in index.values()}
    outdated -= {info.stored for info in merged.values()}
    pieces = (piece_uri(file.prefix, *piece) for file in outdated if file for piece in enumerate(file.pieces))
    return [f"{folder}/{name}" for name in (*indexes, *pieces)]


async def _download(node: NodeCheckpoints, path: str) -> Buffer | None:
    info, contents = node.files.get(path)
    if info and info.stored and info.size is not None:
        contents = await node.pieces.download(info.stored.prefix, info.size, info.stored.pieces)
        os.ftruncate(contents.fd, info.size)
        node.files.cache(path, info, contents)
    return contents


async def _indexes_in(blob: BlobStore, folder: str) -> dict[str, Index]:
    names = [name for name in await blob.names(folder) if name.startswith("index-")]
    contents = await together(blob.read(f"{folder}/{name}") for name in names)
    if None in contents:  # A newer one has just taken its place.
        return await _indexes_in(blob, folder)
    pairs = zip(names, contents, strict=True)
    return {name: manifest.decode(data or b"", FileIndex, f"{folder}/{name}").files for name, data in pairs}


def _merge(indexes: Iterable[Mapping[str, FileInfo]]) -> Index:
    return dict(sorted((entry for index in indexes for entry in index.items()), key=lambda entry: entry[1].stamp))


def _is_news(known: Index, path: str, info: FileInfo) -> bool:
    return path not in known or info.stamp > known[path].stamp


def _within(folder: str, info: FileInfo) -> FileInfo:
    """An index has names and no URIs, so that its folder can be moved."""
    return replace(info, stored=replace(info.stored, prefix=f"{folder}/{info.stored.prefix}")) if info.stored else info
