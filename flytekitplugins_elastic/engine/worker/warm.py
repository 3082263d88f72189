"""The warm process: it imports libraries once, then forks a supervisor for each request.

It runs none of the user's code, never touches CUDA and opens no channel, so its forks are as clean
as new interpreters. A request is one byte with descriptors, so several agents can share the socket.
"""

from __future__ import annotations

import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec

from ...system import move_heap_to_huge_pages
from ..protocol.texts import MAX_MESSAGE, shorten
from . import supervisor

_PER_WORKER_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"})


class Readiness(msgspec.Struct, frozen=True):
    variables_read: list[str] = []
    """While these keep their values, the process can serve later calls."""
    problem: str = ""


def main() -> NoReturn:
    gc.disable()  # Imports make little garbage, and collecting it takes a fifth of their time.
    control, caller_pid = socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
    with _moving_to_huge_pages():
        readiness = _import_all(required=sys.argv[4].split(), preload=sys.argv[5:])
    try:
        readiness = msgspec.structs.replace(readiness, problem=shorten(readiness.problem, MAX_MESSAGE))
        control.sendall(msgspec.json.encode(readiness) + b"\n")
        if not readiness.problem:
            gc.freeze()  # A collection in a worker would otherwise copy every shared page.
            _serve(control, caller_pid)
    finally:
        os._exit(0)


def _serve(control: socket.socket, caller_pid: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    while os.getppid() == caller_pid:
        if not poller.poll(1000):
            continue
        request, fds, _, _ = socket.recv_fds(control, 1, 32)
        if not request:
            return
        if os.fork() == 0:
            control.close()
            supervisor.run(fds)
        for fd in fds:
            os.close(fd)


@contextmanager
def _moving_to_huge_pages() -> Iterator[None]:
    """Beside the imports, and never after them: the first workers are waiting by then."""
    is_over = threading.Event()

    def keep_moving() -> None:
        while not is_over.wait(0.1):
            move_heap_to_huge_pages(is_over.is_set)

    (thread := threading.Thread(target=keep_moving, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _import_all(required: list[str], preload: list[str]) -> Readiness:
    variables: set[str] = set()
    for name in (*required, *preload):
        label = f"preload={name!r}" if name in preload else name
        try:
            with _noting_variables() as read:
                importlib.import_module(name)
        except Exception as error:
            return Readiness(problem=f"{label} cannot be imported: {type(error).__name__}: {error}")
        variables |= read
        if name in preload and (per_worker := sorted(read & _PER_WORKER_VARIABLES)):
            return Readiness(problem=f"{label} reads {per_worker[0]} at import, before any rank is known: take it out.")
        if _has_touched_cuda():
            return Readiness(
                problem=f"{label} starts CUDA at import, which forked workers then cannot use: take it out."
            )
    return Readiness(sorted(variables))


def _has_touched_cuda() -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return True
    # `cuda.is_available()` starts the driver, which shows only as a device that stays open.
    paths = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/dev/fd"))
    return any(path.startswith("/dev/nvidia-uvm") for path in paths)


@contextmanager
def _noting_variables() -> Iterator[set[str]]:
    read: set[str] = set()
    original = type(os.environ)

    def look_up(environ: os._Environ[str], name: str) -> str:
        read.add(name)
        return original.__getitem__(environ, name)

    os.environ.__class__ = type(original.__name__, (original,), {"__getitem__": look_up})
    try:
        yield read
    finally:
        os.environ.__class__ = original
