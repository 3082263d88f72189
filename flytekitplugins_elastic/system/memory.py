"""Memory and files with no path, as several packages use them."""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 22, 23, 25
_HUGE_PAGE, _COLLAPSE_STEP = 2 << 20, 16 << 20
_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p


def memory_file(name: str) -> int:
    """A file with no path, which is freed with its last descriptor and takes no room in /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(f"flyte-elastic-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def populate(spans: Iterable[tuple[int, int]]) -> None:
    """Gets the pages of new memory, given as addresses and sizes, in a few calls instead of a fault for each."""
    runs: list[list[int]] = []
    for address, size in sorted(span for span in spans if span[1]):
        start = address - address % mmap.PAGESIZE
        if runs and start <= runs[-1][1]:
            runs[-1][1] = address + size
        else:
            runs.append([start, address + size])
    for start, end in runs if sys.platform == "linux" else ():  # Before Linux 5.14 this fails, and does no harm.
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)


def map_file(fd: int, size: int, offset: int = 0) -> memoryview:
    """All at once, which is several times faster than a fault for each page. `MAP_POPULATE` would hold the GIL."""
    _advise(memory := map_lazily(fd, size, offset), _MADV_POPULATE_READ)
    return memory


def map_lazily(fd: int, size: int, offset: int = 0) -> memoryview:
    """At an address where the file's huge pages can be mapped whole, which `mmap` would not pick by itself."""
    if offset + size > os.fstat(fd).st_size:
        raise ValueError(f"the file ends before byte {offset + size}")
    room = memoryview(mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE))
    memory = room[(offset - _address_of(room)) % _HUGE_PAGE :][:size]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(address := _address_of(memory), size, access, flags, fd, offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def use_huge_pages(fd: int, offset: int, size: int) -> None:
    """Allocates the huge pages that lie within that part of a memory file, and keeps what it holds.

    They cost less than small ones to fill, and next to nothing to map. Before Linux 6.1, or with no huge page to be
    had, this does no harm.
    """
    start, end = offset + -offset % _HUGE_PAGE, (offset + size) // _HUGE_PAGE * _HUGE_PAGE
    for piece in range(start, end, _COLLAPSE_STEP):
        memory = map_lazily(fd, min(_COLLAPSE_STEP, end - piece), piece)
        for page in range(0, len(memory), _HUGE_PAGE):  # The kernel passes over one that is all hole.
            _advise(memory[page : page + 1], _MADV_POPULATE_READ)
        _advise(memory, _MADV_COLLAPSE)


def _advise(memory: memoryview, advice: int) -> None:
    if sys.platform == "linux":
        _libc.madvise(ctypes.c_void_p(_address_of(memory)), ctypes.c_size_t(len(memory)), advice)


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _mappings() -> list[tuple[range, bytes, bytes]]:
    """Each one's addresses, permissions and name. psutil would read their statistics too, which takes far longer."""
    found = []
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for span, permissions, _, _, _, *name in map(bytes.split, maps.readlines()):
            found.append((range(*(int(address, 16) for address in span.split(b"-"))), permissions, b" ".join(name)))
    return found


def privately_mapped_files() -> list[range]:
    return [span for span, permissions, name in _mappings() if permissions.endswith(b"p") and name.startswith(b"/")]


def move_heap_to_huge_pages(should_stop: Callable[[], bool]) -> bool:
    """Tells whether it finished. A fork then copies one page table entry for each 512, and its exit frees as few."""
    for span, permissions, name in _mappings():
        if permissions == b"rw-p" and name in (b"", b"[heap]"):
            for piece in range(span.start + -span.start % _HUGE_PAGE, span.stop - _HUGE_PAGE + 1, _COLLAPSE_STEP):
                if should_stop():
                    return False
                # Before Linux 6.1, or with no huge page to be had, this fails and does no harm.
                size = min(_COLLAPSE_STEP, span.stop - piece)
                _libc.madvise(ctypes.c_void_p(piece), ctypes.c_size_t(size), _MADV_COLLAPSE)
    return True


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


def is_same_memory(address: int, other: int, size: int) -> bool:
    return not _libc.memcmp(ctypes.c_void_p(address), ctypes.c_void_p(other), ctypes.c_size_t(size))


def read_into(fd: int, offset: int, unfilled: memoryview) -> None:
    while unfilled:
        if not (count := os.preadv(fd, [unfilled[: 1 << 30]], offset)):
            raise EOFError(f"the file ends {len(unfilled)} bytes early")
        unfilled, offset = unfilled[count:], offset + count


def read_all(fd: int) -> bytes:
    """Reads a small file without moving the offset that other processes share."""
    return os.pread(fd, os.fstat(fd).st_size, 0)


class OwnOffset(io.RawIOBase):
    """Reads and writes a descriptor that other processes hold too, and whose offset they would share."""

    def __init__(self, fd: int, owns_fd: bool = False) -> None:
        self.fd, self._owns_fd, self._offset = fd, owns_fd, 0

    def close(self) -> None:
        if self._owns_fd and not self.closed:
            os.close(self.fd)
        super().close()

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self.fd, [memoryview(buffer)[: 1 << 30]], self._offset)
        self._offset += count
        return count

    def write(self, data: Any) -> int:
        count = os.pwrite(self.fd, memoryview(data)[: 1 << 30], self._offset)
        self._offset += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, os.fstat(self.fd).st_size)[whence]
        return self._offset
