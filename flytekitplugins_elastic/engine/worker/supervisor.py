"""The parent of one worker. It reports the worker's exit, and leaves nothing of it behind.

Orphans are handed to the supervisor rather than to init, so even a child that starts a session of its
own is found. The supervisor acts when the agent's socket closes, which a killed agent does too.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

import msgspec
import psutil

from ...system.memory import read_all
from . import main as worker
from .wire import Descriptors, Surroundings, WorkerEvent

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl if sys.platform == "linux" else lambda *_: None

TRACKER_TIMEOUT = 1.0


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def run(fds: Sequence[int], forked_from_caller: bool = False) -> NoReturn:
    """Takes this process over. Descriptors beyond `Descriptors` are passed on to the work."""
    try:
        descriptors, extra = Descriptors(*fds[: len(Descriptors._fields)]), fds[len(Descriptors._fields) :]
        surroundings = Surroundings.decode(read_all(descriptors.surroundings))
        os.setsid()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        pid = os.fork()
        if pid == 0:
            os.setpgid(0, 0)
            die_with_parent()
            os.close(descriptors.supervisor)
            worker.run(surroundings, descriptors, extra, forked_from_caller)
        for fd in fds[1:]:
            os.close(fd)
        try:
            _supervise(pid, descriptors.supervisor, surroundings)
        finally:
            _sweep()
        if not forked_from_caller:  # The agent reaps such a fork on its loop, so it has to be gone by then.
            os.close(descriptors.supervisor)  # The next round need not wait until the exit has freed the memory.
    except (BrokenPipeError, ConnectionResetError):
        pass  # The agent is gone.
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _supervise(pid: int, agent: int, surroundings: Surroundings) -> None:
    wake_reader, wake_writer = os.pipe()
    os.set_blocking(wake_writer, False)
    signal.set_wakeup_fd(wake_writer)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    poller = select.poll()
    poller.register(agent, select.POLLIN)
    poller.register(wake_reader, select.POLLIN)

    def take_orders() -> bool:
        """Until something happens. Tells whether the agent still wants the worker."""
        ready = dict(poller.poll(1000))
        if wake_reader in ready:
            os.read(wake_reader, 1024)
        elif agent in ready:
            if not (order := os.read(agent, 1)):
                return False
            sent.add(order[0])
            _signal(pid, order[0], surroundings.is_program)
        return bool(ready) or psutil.pid_exists(surroundings.agent_pid)  # A fork of the agent may hold its socket open.

    sent: set[int] = set()
    _tell(agent, WorkerEvent("supervisor", os.getpid()), WorkerEvent("pid", pid))
    while (status := _reap(pid)) is None:
        if not take_orders():
            return
    _tell(agent, WorkerEvent("exit", code := os.waitstatus_to_exitcode(status), time=time.monotonic()))
    # A shell script ends at once, while the program that it started may be in its handler.
    if surroundings.is_program and code == -signal.SIGTERM and signal.SIGTERM in sent:
        while _has_members(pid) and take_orders():
            pass


def _has_members(group: int) -> bool:
    try:
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _signal(pid: int, number: int, whole_group: bool) -> None:
    if number == worker.DUMP_STACKS and hasattr(_libc, "tgkill"):
        _libc.tgkill(pid, pid, number)  # If another thread took it, the main one could run on during the dump.
        return
    with contextlib.suppress(ProcessLookupError):
        (os.killpg if whole_group else os.kill)(pid, number)


def _reap(worker_pid: int) -> int | None:
    """Collects finished orphans, and gives the worker's status once it has one."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in (0, worker_pid):
            return status if pid else None


def _sweep() -> None:
    """multiprocessing's resource tracker is let finish, since it removes the shared memory that the worker made."""
    deadline = time.monotonic() + TRACKER_TIMEOUT
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                is_waiting = False
                for child in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        if time.monotonic() < deadline and _is_resource_tracker(child):
                            is_waiting = True
                        else:
                            child.kill()
                time.sleep(0.005) if is_waiting else os.waitpid(-1, 0)


def _is_resource_tracker(process: psutil.Process) -> bool:
    return any(word.startswith("from multiprocessing.resource_tracker import") for word in process.cmdline())


def _tell(agent: int, *events: WorkerEvent) -> None:
    os.write(agent, msgspec.json.Encoder().encode_lines(events))


def main() -> NoReturn:
    run([int(fd) for fd in sys.argv[2:]])
