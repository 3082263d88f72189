"""The files behind `elastic-agent://`, as a node's agent keeps them."""

from __future__ import annotations

import os
import time

import msgspec
import xxhash

from ..format.messages import CheckpointError, FetchFile, FileInfo, ListFiles
from .buffers import Buffer, require_memory
from .peers import Peer


class Files:
    """A file never changes once it is here: a new one takes its place."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[FileInfo, Buffer | None]] = {}

    def put(self, path: str, fd: int | None, round_number: int) -> None:
        size, contents = (None, None) if fd is None else (os.fstat(fd).st_size, Buffer(fd))
        stamp = round_number, time.time_ns()
        if path in self._files:
            last = self._files[path][0].stamp
            stamp = max(stamp, (last[0], last[1] + 1))
        self._files[path] = FileInfo(stamp, size), contents

    def get(self, path: str) -> tuple[FileInfo | None, Buffer | None]:
        return self._files.get(path, (None, None))

    def listing(self, prefix: str = "") -> dict[str, FileInfo]:
        return {path: info for path, (info, _) in self._files.items() if path.startswith(prefix)}

    def digest(self) -> str:
        listing = self.listing()
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(listing, order="sorted")) if listing else ""

    async def pull(self, peer: Peer) -> None:
        """Takes whatever the peer has a newer copy of."""
        with await peer.connect() as link:
            for path, listed in (await link.ask(ListFiles(), dict[str, FileInfo])).items():
                if not self._is_newer(path, listed):
                    continue
                info, contents = await link.ask(FetchFile(path), FileInfo | None), None
                if info is None:
                    raise CheckpointError("the peer is ending")
                if info.size is not None:
                    require_memory(info.size)
                    await link.receive_contents((contents := Buffer()).fd, info.size)
                if self._is_newer(path, info):
                    self._files[path] = info, contents

    def clear(self) -> None:
        self._files.clear()

    def _is_newer(self, path: str, info: FileInfo) -> bool:
        own, _ = self.get(path)
        return own is None or info.stamp > own.stamp
