"""`elastic-agent://`: the agent's memory as an fsspec filesystem, for libraries that save to a path."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import posixpath
import sys
import time
import weakref
from datetime import datetime, timezone
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from ...system.log import logger
from ...system.memory import OwnOffset, memory_file
from ..format.messages import CheckpointError, DeleteFile, FileInfo, ListFiles, NoteDrafts, OpenFile, PutFile
from ..server.memory.buffer import require_memory
from .connection import current_client
from .unwinding import is_unwinding

_MEMORY_CHECK_STEP = 16 << 20
_drafts: weakref.WeakKeyDictionary[_Draft, float] = weakref.WeakKeyDictionary()
"""When each was opened."""


class AgentFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The server knows files alone. A folder exists while a path runs through it, and `mkdir` puts `folder/`."""

    protocol = "elastic-agent"
    root_marker = "/"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        # pathlib turns "://" into ":/".
        return posixpath.normpath("/" + stringify_path(path).removeprefix(f"{cls.protocol}:").lstrip("/"))

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        info = self.info(path)
        children = {info["name"]: info} if info["type"] == "file" else {}
        folder = info["name"].rstrip("/") + "/"
        for name, file in sorted(_listing(folder).items()):
            child, slash, _ = name.removeprefix(folder).partition("/")
            if child:
                children[folder + child] = _describe(folder + child, None if slash else file)
        return list(children.values()) if detail else list(children)

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        found = _listing(path)
        if path not in found and path != "/" and not any(name.startswith(f"{path}/") for name in found):
            raise _error(errno.ENOENT, path)
        return _describe(path, found.get(path))

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path).get("mtime", 0), timezone.utc)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        path = self._strip_protocol(path)
        if not self.exists(path):
            with io.FileIO(memory_file("folder")) as empty:
                _put(f"{path}/", empty.fileno())
        elif not exist_ok or self.isfile(path):
            raise _error(errno.EEXIST, path)

    def rmdir(self, path: str) -> None:
        if self.ls(path):
            raise _error(errno.ENOTEMPTY, path)
        _delete(f"{self._strip_protocol(path)}/")

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: int | None = None) -> None:
        for each in reversed(self.expand_path(path, recursive=recursive, maxdepth=maxdepth)):
            if self.isfile(each):
                self.rm_file(each)
            elif self.exists(each) and (not recursive or not self.ls(each)):
                self.rmdir(each)

    def rm_file(self, path: str) -> None:
        _delete(self._file(path))

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if self.isdir(path1):
            return self.makedirs(path2, exist_ok=True)
        with self._read(path1) as source:  # Files never change, so two names can share one.
            _put(self._strip_protocol(path2), source.fd)

    def _open(
        self, path: str, mode: str = "rb", block_size: int | None = None, autocommit: bool = True, **_: Any
    ) -> Any:
        path = self._strip_protocol(path)
        if mode == "rb":
            return io.BufferedReader(self._read(path))
        if mode not in ("wb", "ab", "xb", "w+b", "wb+"):
            raise ValueError(f"elastic-agent:// files cannot be opened with mode {mode!r}: use r, w, a or x.")
        if self.isdir(path) or (mode == "xb" and self.exists(path)):
            raise _error(errno.EISDIR if self.isdir(path) else errno.EEXIST, path)
        draft = _Draft(path, autocommit)
        if mode == "ab" and self.exists(path):
            draft.write(self.cat_file(path))
        return draft

    def _file(self, path: str) -> str:
        info = self.info(path)
        if info["type"] != "file":
            raise _error(errno.EISDIR, path)
        return str(info["name"])

    def _read(self, path: str) -> OwnOffset:
        with current_client().conversation() as server:
            server.ask(OpenFile(self._strip_protocol(path)))
            if server.fds:
                return OwnOffset(server.fds.pop(), owns_fd=True)
        raise _error(errno.EISDIR if self.isdir(path) else errno.ENOENT, path)


class _Draft(io.BufferedRandom):
    """A file that nobody else sees until it is closed."""

    def __init__(self, path: str, autocommit: bool) -> None:
        self._fd: int | None = memory_file("file")
        super().__init__(io.FileIO(self._fd, "r+", closefd=False))
        self.path, self._autocommit = path, autocommit
        self._allowance = 0
        self._error_at_open = sys.exc_info()[1]
        _drafts[self] = time.monotonic()
        _note_drafts()

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        if size > self._allowance:
            require_memory(size + _MEMORY_CHECK_STEP)
            self._allowance = size + _MEMORY_CHECK_STEP
        self._allowance -= size
        return super().write(data)

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        # `with` and `finally` close a file on an exception too, and half a checkpoint must not replace a whole one.
        if (error := sys.exc_info()[1]) is not None and error is not self._error_at_open and is_unwinding(error):
            logger.warning("elastic-agent:/%s is not written, since %s cut it short", self.path, type(error).__name__)
            self.discard()
        elif self._autocommit:
            self.commit()

    def commit(self) -> None:
        if self._fd is not None:
            super().close()
            try:
                _put(self.path, self._fd)
            finally:
                self.discard()

    def discard(self) -> None:
        self._free()
        if _drafts.pop(self, None) is not None:
            _note_drafts()

    def __del__(self) -> None:
        if not self.closed:
            logger.warning("elastic-agent:/%s is not written, since it was never closed", self.path)
        with contextlib.suppress(OSError):
            self._free()

    def _free(self) -> None:
        super().close()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def _note_drafts() -> None:
    with current_client().conversation() as server:
        server.send(NoteDrafts(os.getpid(), max(_drafts.values(), default=None)))


def _listing(prefix: str) -> dict[str, FileInfo]:
    files: dict[str, FileInfo] = current_client().ask(ListFiles(prefix), dict[str, FileInfo])
    return files


def _put(path: str, fd: int) -> None:
    try:
        with current_client().conversation() as server:
            server.ask(PutFile(path), fds=[fd])
    except CheckpointError as error:
        raise OSError(f"Cannot write elastic-agent:/{path}. {error}") from None


def _delete(path: str) -> None:
    current_client().ask(DeleteFile(path))


def _describe(path: str, file: FileInfo | None) -> dict[str, Any]:
    if file is None:
        return {"name": path, "type": "directory", "size": 0}
    return {"name": path, "type": "file", "size": file.size, "mtime": file.stamp[1] / 1e9}


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
