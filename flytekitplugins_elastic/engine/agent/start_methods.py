"""The start methods. They differ only in where the supervisor's process comes from."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import gc
import os
import select
import socket
import stat
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import msgspec

from ...log import logger
from ...threads import start_thread
from ..worker import interpreter, supervisor, warm
from ..worker.cold_start import python_command
from ..worker.failures import SetupError

IMPORT_TIMEOUT = 600
MAX_WARM_PROCESSES = 2
"""Tasks of one worker and of several differ in OMP_NUM_THREADS, and a workflow may have both."""

# Native code reads these as it loads, where the warm process cannot see it.
_READ_BY_NATIVE_CODE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "MALLOC_", "LD_", "DYLD_"),
    *("TORCH", "PYTORCH_", "C10_", "GLOG_", "GRPC_", "PYTHON", "LC_", "LANG", "TZ"),
)
_NOT_SETTINGS = {"KMP_INIT_AT_FORK", "PYTEST_CURRENT_TEST"}
"""joblib sets the first during a first call, and pytest the second for each test. Neither needs a new warm process."""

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
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            raise SetupError('This process has used CUDA, which its forks then cannot: use start_method="warm".')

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
        if pid := os.fork():
            return pid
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


class _WarmProcess(WarmMethod):
    def __init__(self, required: Sequence[str], preload: Sequence[str], env: Mapping[str, str]) -> None:
        self._modules, self._env, self._lock = (tuple(required), tuple(preload)), dict(env), threading.Lock()
        self._preload = list(preload)
        self._launch()

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            self._process = start_warm_process(theirs, self._modules[0], self._preload, self._env)
        self._readiness: warm.Readiness | None = None
        self._received, self._problem = b"", ""

    def suits(self, required: Sequence[str], preload: Sequence[str], env: Mapping[str, str]) -> bool:
        if self._modules != (tuple(required), tuple(preload)) or self._process.poll() is not None:
            return False
        if self._readiness is None:
            return env == self._env
        native = (name for name in {*env, *self._env} if name.startswith(_READ_BY_NATIVE_CODE))
        after_imports = self._env | self._readiness.variables_set
        names = {*native, *self._readiness.variables_read} - _NOT_SETTINGS
        same = all(env.get(name) in (self._env.get(name), after_imports.get(name)) for name in names)
        return same and not self._problem

    @property
    def is_ready(self) -> bool:  # type: ignore[override]
        return self._readiness is not None and not self._problem and self._process.poll() is None

    def wait_until_ready(self) -> None:
        with self._lock:
            self._relaunch_if_ended()
            while self._readiness is None:
                self._take(self._read_readiness())
            if self._problem:
                raise SetupError(self._problem)

    def _take(self, readiness: warm.Readiness) -> None:
        trouble = readiness.trouble
        if trouble and not trouble.is_error:
            logger.warning("preload=%r %s, so it is not preloaded", trouble.module, trouble.why)
            self._preload.remove(trouble.module)
            self.stop()
            self._control.close()
            return self._launch()
        if trouble:
            label = f"preload={trouble.module!r}" if trouble.module in self._preload else trouble.module
            self._problem = f"{label} {trouble.why}"
        self._readiness = readiness

    def revive(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._process.poll() is not None and self._readiness and not self._problem:
                    self._relaunch_if_ended()
            finally:
                self._lock.release()

    def _relaunch_if_ended(self) -> None:
        if self._process.poll() is not None and self._readiness:
            if not self._problem:
                logger.warning("the warm process ended with status %d: starting another", self._process.returncode)
            self._control.close()
            self._launch()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _read_readiness(self) -> warm.Readiness:
        modules = ", ".join(name for group in self._modules for name in group)
        deadline = time.monotonic() + IMPORT_TIMEOUT
        while not self._received.endswith(b"\n"):
            if not is_readable(self._control, 30):
                if time.monotonic() > deadline:
                    self.stop()
                    self._problem = f"Importing {modules} took over {IMPORT_TIMEOUT} s."
                    return warm.Readiness()
                logger.info("waiting for the warm process to import %s", modules)
            elif data := self._control.recv(65536):
                self._received += data
            else:
                self._problem = f"The warm process ended with status {self._process.wait()} importing {modules}."
                return warm.Readiness()
        return msgspec.json.decode(self._received, type=warm.Readiness)


_warm_processes: list[_WarmProcess] = []
_warm_lock = threading.Lock()


def start_method_for(
    method: str, libraries: Sequence[str], preload: Sequence[str], env: Mapping[str, str]
) -> StartMethod:
    """Returns at once. A warm process imports in the background, and is kept for later calls."""
    if method in ("spawn", "fork"):
        return start_method_from(method, ())
    # torch goes first: its import inspects every module, and so would load those that a front end has put off.
    required = ("torch", "torch._dynamo", *libraries) if method == "warm" else ()
    with _warm_lock:
        chosen = next((process for process in _warm_processes if process.suits(required, preload, env)), None)
        if chosen is None:
            chosen = _WarmProcess(required, preload, env)
        else:
            _warm_processes.remove(chosen)
        _warm_processes.append(chosen)
        # One that is still in use lives on with its user, and ends when its socket is collected.
        for evicted in _warm_processes[:-MAX_WARM_PROCESSES]:
            _warm_processes.remove(evicted)
            start_thread("reaper", evicted._process.wait)
    return chosen


def start_method_from(method: str, shared_fds: Sequence[int]) -> StartMethod:
    if shared_fds:
        return WarmMethod(socket.socket(fileno=shared_fds[0]))
    return ForkMethod() if method == "fork" else SpawnMethod()


@atexit.register
def _stop_warm_processes() -> None:
    while _warm_processes:
        _warm_processes.pop().stop()


os.register_at_fork(after_in_child=_warm_processes.clear)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
        os.waitpid(pid, 0)


def is_readable(connection: socket.socket, timeout: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def start_warm_process(
    control: socket.socket, required: Sequence[str], preload: Sequence[str], env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    command = python_command("warm", [str(control.fileno()), str(os.getpid()), " ".join(required), *preload], sys.path)
    # A session of its own is out of reach of Ctrl-C.
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=env, pass_fds=[control.fileno()], start_new_session=True
    )
