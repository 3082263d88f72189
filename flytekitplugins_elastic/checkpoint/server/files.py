"""The files behind `elastic-agent://`, as a node's agent keeps them."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Mapping

import msgspec
import xxhash

from ..format.messages import CheckpointError, FileInfo
from .memory.buffer import Buffer, require_memory
from .peers.link import Link
from .peers.messages import FetchFile, FileStock

Index = dict[str, FileInfo]


def up_to_date(stocks: Mapping[int, FileStock]) -> dict[int, FileStock]:
    """The nodes that have the newest files between them. None, if a writer has been lost together with its keeper."""
    generation = max((stock.generation for stock in stocks.values()), default=0)
    newest = {node: stock for node, stock in stocks.items() if generation and stock.generation == generation}
    left = {stock.member for stock in newest.values()}
    is_whole = all(left.intersection(pair) for stock in newest.values() for pair in stock.keepers.items())
    return newest if is_whole else {}


class Files:
    """A file never changes once it is here: a new one takes its place."""

    def __init__(self) -> None:
        self._infos: Index = {}
        self._contents: dict[str, Buffer] = {}
        self.begin_round(0, 0)

    def begin_round(self, generation: int, member: int) -> None:
        """Once the node has all the files that the round starts with."""
        self.generation, self._member = generation, member
        self.keepers: dict[int, int] = {}

    def stock(self) -> FileStock:
        return FileStock(self.digest(), self.generation, self._member, dict(self.keepers))

    def snapshot(self) -> Files:
        """It keeps the contents of this moment, whatever is written later."""
        copy = Files()
        copy._infos, copy._contents = dict(self._infos), dict(self._contents)
        return copy

    def put(self, path: str, fd: int | None, elsewhere: FileInfo | None) -> FileInfo:
        """Without a descriptor, it deletes. `elsewhere` is from a node whose clock may be ahead."""
        contents, stamp = None if fd is None else Buffer(fd), (self.generation, time.time_ns())
        if contents:
            contents.size = os.fstat(contents.fd).st_size
        for last in filter(None, (self._infos.get(path), elsewhere)):
            stamp = max(stamp, (last.stamp[0], last.stamp[1] + 1))
        self.take(path, info := FileInfo(stamp, contents.size if contents else None), contents)
        return info

    def take(self, path: str, info: FileInfo, contents: Buffer | None = None) -> None:
        if path in self._infos and info.stamp < self._infos[path].stamp:
            return
        if contents and path not in self._contents and len(self._contents) >= (most := _most_files()):
            raise CheckpointError(
                f"A node keeps at most {most} files, since each takes a descriptor: delete some, or raise `ulimit -n`."
            )
        self._infos[path] = info
        self._contents.pop(path, None)
        if contents:
            self._contents[path] = contents

    def cache(self, path: str, stored: FileInfo, contents: Buffer) -> None:
        with contextlib.suppress(CheckpointError):  # With no room for it, it is read again next time.
            self.take(path, FileInfo(stored.stamp, stored.size), contents)

    def get(self, path: str) -> tuple[FileInfo | None, Buffer | None]:
        return self._infos.get(path), self._contents.get(path)

    def listing(self, prefix: str = "") -> Index:
        return {path: info for path, info in self._infos.items() if path.startswith(prefix)}

    def digest(self) -> str:
        stamps = {path: info.stamp for path, info in self._infos.items()}
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(stamps, order="sorted")) if stamps else ""

    def adopt(self, stored: Mapping[str, FileInfo]) -> None:
        """Their contents stay in the blob store until they are opened."""
        for path, info in stored.items():
            if self._is_newer(path, info):
                self.take(path, info)

    def forget(self, deletions: Index) -> None:
        for path, info in deletions.items():
            if self._infos.get(path) == info:
                del self._infos[path]

    async def pull(self, link: Link, listing: Index) -> None:
        """Takes those that the peer has a newer copy of, from the newest."""
        for path in sorted(listing, key=lambda path: listing[path].stamp, reverse=True):
            if not self._is_newer(path, listing[path]):
                continue
            info, contents = listing[path], None
            if info.size is not None and (info := await link.ask(FetchFile(path), FileInfo | None)) is None:
                continue  # It has been deleted and forgotten since.
            if info.size is not None and not info.stored:
                require_memory(info.size)
                await link.receive_contents((contents := Buffer()).fd, info.size)
                contents.size = info.size
            self.take(path, info, contents)

    def clear(self) -> None:
        self._infos.clear()
        self._contents.clear()
        self.begin_round(0, 0)

    def _is_newer(self, path: str, info: FileInfo) -> bool:
        return path not in self._infos or info.stamp > self._infos[path].stamp


def _most_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4
