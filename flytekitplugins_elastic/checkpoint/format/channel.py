"""Requests and answers over a socket: JSON frames, descriptors on the same node, checksummed bytes between nodes."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import xxhash

from ...system import start_thread
from .layout import map_file
from .messages import CheckpointError, Request

GREETING_TIMEOUT = 10
_LENGTH = struct.Struct("<I")
_CHUNK = 1 << 20
"""Small enough to be hashed while it is still in the CPU's cache."""


class _Answer(msgspec.Struct):
    value: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.fds: list[int] = []
        """Those that came with the last frame. They are closed with the next, unless taken."""
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def open(cls, address: str | tuple[str, int], token: str, timeout: float | None) -> Channel:
        if isinstance(address, str):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(address)
        else:
            connection = socket.create_connection(address, min(timeout or GREETING_TIMEOUT, GREETING_TIMEOUT))
        connection.settimeout(timeout)
        connection.sendall(token.encode())
        return cls(connection)

    def ask(self, request: Request, answer_type: Any = None, fds: Sequence[int] = ()) -> Any:
        self.send(request, fds)
        return self.await_answer(answer_type)

    def await_answer(self, answer_type: Any = None) -> Any:
        answer = self.receive(_Answer)
        if answer.error is not None:
            raise CheckpointError(answer.error)
        return msgspec.json.decode(answer.value, type=answer_type)

    def answer(self, value: object = None, fds: Sequence[int] = ()) -> None:
        self.send({"value": value}, fds)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        data = msgspec.json.encode(message)
        frame = _LENGTH.pack(len(data)) + data
        sent = socket.send_fds(self.socket, [frame], fds) if fds else 0
        if sent < len(frame):
            self.socket.sendall(frame[sent:])

    def receive(self, message_type: Any) -> Any:
        self._close_fds()
        start, self.fds, _, _ = socket.recv_fds(self.socket, _LENGTH.size, 1)
        (length,) = _LENGTH.unpack(start + self.read(_LENGTH.size - len(start)))
        return msgspec.json.decode(self.read(length), type=message_type)

    def read(self, count: int) -> bytes:
        data = bytearray(count)
        self._fill(memoryview(data))
        return bytes(data)

    def send_contents(self, fd: int, size: int) -> None:
        digest = xxhash.xxh3_128()
        contents = memoryview(map_file(fd, size) if size else b"")
        for start in range(0, size, _CHUNK):
            digest.update(chunk := contents[start : start + _CHUNK])
            self.socket.sendall(chunk)
        self.socket.sendall(digest.digest())

    def receive_contents(self, fd: int, size: int) -> None:
        digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(size, _CHUNK)))
        for start in range(0, size, _CHUNK):
            self._fill(chunk := buffer[: size - start])
            digest.update(chunk)
            os.pwrite(fd, chunk, start)  # Unlike a mapping, this needs no page to be cleared first.
        if self.read(digest.digest_size) != digest.digest():
            raise ConnectionError("the bytes from a peer do not match their checksum")

    def close(self) -> None:
        self._close_fds()
        self.socket.close()

    def _fill(self, view: memoryview) -> None:
        while view:
            if not (count := self.socket.recv_into(view)):
                raise ConnectionError("the connection closed")
            view = view[count:]

    def _close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


class Server:
    """Gives each connection that knows the token a thread, and a handler of its own."""

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        request_type: Any,
        handler: Callable[[Channel], contextlib.AbstractContextManager[Callable[[Any], None]]],
    ) -> None:
        self._listener, self._token, self._request_type, self._handler = listener, token, request_type, handler
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._acceptor = start_thread("server", self._accept)

    def wait_until_idle(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in list(self._connections.values()):
            thread.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        for connection in (self._listener, *list(self._connections)):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(1)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionAbortedError):
                    start_thread("server-connection", self._serve, self._listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        self._connections[connection] = threading.current_thread()
        with contextlib.suppress(OSError, msgspec.DecodeError), connection, contextlib.ExitStack() as cleanup:
            cleanup.callback(self._connections.pop, connection)
            channel = cleanup.enter_context(contextlib.closing(Channel(connection)))
            connection.settimeout(GREETING_TIMEOUT)
            if not hmac.compare_digest(channel.read(len(self._token)), self._token.encode()):
                return
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            handle = cleanup.enter_context(self._handler(channel))
            while True:
                request = channel.receive(self._request_type)
                try:
                    handle(request)
                except CheckpointError as error:
                    channel.send(_Answer(error=str(error)))
