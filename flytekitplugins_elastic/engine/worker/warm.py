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
    variables_set: dict[str, str] = {}
    """The caller gets the same values when it imports the same libraries."""
    problem: str = ""


def main() -> NoReturn:
    gc.disable()  # Imports make little garbage, and collecting it takes a fifth of their time.
    control, caller_pid = socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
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
    has_forked = has_huge_pages = False
    while os.getppid() == caller_pid:
        if not poller.poll(500):
            if has_forked and not has_huge_pages:  # It takes most of a second, so it waits until no worker does.
                has_huge_pages = move_heap_to_huge_pages(should_stop=lambda: bool(poller.poll(0)))
            continue
        request, fds, _, _ = socket.recv_fds(control, 1, 32)
        if not request:
            return
        if os.fork() == 0:
            control.close()
            supervisor.run(fds)
        has_forked = True
        for fd in fds:
            os.close(fd)


def _import_all(required: list[str], preload: list[str]) -> Readiness:
    variables: set[str] = set()
    before = dict(os.environ)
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
    return Readiness(sorted(variables), {k: v for k, v in os.environ.items() if before.get(k) != v})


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
