"""What a standby has seen of the file system, to be checked again when it is promoted."""

from __future__ import annotations

import os
import stat
import sysconfig
from collections.abc import Callable

_NOT_DATA = ("/proc/", "/sys/", "/dev/pts/", "/dev/fd/", sysconfig.get_path("stdlib"))
_stat, _list = os.stat, os.listdir

Stamp = tuple[int, ...] | None


def is_installed(path: str) -> bool:
    return path.startswith(_NOT_DATA) or "/site-packages" in path or "/dist-packages" in path


class Reads:
    """Each is noted just before it happens, so a change in between makes it stale, and none goes unseen."""

    def __init__(self, is_ignored: Callable[[str], bool]) -> None:
        self._is_ignored = is_ignored
        self._files: dict[str, Stamp] = {}
        self._folders: dict[str, set[str] | None] = {}

    def note_file(self, path: str) -> None:
        if path not in self._files and not is_installed(path) and not self._is_ignored(path):
            self._files[path] = _stamp(path)

    def note_listing(self, path: str) -> None:
        if path not in self._folders and not is_installed(path) and not self._is_ignored(path):
            self._folders[path] = self._names(path)

    def note_tree(self, path: str) -> None:
        """For native code, which may read a folder as one data set."""
        self.note_file(path)
        for folder, _, names in os.walk(path):
            self.note_listing(folder)
            for name in names:
                self.note_file(os.path.join(folder, name))

    def first_stale(self) -> str | None:
        for path, stamp in list(self._files.items()):
            if _stamp(path) != stamp:
                return f"{path} has changed since it was read"
        for path, names in list(self._folders.items()):
            if self._names(path) != names:
                return f"{path} has changed since it was listed"
        return None

    def _names(self, path: str) -> set[str] | None:
        try:
            return {name for name in _list(path) if not self._is_ignored(os.path.join(path, name))}
        except (OSError, ValueError):
            return None


def _stamp(path: str) -> Stamp:
    try:
        status = _stat(path)
        if not stat.S_ISREG(status.st_mode):  # A folder's time changes with each file that training adds.
            return (stat.S_IFMT(status.st_mode), status.st_ino if stat.S_ISDIR(status.st_mode) else 0)
        fd = os.open(path, os.O_RDONLY)  # NFS answers from its cache, but for a file that has just been opened.
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(fd)
    finally:
        os.close(fd)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
