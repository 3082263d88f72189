"""The start methods. They differ only in where the supervisor's process comes from."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import logging
import os
import socket
import stat
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from ...system import cuda
from ...system.log import logger
from ...system.threads import start_thread
from ..worker import interpreter, supervisor, warm
from ..worker.cold_start import python_command
from ..worker.failures import SetupError

Reaper = Callable[[], object]


class StartMethod(ABC):
    shared_fds: Sequence[int] = ()
    """What another process needs to start workers the same way: see `start_method_from`."""

    is_ready = True

    def wait_until_ready(self) -> None:  # noqa: B027
        """It may block for long, and raises a `SetupError` if no worker can start this way."""

    def revive(self) -> None:  # noqa: B027
        """Starts again whatever it stands on, if that has been killed. It returns at once."""

    @abstractmethod
    def start(self, fds: Sequence[int], env: Mapping[str, str]) -> Reaper:
        """Starts a supervisor. The result is to be called once it has ended."""


class SpawnMethod(StartMethod):
    def start(self, fds: Sequence[int], env: Mapping[str, str]) -> Reaper:
        command = python_command("supervisor", [str(fd) for fd in fds], sys.path)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, pass_fds=fds).wait


class ForkMethod(StartMethod):
    is_ready = False

    def wait_until_ready(self) -> None:
        if cuda.has_started():
            raise SetupError(
                "This process has used CUDA, if only through torch.cuda.is_available(), so its forks cannot: "
                'use start_method="warm".'
            )

    def start(self, fds: Sequence[int], env: Mapping[str, str]) -> Reaper:
        forked: Future[int] = Future()

        def fork() -> None:
            try:
                forked.set_result(self._fork(fds))
            except OSError as error:
                forked.set_exception(error)

        # OpenMP keeps a pool for each thread, and a fork of one that has a pool waits for it forever.
        contextvars.Context().run(start_thread, "fork", fork)
        return partial(_reap, forked.result())

    @staticmethod
    def _fork(fds: Sequence[int]) -> int:
        # The agent logs as it forks. A file that it was writing to would stay locked for good in the worker.
        with contextlib.ExitStack() as locks:
            for handler in (*logger.handlers, *logging.root.handlers):
                handler.acquire()
                locks.callback(handler.release)
            if pid := os.fork():
                return pid
            locks.pop_all()  # `logging` gives a fork new ones.
        interpreter.begin_afresh()
        gc.freeze()
        # A copy of the agent's sockets would hide its death. Their numbers stay taken, as objects still hold them.
        placeholder = os.open(os.devnull, os.O_RDWR)
        for fd in {int(name) for name in os.listdir("/dev/fd")} - {0, 1, 2, *fds}:
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(fd).st_mode):
                    os.dup2(placeholder, fd, inheritable=False)
        supervisor.run(fds, forked_from_caller=True)


class WarmMethod(StartMethod):
    """Asks a warm process for a fork."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self.shared_fds = (control.fileno(),)

    def start(self, fds: Sequence[int], env: Mapping[str, str]) -> Reaper:
        self.ask(warm.START_WORKER, fds)
        return lambda: None

    def ask(self, request: bytes, fds: Sequence[int]) -> None:
        socket.send_fds(self._control, [request], fds)


def start_method_from(method: str, shared_fds: Sequence[int]) -> StartMethod:
    if shared_fds:
        return WarmMethod(socket.socket(fileno=shared_fds[0]))
    return ForkMethod() if method == "fork" else SpawnMethod()


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
        os.waitpid(pid, 0)
