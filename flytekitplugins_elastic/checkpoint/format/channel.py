"""Requests and answers over a socket, as JSON frames with descriptors, and a worker's end of such a socket."""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from ...progress import keep_alive
from .messages import CheckpointError, Request, StoreOutageError

LENGTH = struct.Struct("<I")


class Answer(msgspec.Struct):
    value: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    may_pass: bool = False
    """The error is an outage of the blob store."""
    is_pending: bool = False
    """Only says that the server is still at work. The answer follows."""

    def unwrap(self, answer_type: Any) -> Any:
        if self.error is not None:
            raise (StoreOutageError if self.may_pass else CheckpointError)(self.error)
        return msgspec.json.decode(self.value, type=answer_type)


def frame(message: object) -> bytes:
    data = msgspec.json.encode(message)
    return LENGTH.pack(len(data)) + data


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class Channel:
    """It blocks, and talks only to the server of its own node."""

    def __init__(self, address: str, token: str) -> None:
        self.fds: list[int] = []
        """Those that came with the last answer. They are closed with the next, unless taken."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(address)
        self._socket.sendall(token.encode())

    def ask(self, request: Request, answer_type: Any = None, fds: Sequence[int] = ()) -> Any:
        self.send(request, fds)
        return self.await_answer(answer_type)

    def send(self, request: Request, fds: Sequence[int] = ()) -> None:
        data = frame(request)
        sent = socket.send_fds(self._socket, [data], fds) if fds else 0
        if sent < len(data):
            self._socket.sendall(data[sent:])

    def await_answer(self, answer_type: Any = None) -> Any:
        while (answer := self._receive()).is_pending:
            keep_alive()
        return answer.unwrap(answer_type)

    def close(self) -> None:
        close_all(self.fds)
        self._socket.close()

    def _receive(self) -> Answer:
        close_all(self.fds)
        start, self.fds, flags, _ = socket.recv_fds(self._socket, LENGTH.size, 2)
        if flags & socket.MSG_CTRUNC:  # The kernel has dropped the descriptor.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        (length,) = LENGTH.unpack(start + self._read(LENGTH.size - len(start)))
        return msgspec.json.decode(self._read(length), type=Answer)

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise ConnectionError("the connection closed")
            data += more
        return data
