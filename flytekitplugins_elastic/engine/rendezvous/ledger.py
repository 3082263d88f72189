"""The ledger of the c10d store's hosts, as a folder of the blob store: `N.json` is entry N, and is never changed."""

from __future__ import annotations

import contextlib
import re
from functools import cached_property
from typing import Any

import msgspec

from ...checkpoint.format.location import BlobLocation, write_whole
from ..protocol.election import Entry, Read


class Ledger:
    """Its methods block, and any thread may call them."""

    def __init__(self, location: BlobLocation) -> None:
        self.folder, self._location = location.folder, location

    def read(self, request: Read) -> Entry | None:
        if request.proposal is None:
            return self.newest(request.known)
        path = self._path(request.proposal.index)
        try:
            write_whole(self._filesystem, path, msgspec.json.encode(request.proposal), exclusive=True)
        except Exception:
            # Stores differ in how they say that another node was first.
            if not self._filesystem.exists(path):
                raise
        return self.newest(request.proposal)

    def newest(self, known: Entry | None) -> Entry | None:
        """`known` is read again too, for a store that ignores the condition and lets the later of two writers win."""
        newest, index = None, known.index if known else self._last_index()
        with contextlib.suppress(FileNotFoundError):
            while True:
                newest, index = msgspec.json.decode(self._filesystem.cat_file(self._path(index)), type=Entry), index + 1
        return newest or known

    @cached_property
    def _filesystem(self) -> Any:
        return self._location.filesystem(self.folder)

    def _path(self, index: int) -> str:
        return f"{self.folder}/{index}.json"

    def _last_index(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            names = (re.search(r"/(\d+)\.json$", path) for path in self._filesystem.ls(self.folder, detail=False))
            return max((int(name[1]) for name in names if name), default=0)
        return 0
