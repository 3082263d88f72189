"""Tells whether another node is alive, over one idle TCP connection to its heartbeat server.

A store cannot do this as fast. When a process dies its kernel closes the connection at once, so
only a node that goes silent has to be timed out.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...config import Timeouts
from ...system.log import logger
from ...system.sockets import listen
from ...system.threads import is_set_within, start_task
from ..protocol.election import QUIET
from ..protocol.messages import Node
from . import heartbeat_server

T = TypeVar("T")

SECOND_OPINION_TIMEOUT = 0.3
"""A closed connection is tried once more, in case a firewall and not the node closed it."""
MAX_SERVER_STARTS = 5


class HeartbeatServer:
    """The agent's hold on the process that answers for this node."""

    def __init__(self, node_id: str, bind_host: str, timeouts: Timeouts) -> None:
        self._arguments = node_id, str(timeouts.keep_alive_interval / 2)
        self._listener = listen(bind_host)  # Kept here too, so that the port outlives the process.
        self.port: int = self._listener.getsockname()[1]
        self._start()
        self._task = start_task("heartbeat server", self._supervise())

    def close(self) -> None:
        self._task.cancel()
        self._listener.close()
        self._stop()

    def _start(self) -> None:
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        with theirs:
            fds = self._listener.fileno(), theirs.fileno()
            command = [sys.executable, "-I", "-S", heartbeat_server.__file__, *map(str, fds), *self._arguments]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, start_new_session=True)

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._line.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._line)
            self._line.close()

    async def _supervise(self) -> None:
        for start in range(1, MAX_SERVER_STARTS + 1):
            ended = asyncio.Event()
            asyncio.get_running_loop().add_reader(self._line, ended.set)
            while not await is_set_within(ended, heartbeat_server.AGENT_TIMEOUT / 20):
                with contextlib.suppress(OSError):
                    self._line.send(b".")
            self._stop()
            if start < MAX_SERVER_STARTS:
                self._start()
                logger.warning("the heartbeat server ended, and was started again")
        raise RuntimeError(f"the heartbeat server has ended {MAX_SERVER_STARTS} times")


async def await_loss(
    node: Node,
    timeouts: Timeouts,
    suspect: bool = False,
    on_alive: Callable[[], object] = lambda: None,
    on_quiet: Callable[[], object] = lambda: None,
) -> bool:
    """Tells whether the node has died, rather than gone silent. A suspect gets less time for its first answer.

    `on_quiet` is called early in a silence, and `on_alive` for the first answer and for each that ends a silence.
    """
    patience, has_hung_up = timeouts.heartbeat if suspect else timeouts.silence, False
    try:
        while True:
            reader, writer = await _patiently(asyncio.open_connection(node.host, node.heartbeat_port), patience)
            with contextlib.closing(writer):
                writer.write(node.id.encode())
                if await _patiently(reader.readexactly(len(node.id)), patience) != node.id.encode():
                    return True
                has_hung_up = False
                on_alive()
                with contextlib.suppress(ConnectionError):
                    while await _next_beat(reader, timeouts.silence, on_alive, on_quiet):
                        pass
            has_hung_up, patience = True, SECOND_OPINION_TIMEOUT
    except (ConnectionError, EOFError):
        return True
    except OSError:
        return has_hung_up


async def answers(node: Node, timeouts: Timeouts) -> bool:
    try:
        reader, writer = await _patiently(asyncio.open_connection(node.host, node.heartbeat_port), timeouts.heartbeat)
        with contextlib.closing(writer):
            writer.write(node.id.encode())
            return await _patiently(reader.readexactly(len(node.id)), timeouts.heartbeat) == node.id.encode()
    except (OSError, EOFError):
        return False


async def _next_beat(
    reader: asyncio.StreamReader, silence: float, on_alive: Callable[[], object], on_quiet: Callable[[], object]
) -> bytes:
    with contextlib.suppress(TimeoutError):
        return await _patiently(reader.read(1024), QUIET * silence, slices=2)
    on_quiet()
    if beat := await _patiently(reader.read(1024), (1 - QUIET) * silence):
        on_alive()
    return beat


async def _patiently(awaitable: Awaitable[T], seconds: float, slices: int = 5) -> T:
    """Counts slices of the time rather than timing it, so that a watcher that was frozen itself blames nobody."""
    task = asyncio.ensure_future(awaitable)
    try:
        for _ in range(slices):
            if (await asyncio.wait([task], timeout=seconds / slices))[0]:
                return task.result()
        raise TimeoutError
    finally:
        if task.cancel():
            await asyncio.wait([task])  # Or the stream would have two readers.
