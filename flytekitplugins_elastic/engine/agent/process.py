"""The agent's hold on one worker: its supervisor, its events and its output. All of it is read on the agent's loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from ...system.memory import memory_file
from ...system.threads import in_thread, start_task
from ..output import OURS, Routes
from ..protocol.messages import Collective
from ..protocol.texts import MAX_MESSAGE, MAX_OUTPUT_LINE, MAX_OUTPUT_LINES, shorten
from ..standby.pacing import set_expendable
from ..worker.wire import Descriptors, Surroundings, WorkerEvent
from .console import Console
from .relay import Relay
from .start_methods import StartMethod

_ABORT_REASON = re.compile(r"^\s*what\(\):|\[F\d+ [\d:.]+ \S+\] ")
"""An exception that C++ did not catch, as NCCL's watchdog throws, or a fatal log line, as its monitor writes."""
_END_OF_REASON = re.compile(r"\s*$|Exception raised from|frame #|Fatal Python error")
_NATIVE_FRAME = re.compile(r"(\[rank\d+\]: )?frame #\d+: ")


@dataclass(frozen=True)
class Launcher:
    """Where a node's processes come from, and where their output goes."""

    start_method: StartMethod
    console: Console

    async def until_ready(self) -> None:
        if not self.start_method.is_ready:
            await in_thread("warm-up", self.start_method.wait_until_ready)


@dataclass(frozen=True)
class ProcessSpec:
    work: int
    """From `transport.dump_work`."""
    env: Mapping[str, str]
    host: str = ""
    rank: int = -1
    routes: Routes = OURS
    reads_stdin: bool = False
    is_program: bool = False
    tells_imports: bool = False
    is_epilogue: bool = False
    is_standby: bool = False
    """Its output is held back, and its one extra descriptor brings its orders."""
    extra_fds: Sequence[int] = ()


class Process:
    """The last event that `on_event` gets is always `exit`."""

    def __init__(self, launcher: Launcher, spec: ProcessSpec, on_event: Callable[[Process, WorkerEvent], None]) -> None:
        self.spec, self.on_event = spec, on_event
        self.origin = launcher.start_method
        """Where its libraries were imported, if they were imported ahead."""
        self.pid: int | None = None
        self._loop, self._console = asyncio.get_running_loop(), launcher.console
        self.gone: asyncio.Future[None] = self._loop.create_future()
        """Done when nothing is left of the process or its children."""
        self._tails = {name: deque[str](maxlen=MAX_OUTPUT_LINES) for name in ("stdout", "stderr")}
        self.abort_reason, self._is_in_reason = "", False
        self.collectives: tuple[Collective, ...] | None = None
        self._supervisor_pid: int | None = None
        self._scratch: list[str] = []
        self._has_exited = False
        self.result, self.progress, self.stacks = (memory_file(name) for name in ("result", "progress", "stacks"))
        self._supervisor, supervisors_end = socket.socketpair()
        (stdout, stdout_end), (stderr, stderr_end), (events, events_end) = os.pipe(), os.pipe(), os.pipe()
        stdin, surroundings = _open_stdin(spec.reads_stdin), _write_surroundings(spec)
        ends = supervisors_end.detach(), stdin, stdout_end, stderr_end, events_end, surroundings
        try:
            descriptors = Descriptors(*ends, spec.work, self.result, self.progress, self.stacks)
            self._reap = launcher.start_method.start([*descriptors, *spec.extra_fds], spec.env)
        except BaseException:
            for fd in (stdout, stderr, events):
                os.close(fd)
            self.close()
            raise
        finally:
            for fd in ends:
                os.close(fd)
        self._streams = {stdout: "stdout", stderr: "stderr"}
        self._relays = {
            name: Relay(name, getattr(spec.routes, name), self._console, partial(self._on_lines, name))
            for name in self._streams.values()
        }
        for relay in self._relays.values() if spec.is_standby else ():
            relay.hold()
        # In this order, a worker's last words are read before the news of its end.
        self._readers: dict[int, Callable[[bytes], None]] = {
            fd: self._relays[name].feed for fd, name in self._streams.items()
        } | {events: self._event_reader(), self._supervisor.fileno(): self._event_reader()}
        for fd in self._readers:
            os.set_blocking(fd, False)
            self._listen(fd)

    @property
    def last_output(self) -> str:
        return "\n".join([*self._tails["stdout"], *self._tails["stderr"]][-MAX_OUTPUT_LINES:])

    @property
    def outlasts_sigterm(self) -> bool:
        """Whether it catches, ignores or blocks that signal now."""
        try:
            masks = re.findall(rb"Sig(?:Cgt|Ign|Blk):\s*(\w+)", Path(f"/proc/{self.pid}/status").read_bytes())
        except OSError:
            return self.pid is not None
        return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)

    def promote(self, spec: ProcessSpec) -> None:
        """A standby's output goes, from its first line, where that of this round's worker belongs."""
        self.spec = spec
        if self.pid:
            set_expendable(self.pid, False)
        for name, relay in self._relays.items():
            relay.release(getattr(spec.routes, name))

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._supervisor.send(bytes([number]))

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._supervisor.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.kill()
        for fd in (self.result, self.progress, self.stacks):
            os.close(fd)
        for folder in self._scratch:
            for path, _, _ in os.walk(folder, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)

    def _on_lines(self, name: str, lines: list[str]) -> None:
        # Dozens of C++ frames follow an error of torch's, and would push it out of the tail.
        kept = [line for line in lines if not _NATIVE_FRAME.match(line)] if name == "stderr" else lines
        self._tails[name].extend(shorten(line, MAX_OUTPUT_LINE) for line in kept[-MAX_OUTPUT_LINES:])
        for line in lines if name == "stderr" else ():
            if start := _ABORT_REASON.search(line):
                self.abort_reason = shorten(" ".join(line[start.start() :].split()), MAX_MESSAGE // 2)
                self._is_in_reason = True
            elif self._is_in_reason:  # NCCL names the fault itself a few lines down.
                reason = f"{self.abort_reason}\n{line}"
                self._is_in_reason = len(reason) <= MAX_MESSAGE // 2 and not _END_OF_REASON.match(line)
                self.abort_reason = reason if self._is_in_reason else self.abort_reason

    def _listen(self, fd: int) -> None:
        if fd in self._readers:
            self._loop.add_reader(fd, self._on_readable, fd)

    def _on_readable(self, fd: int) -> None:
        if fd not in self._streams:
            for each in list(self._readers):
                self._read(each)
        elif self._console.is_behind(name := self._streams[fd], getattr(self.spec.routes, name)):
            self._loop.remove_reader(fd)  # The pipe fills, and the worker waits.
            self._loop.call_later(0.01, self._listen, fd)
        else:
            self._read(fd)

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, 1 << 20)
        except BlockingIOError:
            return
        except ConnectionResetError:
            data = b""
        if data:
            self._readers[fd](data)
        elif fd == self._supervisor.fileno():
            self._finish()
        else:
            self._stop_reading(fd)

    def _stop_reading(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self._readers.pop(fd)(b"")
        os.close(self._supervisor.detach() if fd == self._supervisor.fileno() else fd)

    def _finish(self) -> None:
        for fd in list(self._readers):
            self._stop_reading(fd)
        if not self._has_exited:  # We killed it, or its supervisor was killed and the kernel has.
            if self.pid:
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self.on_event(self, WorkerEvent("exit", -signal.SIGKILL, time=time.monotonic()))
        self._reap()
        start_task("reaper", reap_orphans(self._supervisor_pid, self.pid))
        self.gone.set_result(None)

    def _event_reader(self) -> Callable[[bytes], None]:
        pending = b""

        def read(data: bytes) -> None:
            nonlocal pending
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                self._take(msgspec.json.decode(line, type=WorkerEvent))

        return read

    def _take(self, event: WorkerEvent) -> None:
        if event.kind == "supervisor":
            self._supervisor_pid = event.number
        elif event.kind == "pid":
            self.pid = event.number
            if self.spec.is_standby:
                set_expendable(self.pid, True)
        elif event.kind == "scratch":
            self._scratch += event.folders
        elif event.kind == "collectives":
            self.collectives = event.collectives
        else:
            self._has_exited |= event.kind == "exit"
            self.on_event(self, event)


async def until_gone(processes: Sequence[Process], timeout: float | None) -> bool:
    waiting = [process.gone for process in processes if not process.gone.done()]
    return not waiting or not (await asyncio.wait(waiting, timeout=timeout))[1]


async def reap_orphans(supervisor_pid: int | None, worker_pid: int | None) -> None:
    """As a container's process 1, the agent inherits the children of a killed warm process or supervisor."""
    for target in filter(None, (supervisor_pid, worker_pid and -worker_pid)):
        with contextlib.suppress(ChildProcessError):
            while True:
                if not os.waitpid(target, os.WNOHANG)[0]:
                    await asyncio.sleep(0.1)


def _open_stdin(inherit: bool) -> int:
    with contextlib.suppress(OSError):
        if inherit and os.isatty(0):
            return os.dup(0)
    return os.open(os.devnull, os.O_RDONLY)


def _write_surroundings(spec: ProcessSpec) -> int:
    path = [str(entry) for entry in sys.path]
    traits = spec.is_program, spec.tells_imports, spec.is_epilogue, spec.is_standby
    surroundings = Surroundings(dict(spec.env), os.getcwd(), path, sys.argv, os.getpid(), spec.rank, spec.host, *traits)
    fd = memory_file("surroundings")
    os.write(fd, surroundings.encode())
    return fd
