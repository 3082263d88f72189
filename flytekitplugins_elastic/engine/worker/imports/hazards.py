"""What an import can leave behind that a fork would lose, or that all workers would then share."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ....system import cuda
from . import generators

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}


class Baseline:
    """This process before an import."""

    def __init__(self) -> None:
        self._threads, self._descriptors, self._children = _threads(), _descriptors(), _children()
        self._handlers, self._generators = _handlers(), dict(_generators())

    def hazard(self) -> str:
        """What the import did, as the rest of a sentence about it. Empty if it is harmless."""
        if cuda.has_started():
            return "starts CUDA"
        if _threads() - self._threads and _threads_after_a_fork() - self._threads:
            return "starts a thread or runs a parallel operation"
        if _children() - self._children:
            return "starts a process that goes on"
        if _descriptors() - self._descriptors:
            return "opens a file or a connection"
        if _handlers() != self._handlers:
            return "sets a handler of signals or exceptions"
        if any(self._generators.get(name, state) != state for name, state in _generators()):
            return "seeds or draws random numbers"
        return ""


def _threads() -> set[str]:
    found = set()
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if path.read_text().strip() not in _FORK_SAFE_THREADS:
                found.add(path.parent.name)
    return found


def _threads_after_a_fork() -> set[str]:
    """OpenBLAS ends its threads before a fork, and starts them again when it needs them."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return _threads()


def _children() -> set[int]:
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                found.add(child.pid)
    return found


def _descriptors() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # One is the listing's own.
            if not stat.S_ISCHR(os.fstat(fd).st_mode):
                found.add(fd)
    return found


def _handlers() -> list[Any]:
    """Those that a worker resets."""
    return [sys.excepthook, *map(signal.getsignal, (signal.SIGTERM, signal.SIGCHLD))]


def _generators() -> Iterator[tuple[str, object]]:
    yield "random", random.getstate()
    yield "libraries' own", generators.count_used()
    if numpy_random := sys.modules.get("numpy.random"):
        _, keys, position, *_ = numpy_random.get_state()
        yield "numpy", (keys.tobytes(), position)
    if torch := sys.modules.get("torch"):
        yield "torch", bytes(torch.get_rng_state().tolist())
