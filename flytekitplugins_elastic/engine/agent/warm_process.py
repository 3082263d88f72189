"""The caller's warm processes: it starts them, waits for their imports, and keeps them for later calls."""

from __future__ import annotations

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

import msgspec

from ...system.log import logger
from ...system.sockets import is_readable
from ...system.threads import start_thread
from ..worker import warm
from ..worker.cold_start import python_command
from ..worker.failures import SetupError
from .start_conditions import StartConditions
from .start_methods import StartMethod, WarmMethod, start_method_from

IMPORT_TIMEOUT = 600
MAX_WARM_PROCESSES = 2
"""Tasks of one worker and of several differ in OMP_NUM_THREADS, and a workflow may have both."""


class _WarmProcess(WarmMethod):
    def __init__(self, conditions: StartConditions) -> None:
        self._conditions, self._preload, self._lock = conditions, list(conditions.preload), threading.Lock()
        self._launch()

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = start_warm_process(theirs, self._conditions.required, self._preload, self._conditions.env)
        super().__init__(ours)
        self._readiness: warm.Readiness | None = None
        self._received, self._problem = b"", ""

    def can_serve(self, wanted: StartConditions) -> bool:
        """Whether it can stand in for a new one."""
        return self._process.poll() is None and not self._problem and self._conditions.agree(wanted, self._readiness)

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
            self.close()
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

    def close(self) -> None:
        self.stop()
        self._control.close()

    def _read_readiness(self) -> warm.Readiness:
        modules = ", ".join(self._conditions.required + self._preload)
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
    """A new warm process imports in the background, and is kept for later calls."""
    if method in ("spawn", "fork"):
        return start_method_from(method, ())
    wanted = StartConditions.of(method, libraries, preload, env)
    with _warm_lock:
        chosen = next((process for process in _warm_processes if process.can_serve(wanted)), None)
        if chosen is None:
            chosen = _WarmProcess(wanted)
        else:
            _warm_processes.remove(chosen)
        _warm_processes.append(chosen)
        # One that is still in use lives on with its user, and ends when its socket is collected.
        for evicted in _warm_processes[:-MAX_WARM_PROCESSES]:
            _warm_processes.remove(evicted)
            start_thread("reaper", evicted._process.wait)
    return chosen


@atexit.register
def _stop_warm_processes() -> None:
    while _warm_processes:
        _warm_processes.pop().stop()


os.register_at_fork(after_in_child=_warm_processes.clear)


def start_warm_process(
    control: socket.socket, required: Sequence[str], preload: Sequence[str], env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    command = python_command("warm", [str(control.fileno()), str(os.getpid()), " ".join(required), *preload], sys.path)
    # A session of its own is out of reach of Ctrl-C.
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=env, pass_fds=[control.fileno()], start_new_session=True
    )
