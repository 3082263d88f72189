"""Moves the bytes of a part over several connections, each with a thread at either end.

The receiver asks for one span after another. The sender answers each with its bytes and their checksum.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

import xxhash

from ....system.log import logger
from ....system.memory import map_file, use_huge_pages
from ....system.threads import in_thread, loop_caller, together
from ...format.messages import ByteSpan
from ..memory.buffer import Buffer
from .link import CHUNK, Link

MOST_STREAMS = 4
"""One connection gets neither all of a fast link, nor more than one core at each end."""
BYTES_FOR_A_STREAM = 16 << 20
STREAM_TIMEOUT = 30
BLOCK = 64 << 10
"""The least that is moved."""
_BLOCKS_IN_A_SPAN = 64

_REQUEST = struct.Struct("<BQQ")
END = bytes(_REQUEST.size)
"""After it, the connection carries messages again."""
_UNWANTED, _WANTED, _COMING, _HERE = b".", b"w", b"c", b"H"

Dial = Callable[[], AbstractAsyncContextManager[Link]]
"""Opens one more connection, at whose other end `serve` runs."""


async def serve(link: Link, files: Sequence[Buffer], is_intact: Callable[[], bool]) -> None:
    """`is_intact` is called on another thread, after each span."""
    sizes = [file.size for file in files]

    def send(connection: socket.socket) -> None:
        while (request := _read(connection, _REQUEST.size)) != END:
            file, offset, size = _REQUEST.unpack(request)
            if file >= len(files) or offset % BLOCK or not offset < offset + size <= sizes[file]:
                raise ConnectionError("a peer asks for bytes that the part does not have")
            fd, end = files[file].fd, offset + size
            digest = xxhash.xxh3_128_digest(map_file(fd, size, offset))
            while offset < end:  # The kernel reads the pages later, and any write until then fails the checksum.
                offset += os.sendfile(connection.fileno(), fd, offset, end - offset)
            if not is_intact():
                raise ConnectionAbortedError("a later save has outdated what was being sent")
            connection.sendall(digest)

    await _on_a_thread(link, send)


class BlockFetcher:
    """Fills the files of a part with the blocks that are asked for. Once it has failed, it writes nothing more."""

    def __init__(self, files: Sequence[Buffer], dial: Dial, complete: Sequence[Buffer], retries: int) -> None:
        """Those of the files that are `complete` are left alone. A retry starts on new connections."""
        self._files, self._dial, self._retries = files, dial, retries
        self._blocks = [bytearray(_HERE if f in complete else _UNWANTED) * math.ceil(f.size / BLOCK) for f in files]
        self._next = 0, 0
        """The file and the block from which the streams go on."""
        self._lock, self._progress = threading.Lock(), asyncio.Event()
        self._is_running = False
        self._failure: str | None = None

    def missing(self) -> list[ByteSpan]:
        with self._lock:
            return [
                ByteSpan(file, BLOCK * gap.start(), BLOCK * (gap.end() - gap.start()))
                for file, blocks in enumerate(self._blocks)
                for gap in re.finditer(b"[^%b]+" % _HERE, blocks)
            ]

    async def fetch(self, spans: Sequence[ByteSpan], link: Link | None = None) -> None:
        """Returns once these have come and passed their checksums. They go before others that are on their way.

        The caller that finds the streams idle runs them, starting with `link`, until nothing more is wanted.
        """
        ranges = [(file, offset // BLOCK, math.ceil((offset + size) / BLOCK)) for file, offset, size in spans if size]
        with self._lock:
            for file, start, end in ranges:
                self._blocks[file][start:end] = self._blocks[file][start:end].replace(_UNWANTED, _WANTED)
        while ranges := [(file, a, b) for file, a, b in ranges if self._blocks[file][a:b].strip(_HERE)]:
            if self._failure:
                raise ConnectionError(self._failure)
            self._next = ranges[0][:2]
            await (self._progress.wait() if self._is_running else self._run(link))
            link = None

    async def _run(self, link: Link | None) -> None:
        async def stream(given: Link | None) -> None:
            async with contextlib.nullcontext(given) if given else self._dial() as own:
                await _on_a_thread(own, partial(self._receive, announce))

        announce = partial(loop_caller(), self._announce)
        wanted = BLOCK * sum(blocks.count(_WANTED) for blocks in self._blocks)
        self._is_running = True
        try:
            await together(map(stream, [link, *[None] * min(MOST_STREAMS - 1, wanted // BYTES_FOR_A_STREAM)]))
        except BaseException as error:
            if not (self._retries and isinstance(error, OSError)):
                self._failure = str(error) or "the transfer was given up"
                raise
            logger.info("asking a peer again for part of a checkpoint: %s", error)
            self._retries, self._blocks = self._retries - 1, [each.replace(_COMING, _WANTED) for each in self._blocks]
        finally:
            self._is_running = False
            self._announce()

    def _announce(self) -> None:
        self._progress.set()
        self._progress.clear()

    def _receive(self, announce: Callable[[], None], connection: socket.socket) -> None:
        while taken := self._take():
            number, start, end = taken
            file, offset, digest = self._files[number], start * BLOCK, xxhash.xxh3_128()
            size = min(end * BLOCK, file.size) - offset
            connection.sendall(_REQUEST.pack(number, offset, size))
            if not file.is_allocated:
                use_huge_pages(file.fd, offset, size)
            for chunk in _chunks(file, offset, size):
                _fill(connection, chunk)
                digest.update(chunk)
            if _read(connection, digest.digest_size) != digest.digest():
                raise ConnectionError("the bytes from a peer do not match their checksum")
            with self._lock:
                self._blocks[number][start:end] = _HERE * (end - start)
            announce()

    def _take(self) -> tuple[int, int, int] | None:
        with self._lock:
            for file, first in (self._next, *((file, 0) for file in range(len(self._files)))):
                blocks = self._blocks[file]
                if (start := blocks.find(_WANTED, first)) >= 0:
                    # Spans end at whole multiples, so that no two share a huge page.
                    span = blocks[start : start - start % _BLOCKS_IN_A_SPAN + _BLOCKS_IN_A_SPAN]
                    end = start + len(span) - len(span.lstrip(_WANTED))
                    blocks[start:end] = _COMING * (end - start)
                    return file, start, end
        return None


async def _on_a_thread(link: Link, move: Callable[[socket.socket], None]) -> None:
    """Even if this is cancelled, the thread is done with the memory by the time that it ends."""
    connection, is_moving = link.socket, threading.Lock()

    def run() -> None:
        with is_moving:
            # Unlike with Python's own time-out, the kernel then moves a whole chunk in one call.
            connection.setblocking(True)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", STREAM_TIMEOUT, 0))
            try:
                move(connection)
            except BlockingIOError:
                raise TimeoutError("timed out") from None
            finally:
                connection.setblocking(False)

    try:
        await in_thread("stream", run)
    except BaseException:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        with is_moving:
            raise


def _chunks(file: Buffer, offset: int, size: int) -> Iterator[memoryview]:
    memory = map_file(file.fd, size, offset)
    return (memory[start : start + CHUNK] for start in range(0, size, CHUNK))


def _read(connection: socket.socket, count: int) -> bytearray:
    _fill(connection, memoryview(data := bytearray(count)))
    return data


def _fill(connection: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the connection closed")
        view = view[count:]
