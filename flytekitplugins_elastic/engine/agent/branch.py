"""The agent's hold on a warm process of its own, which it has import more as it learns what the workers need."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence

import msgspec

from ...system.memory import memory_file
from ...system.sockets import is_readable
from ...system.threads import is_set_within, start_task
from ..worker import warm
from ..worker.imports.footprint import Footprint
from ..worker.imports.loader import Trouble
from .process import reap_orphans
from .start_methods import StartMethod, WarmMethod
from .warm_process import IMPORT_TIMEOUT, start_warm_process


class SpoiledError(Exception):
    def __init__(self, trouble: Trouble | None = None) -> None:
        self.trouble = trouble


class Branch(WarmMethod):
    """A fork of a warm process, or a new interpreter where the start method has none."""

    def __init__(
        self, origin: StartMethod, env: Mapping[str, str], knows_rank: bool = False, required: Sequence[str] = ()
    ) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._env, self._knows_rank = env, knows_rank
        self._variables_read: Sequence[str] = ()
        self._sent: set[tuple[str, tuple[str, ...]]] = set()
        self._pid, self._process, self._is_busy = 0, None, True
        with theirs:
            if isinstance(origin, WarmMethod):
                origin.ask(warm.BRANCH, [theirs.fileno()])
            else:
                self._process = start_warm_process(theirs, required, (), env)

    @property
    def is_ready(self) -> bool:  # type: ignore[override]
        return not self._is_busy and not is_readable(self._control, 0)  # Only its end makes an idle one readable.

    def suits(self, env: Mapping[str, str]) -> bool:
        return self.is_ready and all(env.get(name) == self._env.get(name) for name in self._variables_read)

    async def load(self, imports: Sequence[Footprint]) -> None:
        if not self._pid:
            await self._read_answer()
        if new := [each for each in imports if (each.module, each.names) not in self._sent]:
            self._sent.update((each.module, each.names) for each in new)
            wanted = [{"module": each.module, "names": each.names, "changes": each.changes} for each in new]
            path = [str(entry) for entry in sys.path]
            with open(memory_file("imports"), "w") as order:
                json.dump(
                    {"imports": wanted, "env": dict(self._env), "path": path, "knows_rank": self._knows_rank}, order
                )
                order.flush()
                self.ask(warm.IMPORT, [order.fileno()])
            await self._read_answer()

    def hurry(self) -> None:
        """It stops giving way to other processes."""
        if self._is_busy:
            with contextlib.suppress(OSError):
                self.ask(warm.HURRY, [])

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        elif self._pid:
            if not is_readable(self._control, 0):  # Otherwise its id may be another process's by now.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
            start_task("reaper", reap_orphans(self._pid, None))
        self._control.close()

    async def _read_answer(self) -> None:
        self._is_busy, line = True, b""
        while not line.endswith(b"\n"):
            if not (await self._becomes_readable() and (data := self._control.recv(65536))):
                raise SpoiledError
            line += data
        readiness = msgspec.json.decode(line, type=warm.Readiness)
        if readiness.trouble:
            raise SpoiledError(readiness.trouble)
        self._pid, self._variables_read, self._is_busy = readiness.pid, readiness.variables_read, False

    async def _becomes_readable(self) -> bool:
        loop, fd, woken = asyncio.get_running_loop(), self._control.fileno(), asyncio.Event()
        loop.add_reader(fd, woken.set)
        try:
            await is_set_within(woken, IMPORT_TIMEOUT)
        finally:
            loop.remove_reader(fd)
        return is_readable(self._control, 0)
