"""Accepts connections, and serves those that know the token."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import select
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from ....system.sockets import MAX_STRANGERS, STRANGER_TIMEOUT
from ....system.threads import start_task
from ...format.channel import Answer
from ...format.messages import CheckpointError, StoreOutageError
from .link import Link, until_ready

Handler = Callable[[Link], AbstractAsyncContextManager[Callable[[Any], Awaitable[None]]]]
"""Made for each connection."""

DRAIN_TIMEOUT = 10.0


class Listener:
    def __init__(self, listener: socket.socket | None, token: str, request_type: Any, handler: Handler) -> None:
        self._token, self._request_type, self._handler = token, request_type, handler
        self._sockets = [listener] if listener else []
        self._connections: dict[Link, asyncio.Task[None]] = {}
        self._strangers: dict[Link, asyncio.TimerHandle] = {}
        self._answering: set[Link] = set()
        if listener:
            listener.setblocking(False)
            start_task("checkpoint listener", self._accept(listener))

    def connect(self) -> Link:
        """A server asks itself as it asks any other."""
        near, far = socket.socketpair()
        near.sendall(self._token.encode())
        self._admit(Link(far))
        return Link(near)

    async def drain(self) -> None:
        """Handles the requests that have been sent, which their senders need not be alive for."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        while time.monotonic() < deadline:
            unread = select.poll()
            for connection in (*self._sockets, *(link.socket for link in self._connections.keys() - self._answering)):
                unread.register(connection, select.POLLIN)
            if not unread.poll(0):
                return
            await asyncio.sleep(0)

    def hang_up(self) -> None:
        for task in self._connections.values():
            task.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                await until_ready(listener)
                try:
                    link = Link(listener.accept()[0])
                except OSError:  # As when there is no descriptor left, for a moment.
                    await asyncio.sleep(0.05)
                    continue
                if len(self._strangers) >= MAX_STRANGERS:
                    self._connections[next(iter(self._strangers))].cancel()
                self._admit(link)

    def _admit(self, link: Link) -> None:
        task = self._connections[link] = start_task("checkpoint connection", self._serve(link))
        self._strangers[link] = asyncio.get_running_loop().call_later(STRANGER_TIMEOUT, task.cancel)
        task.add_done_callback(lambda _: self._forget(link))

    async def _serve(self, link: Link) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if not hmac.compare_digest(await link.read(len(self._token)), self._token.encode()):
                return
            self._strangers.pop(link).cancel()
            link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            async with self._handler(link) as handle:
                while True:
                    request = await link.receive(self._request_type)
                    self._answering.add(link)
                    try:
                        await handle(request)
                    except CheckpointError as error:
                        await link.send(Answer(error=str(error), may_pass=isinstance(error, StoreOutageError)))
                    self._answering.discard(link)
                    await asyncio.sleep(0)  # A worker that saves fast must not keep the others waiting.

    def _forget(self, link: Link) -> None:
        if alarm := self._strangers.pop(link, None):
            alarm.cancel()
        self._answering.discard(link)
        del self._connections[link]
        link.close()
