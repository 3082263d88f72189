"""Tells whether another node is alive, over one idle TCP connection to its beacon.

A store cannot do this as fast. When a process dies its kernel closes the connection at once, so
only a node that goes silent has to be timed out.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ...config import Timeouts
from ...system import listen, start_thread
from ..protocol.messages import Node

SECOND_OPINION_TIMEOUT = 0.3
"""A closed connection is tried once more, in case a firewall and not the node closed it."""


class Heartbeats:
    """This node's beacon and its watches on other beacons. Callbacks run on its own thread."""

    def __init__(self, node_id: str, bind_host: str, timeouts: Timeouts) -> None:
        self._greeting = node_id.encode()
        self._timeouts = timeouts
        self._listener = listen(bind_host)
        self.port: int = self._listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = start_thread("liveness", self._run)

    def watch(
        self,
        node: Node,
        on_lost: Callable[[], object],
        on_alive: Callable[[], object] = lambda: None,
        *,
        suspect: bool = False,
        ignore_silence: bool = False,
    ) -> Future[None]:
        """Calls `on_lost` once, unless cancelled. A suspect gets less time to give its first answer."""

        async def watch() -> None:
            has_died = await self._await_loss(
                node, on_alive, self._timeouts.heartbeat if suspect else self._timeouts.silence
            )
            if (has_died or not ignore_silence) and not self._closing.is_set():
                on_lost()

        with self._lock:
            return Future() if self._is_closed else asyncio.run_coroutine_threadsafe(watch(), self._loop)

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._loop.call_soon_threadsafe(self._closing.set)
            self._is_closed = True
        self._thread.join(self._timeouts.close)

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._shine, sock=self._listener, backlog=4096)
        await self._closing.wait()
        server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)

    async def _shine(self, _: asyncio.StreamReader, watcher: asyncio.StreamWriter) -> None:
        """Never reads, so a stray client can send what it likes."""
        with contextlib.closing(watcher), contextlib.suppress(OSError, asyncio.CancelledError):
            watcher.write(self._greeting)
            while True:
                await watcher.drain()
                await asyncio.sleep(self._timeouts.keep_alive_interval / 2)
                watcher.write(b".")

    async def _await_loss(self, node: Node, on_alive: Callable[[], object], patience: float) -> bool:
        """Tells whether the node has died, rather than gone silent."""
        has_hung_up = False
        try:
            while True:
                reader, writer = await asyncio.wait_for(
                    asyncio.open_connection(node.host, node.heartbeat_port), patience
                )
                with contextlib.closing(writer):
                    if await asyncio.wait_for(reader.readexactly(len(node.id)), patience) != node.id.encode():
                        return True
                    has_hung_up = False
                    on_alive()
                    await self._follow(reader)
                has_hung_up, patience = True, SECOND_OPINION_TIMEOUT
        except (ConnectionError, EOFError):
            return True
        except (OSError, asyncio.TimeoutError):
            return has_hung_up

    async def _follow(self, reader: asyncio.StreamReader) -> None:
        """Returns when the connection closes, and raises when it goes silent."""
        # Misses are counted rather than timed, so that a watcher that was frozen itself blames nobody.
        misses = 0
        while misses < self._timeouts.keep_alive_attempts:
            try:
                if not await asyncio.wait_for(reader.read(1024), self._timeouts.keep_alive_interval):
                    return
                misses = 0
            except asyncio.TimeoutError:
                misses += 1
            except OSError:
                return
        raise asyncio.TimeoutError
