"""A server's end of a socket: JSON frames, descriptors on the same node, and checksummed bytes between nodes."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import xxhash

from ....system.memory import map_file
from ....system.threads import in_thread
from ...format.channel import LENGTH, Answer, close_all, frame
from ...format.messages import Request

T = TypeVar("T")

CONNECT_TIMEOUT = 10.0
PENDING_INTERVAL = 1.0
CHUNK = 1 << 20
"""Small enough to be hashed while it is still in the CPU's cache. Other connections get a turn after each."""
_WINDOW = 32 * CHUNK


async def until_ready(connection: socket.socket, writing: bool = False, timeout: float | None = None) -> None:
    loop, fd = asyncio.get_running_loop(), connection.fileno()
    woken: asyncio.Future[bool] = loop.create_future()

    def wake(is_ready: bool) -> None:
        if not woken.done():
            woken.set_result(is_ready)

    (loop.add_writer if writing else loop.add_reader)(fd, wake, True)
    alarm = None if timeout is None else loop.call_later(timeout, wake, False)
    try:
        if not await woken:
            raise TimeoutError("timed out")
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(fd)
        if alarm:
            alarm.cancel()


class Link:
    def __init__(self, connection: socket.socket, timeout: float | None = None) -> None:
        self.socket, self.timeout = connection, timeout
        """The time-out is for each read or write."""
        self.fds: list[int] = []
        """Those that came with the last frame. They are closed with the next, unless taken."""
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def open(cls, host: str, port: int, token: str, timeout: float) -> Link:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            found = await in_thread("resolve", socket.getaddrinfo, host, port, socket.AF_UNSPEC, socket.SOCK_STREAM)
        family, *_, address = min(found)  # Every listener takes IPv4 where the host has it.
        link = cls(socket.socket(family), timeout)
        try:
            link.socket.connect_ex(address)
            await until_ready(link.socket, writing=True, timeout=min(timeout, CONNECT_TIMEOUT))
            await link.write(token.encode())  # It raises if the connection was refused.
        except BaseException:
            link.close()
            raise
        return link

    async def ask(self, request: Request, answer_type: Any = None) -> Any:
        await self.send(request)
        return await self.await_answer(answer_type)

    async def await_answer(self, answer_type: Any = None) -> Any:
        while (answer := await self.receive(Answer)).is_pending:
            pass
        return answer.unwrap(answer_type)

    async def keep_waiting(self, work: Coroutine[Any, Any, T]) -> T:
        """Tells the asking side each second that its answer will come, and gives the work up if that side hangs up."""
        loop, task, fd = asyncio.get_running_loop(), asyncio.ensure_future(work), self.socket.fileno()
        loop.add_reader(fd, task.cancel)
        try:
            while not (await asyncio.wait([task], timeout=PENDING_INTERVAL))[0]:
                await self.send(Answer(is_pending=True))
            return task.result()
        finally:
            loop.remove_reader(fd)
            task.cancel()

    async def answer(self, value: object = None, fds: Sequence[int] = ()) -> None:
        await self.send({"value": value}, fds)

    async def send(self, message: object, fds: Sequence[int] = ()) -> None:
        data = frame(message)
        sent = await self._try(partial(socket.send_fds, self.socket, [data], fds), writing=True) if fds else 0
        await self.write(data[sent:])

    async def receive(self, message_type: Any) -> Any:
        close_all(self.fds)
        start, self.fds, _, _ = await self._try(partial(socket.recv_fds, self.socket, LENGTH.size, 1))
        (length,) = LENGTH.unpack(start + await self.read(LENGTH.size - len(start)))
        return msgspec.json.decode(await self.read(length), type=message_type)

    async def read(self, count: int) -> bytearray:
        await self._fill(memoryview(data := bytearray(count)))
        return data

    async def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            view = view[await self._try(partial(self.socket.send, view), writing=True) :]

    async def send_contents(self, fd: int, size: int) -> None:
        """Of a file. Parts go through `streams`."""
        digest = xxhash.xxh3_128()
        for offset in range(0, size, _WINDOW):
            window = map_file(fd, min(_WINDOW, size - offset), offset)
            for start in range(0, len(window), CHUNK):
                digest.update(chunk := window[start : start + CHUNK])
                await self.write(chunk)
                await asyncio.sleep(0)
        await self.write(digest.digest())

    async def receive_contents(self, fd: int, size: int) -> None:
        digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(size, CHUNK)))
        for start in range(0, size, CHUNK):
            await self._fill(chunk := buffer[: size - start])
            digest.update(chunk)
            os.pwrite(fd, chunk, start)  # Unlike a mapping, this needs no page to be cleared first.
            await asyncio.sleep(0)
        if await self.read(digest.digest_size) != digest.digest():
            raise ConnectionError("the bytes from a peer do not match their checksum")

    def close(self) -> None:
        close_all(self.fds)
        self.socket.close()

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _fill(self, view: memoryview) -> None:
        while view:
            if not (count := await self._try(partial(self.socket.recv_into, view))):
                raise ConnectionError("the connection closed")
            view = view[count:]

    async def _try(self, call: Callable[[], T], writing: bool = False) -> T:
        while True:
            try:
                return call()
            except BlockingIOError:
                pass
            await until_ready(self.socket, writing, self.timeout)
