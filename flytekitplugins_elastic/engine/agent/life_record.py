"""Counts this container's deaths, in a file that outlives the container and not its pod.

Kubernetes kills a whole container that runs out of memory, the agent too, so to the other nodes that looks like a lost
pod. An agent that ends in any other way removes the file, and a pod that replaces an evicted one starts without it.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import struct
import time
from typing import NamedTuple

from ...system.limits import memory_use
from ...system.log import logger
from ...system.threads import start_task
from ..protocol.messages import Failure

MAX_DEATHS = 3
MEMORY_CHECK_INTERVAL = 0.5
NEARLY_FULL = 0.9
_LAYOUT = struct.Struct("5q")


class _Life(NamedTuple):
    deaths: int = 0
    """Of earlier lives, since the last one that saved a newer step."""
    step_at_birth: int = -1
    step: int = -1
    """The newest that any life has saved."""
    memory_used: int = 0
    memory_limit: int = 0


class LifeRecord:
    def __init__(self, path: str | None) -> None:
        self.defect: Failure | None = None
        """Set once the container has died too often."""
        self._path, self._life = path or "", _Life()
        self._fd: int | None = None
        if not path:
            return
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if len(data := os.read(self._fd, _LAYOUT.size)) == _LAYOUT.size:
                self._follow(_Life(*_LAYOUT.unpack(data)))
            self._write()  # After this one, no write needs space.
        except OSError as error:
            logger.warning("cannot write %s, so this container's deaths are not counted: %s", path, error.strerror)
            self.close()
        else:
            start_task("life record", self._keep_sampling())

    def saved(self, step: int) -> None:
        if step > self._life.step:
            self._life = self._life._replace(step=min(step, 2**63 - 1))
            self._write()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            with contextlib.suppress(OSError):
                os.remove(self._path)

    def _follow(self, last: _Life) -> None:
        deaths = 1 if last.step > last.step_at_birth else last.deaths + 1
        self._life = last._replace(deaths=deaths, step_at_birth=last.step)
        memory = f"It last used {last.memory_used / 2**20:,.0f} MiB of {last.memory_limit / 2**20:,.0f} MiB"
        logger.warning("this container was killed and has started again. %s.", memory)
        if deaths >= MAX_DEATHS:
            message = f"has died {deaths} times with no newer step saved. {memory}"
            if last.memory_used >= NEARLY_FULL * last.memory_limit > 0:
                message += ", so it most likely ran out of memory: raise the task's memory limit, or use less."
            else:
                message += ". `kubectl describe pod` gives the reason, such as OOMKilled or a failed probe."
            self.defect = Failure("exit", message, time.time())

    async def _keep_sampling(self) -> None:
        while self._fd is not None and not self.defect:
            used, limit = memory_use()
            self._life = self._life._replace(memory_used=used, memory_limit=limit)
            self._write()
            await asyncio.sleep(MEMORY_CHECK_INTERVAL)

    def _write(self) -> None:
        if self._fd is not None:
            os.pwrite(self._fd, _LAYOUT.pack(*self._life), 0)
