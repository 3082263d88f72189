"""A warm process: it imports libraries once, then forks a supervisor for each request.

It runs none of the user's code, never touches CUDA and opens no channel, so its forks are as clean
as new interpreters. A request is one byte with descriptors, so several agents can share the socket.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ...system.memory import move_heap_to_huge_pages, read_all
from . import supervisor
from .imports import hook, loader
from .imports.footprint import Footprint, Variables
from .imports.recorder import is_installed

START_WORKER, BRANCH, IMPORT, HURRY = b"f", b"b", b"i", b"h"
"""A branch is another warm process, for one agent. Only a branch is told to import more."""


class Readiness(msgspec.Struct, frozen=True):
    variables_read: list[str] = []
    """While these keep their values, the process can serve later calls."""
    variables_set: Variables = {}
    """The caller gets the same values when it imports the same libraries."""
    trouble: loader.Trouble | None = None
    pid: int = 0


def main() -> None:
    gc.disable()  # Imports make little garbage, and collecting it takes a fifth of their time.
    control, caller_pid = socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
    with _then_exit():
        required, preload = [*map(Footprint, sys.argv[4].split())], [*map(Footprint, sys.argv[5:])]
        if _answer(control, loader.load(required, is_trusted=True) or loader.load(preload)):
            _take_requests(control, caller_pid)


@contextmanager
def _then_exit() -> Iterator[None]:
    """Without the libraries' exit handlers, which are the workers' to run."""
    try:
        yield
    except ConnectionError:
        pass  # The agent is gone.
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _answer(control: socket.socket, trouble: loader.Trouble | None) -> bool:
    loader.finish()
    read = sorted({name for footprint in loader.footprints for name in footprint.reads})
    changed = {name: value for footprint in loader.footprints for name, value in footprint.sets.items()}
    control.sendall(msgspec.json.encode(Readiness(read, changed, trouble, os.getpid())) + b"\n")
    return trouble is None


def _take_requests(control: socket.socket, parent_pid: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    has_forked = has_huge_pages = False
    while os.getppid() == parent_pid:
        if not poller.poll(500):
            if has_forked and not has_huge_pages:  # It takes most of a second, so it waits until no worker does.
                has_huge_pages = move_heap_to_huge_pages(should_stop=lambda: bool(poller.poll(0)))
            continue
        request, fds, _, _ = socket.recv_fds(control, 1, 32)
        if not request:
            return
        if request == IMPORT:
            has_huge_pages = True  # They would end the sharing of its memory with the process that it came from.
            if not _answer(control, _import(fds[0], poller)):
                return
        elif request != HURRY and os.fork() == 0:
            control.close()
            _branch(socket.socket(fileno=fds[0])) if request == BRANCH else supervisor.run(fds)
        has_forked |= request == START_WORKER
        for fd in fds:
            os.close(fd)


def _branch(control: socket.socket) -> None:
    with _then_exit():
        supervisor.die_with_parent()
        control.sendall(msgspec.json.encode(Readiness(pid=os.getpid())) + b"\n")
        _take_requests(control, os.getppid())


def _import(fd: int, requests: select.poll) -> loader.Trouble | None:
    order = json.loads(read_all(fd))
    with open(os.devnull, "w") as nowhere:  # The workers of the first round have shown what an import prints.
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    os.environ.clear()
    os.environ.update(order["env"])
    sys.path[:] = [*filter(is_installed, order["path"]), *loader.added_to_path]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or a library would not get the status of its subprocess.
    hook.listen(pace := loader.giving_way(lambda seconds: requests.poll(seconds * 1000)))
    try:
        return loader.load(msgspec.convert(order["imports"], list[Footprint]), knows_rank=order["knows_rank"])
    finally:
        hook.stop_listening(pace)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
