"""Moves a part or a file between memory and the blob store, in pieces that are checked one by one."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import xxhash

from ....system.log import logger
from ....system.memory import OwnOffset
from ....system.threads import in_thread, together
from ...format import layout
from ...format.format_1 import read_torch_file
from ...format.location import copy_within, write_whole
from ...format.manifest import (
    PIECE_SIZE,
    CorruptError,
    FirstManifest,
    Manifest,
    StoredPart,
    TorchFile,
    frozen_part,
    piece_count,
    piece_size,
    piece_uri,
)
from ...format.messages import CheckpointError, Key
from ..memory.buffer import Buffer, FrozenBuffers
from .store import TRANSFER_TIMEOUT, BlobStore, patiently

IN_FLIGHT = 4
"""Pieces at a time on each node. Each passes through the agent's own memory."""


class Pieces:
    def __init__(self, blob: BlobStore, frozen: FrozenBuffers) -> None:
        self._frozen = frozen
        self._blob, self._uploads, self._downloads = blob, asyncio.Semaphore(IN_FLIGHT), asyncio.Semaphore(IN_FLIGHT)

    async def upload(self, prefix: str, buffer: Buffer, index: int) -> str:
        """Gives the piece's hash."""

        def upload(filesystem: Any) -> str:
            data = _read_piece(buffer, index)
            write_whole(filesystem, piece_uri(prefix, index, digest := _hash(data)), data)
            return digest

        async with self._uploads:
            return await self._blob.call("write", prefix, upload, TRANSFER_TIMEOUT)

    async def copy(self, source: str, prefix: str, part: StoredPart) -> bool:
        """Within the store. Tells whether that has worked."""

        async def copy(index: int, digest: str) -> None:
            uris = piece_uri(source, index, digest), piece_uri(prefix, index, digest)
            async with self._uploads:
                await self._blob.call("copy to", prefix, lambda store: copy_within(store, *uris), TRANSFER_TIMEOUT)

        try:
            await together(copy(*piece) for piece in enumerate(part.pieces))
        except CheckpointError as error:
            logger.info("frozen tensors are uploaded again: %s", error)
            return False
        return True

    async def download(self, prefix: str, size: int, digests: Sequence[str]) -> Buffer:
        if len(digests) != piece_count(size):
            raise CorruptError(f"{_name(prefix)} is listed with the wrong number of pieces")
        buffer = Buffer().resize(size)

        def read(index: int, filesystem: Any) -> None:
            try:
                data = filesystem.cat_file(piece_uri(prefix, index, digests[index]))
            except FileNotFoundError:
                raise CorruptError(f"piece {index} of {_name(prefix)} is missing") from None
            if _hash(data) != digests[index] or len(data) != piece_size(size, index):
                raise CorruptError(f"piece {index} of {_name(prefix)} does not match its checksum")
            os.pwrite(buffer.fd, data, index * PIECE_SIZE)

        async def download(index: int) -> None:
            async with self._downloads:
                await patiently(lambda: self._blob.call("read", prefix, partial(read, index), TRANSFER_TIMEOUT))

        await together(map(download, range(len(digests))))
        return buffer

    async def download_part(self, folder: str, manifest: Manifest | FirstManifest, key: Key) -> Buffer:
        if (part := manifest.parts.get(key.name)) is None:
            raise CorruptError(f"its manifest does not list {key.name}")
        if not isinstance(part, TorchFile):
            buffer = await self.download(f"{folder}/{key.name}", part.size, part.pieces)
            if name := part.frozen:
                buffer.frozen = self._frozen.get(name) or self._frozen.add(
                    name, await self._download_frozen(folder, manifest, frozen_part(name))
                )
            return buffer
        uri, timeout = f"{folder}/{key.name}.pt", TRANSFER_TIMEOUT * piece_count(part.size)
        async with self._downloads:
            file = await patiently(lambda: self._blob.call("read", uri, partial(_read_whole, uri, part), timeout))
            return await in_thread("convert", _convert, file)

    async def _download_frozen(self, folder: str, manifest: Manifest | FirstManifest, name: str) -> Buffer:
        if not isinstance(part := manifest.parts.get(name), StoredPart):
            raise CorruptError(f"its manifest does not list {name}")
        return await self.download(f"{folder}/{name}", part.size, part.pieces)


def hash_pieces(buffer: Buffer) -> list[str]:
    return [_hash(_read_piece(buffer, index)) for index in range(piece_count(buffer.size))]


def _read_piece(buffer: Buffer, index: int) -> bytes:
    return os.pread(buffer.fd, piece_size(buffer.size, index), index * PIECE_SIZE)


def _read_whole(uri: str, expected: TorchFile, filesystem: Any) -> Buffer:
    buffer, digest = Buffer(), xxhash.xxh3_128()
    try:
        with filesystem.open(uri, "rb") as file, OwnOffset(buffer.fd) as copy:
            while chunk := file.read(PIECE_SIZE):
                digest.update(chunk)
                copy.write(chunk)
    except FileNotFoundError:
        raise CorruptError(f"{_name(uri)} is missing") from None
    if digest.hexdigest() != expected.xxh3_128:
        raise CorruptError(f"{_name(uri)} does not match its checksum")
    return buffer


def _convert(file: Buffer) -> Buffer:
    try:
        packed = read_torch_file(file.fd)
    except Exception as error:
        raise CorruptError(f"torch cannot read a part of it: {error}") from None
    layout.Target((buffer := Buffer().resize(packed.size)).fd).write(packed)
    return buffer


def _hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _name(uri: str) -> str:
    return uri.rpartition("/")[2]
