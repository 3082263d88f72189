"""Which changes to files a standby may make beside training, and which it has to pause before."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from typing import Any

from .reads import Reads

_HARMLESS = re.compile(r"/dev/(null|zero|tty|stdout|stderr|pts/\d+|fd/[12])$|/proc/self/|.*/__pycache__(/|$)")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class FileGuard:
    """Its methods take whatever a program may pass for a file, and ignore descriptors and buffers."""

    def __init__(self, pause: Callable[[str], None]) -> None:
        self._pause = pause
        self.reads = Reads(lambda path: path.endswith((".lock", "/__pycache__")) or self._is_own(path))
        self._own: set[str] = set()
        self._lock_files: set[str] = set()
        self._locks: dict[int, int] = {}
        """The descriptors on which it has asked for a lock, with their inodes."""

    def read(self, file: Any, folder_fd: int | None = None) -> None:
        if path := _absolute(file, folder_fd):
            self.reads.note_file(path)

    def read_natively(self, file: Any) -> None:
        if _is_remote(file):
            self._pause(f"before it connects to {file}")
        elif path := _absolute(file):
            self.reads.note_tree(path)

    def list(self, folder: Any) -> None:
        if path := _absolute("." if folder is None else folder):
            self.reads.note_listing(path)

    def write(self, file: Any, folder_fd: int | None = None) -> None:
        path = _absolute(file, folder_fd)
        if path and not _HARMLESS.match(path) and not self._is_own(real := os.path.realpath(path)):
            self._pause(f"before it writes {file if _is_remote(file) else real}")

    def open(self, file: Any, flags: int) -> None:
        if not (path := _absolute(file)):
            return
        if not flags & _WRITES:
            self.reads.note_file(path)
        elif path.endswith(".lock") and not flags & os.O_EXCL:  # With that flag, the file itself would be the lock.
            self._lock_files.add(path)
        elif not os.path.isdir(path):  # That is how tempfile opens a file without a name.
            self.write(path)

    def change(self, file: Any, folder_fd: int | None = None) -> None:
        """Of its name or its attributes, which libraries also do to their lock files."""
        if _absolute(file, folder_fd) not in self._lock_files:
            self.write(file, folder_fd)

    def make_folder(self, folder: Any, folder_fd: int | None) -> None:
        if (path := _absolute(folder, folder_fd)) and os.path.isdir(path):
            self.reads.note_file(path)
        else:
            self.write(path)

    def make_temporary(self, file: Any) -> None:
        if (path := _absolute(file)) and not os.path.lexists(path):  # A file without a name is opened by its folder.
            self._own |= {os.path.normpath(path), os.path.realpath(path)}

    def lock(self, fd: int, operation: int) -> None:
        if operation & fcntl.LOCK_UN:
            self._locks.pop(fd, None)
        elif not self._is_own(_name_of(fd)):
            self._locks[fd] = os.fstat(fd).st_ino

    def give_up_locks(self) -> str | None:
        """Training must not wait for a lock whose holder has paused. It names one that was held."""
        held = None
        for fd, inode in list(self._locks.items()):
            with contextlib.suppress(OSError):  # Closing a file releases its lock.
                if os.fstat(fd).st_ino == inode:
                    held = _name_of(fd)
                    fcntl.flock(fd, fcntl.LOCK_UN)
                    fcntl.lockf(fd, fcntl.LOCK_UN)
        return held

    def remove_own(self) -> None:
        for path in list(self._own):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)

    def _is_own(self, path: str) -> bool:
        path = os.path.normpath(path)
        while path not in self._own:
            if not (path := path.rpartition("/")[0]):
                return False
        return True


def _is_remote(file: Any) -> bool:
    return isinstance(file, str) and "://" in file and not file.startswith("file://")


def _absolute(file: Any, folder_fd: int | None = None) -> str | None:
    if not isinstance(file, (str, bytes, os.PathLike)):
        return None
    path = os.fsdecode(file).removeprefix("file://")
    if os.path.isabs(path):
        return path
    return os.path.join(os.getcwd() if folder_fd is None or folder_fd < 0 else _name_of(folder_fd), path)


def _name_of(fd: int) -> str:
    return os.path.realpath(f"/proc/self/fd/{fd}")
