"""The agent's hold on one worker: its supervisor, its notes and its output."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from ...system import memory_file, start_thread
from ..worker.wire import Descriptors, Surroundings, WorkerEvent
from .console import TAIL_LINES, Relay
from .start_methods import Reaper, StartMethod


@dataclass(frozen=True)
class ProcessSpec:
    work: int
    """From `transport.dump_work`."""
    env: Mapping[str, str]
    host: str = ""
    rank: int = -1
    prefix: str | None = None
    shown: bool = True
    reads_stdin: bool = False
    is_program: bool = False
    extra_fds: Sequence[int] = field(default=())


class Process:
    """`on_note` is called on this object's own thread, and its last note is always `exit`."""

    def __init__(
        self, starter: StartMethod, spec: ProcessSpec, on_note: Callable[[Process, WorkerEvent], None]
    ) -> None:
        self.spec = spec
        self.pid: int | None = None
        self.gone = threading.Event()
        """Set when nothing is left of the process or its children."""
        self._on_note = on_note
        self._tails: dict[str, deque[str]] = {name: deque(maxlen=TAIL_LINES) for name in ("stdout", "stderr")}
        self._has_exited = False
        self.result, self.progress, self.stacks = (memory_file(name) for name in ("result", "progress", "stacks"))
        self._supervisor, supervisors_end = socket.socketpair()
        (stdout, stdout_end), (stderr, stderr_end), (notes, notes_end) = os.pipe(), os.pipe(), os.pipe()
        stdin, request = _open_stdin(spec.reads_stdin), _write_request(spec)
        ends = supervisors_end.detach(), stdin, stdout_end, stderr_end, notes_end, request
        try:
            files = Descriptors(*ends, spec.work, self.result, self.progress, self.stacks)
            reap = starter.start([*files, *spec.extra_fds], spec.env)
        except BaseException:
            for fd in (stdout, stderr, notes):
                os.close(fd)
            self.close()
            raise
        finally:
            for fd in ends:
                os.close(fd)
        start_thread(f"rank-{spec.rank}", self._listen, stdout, stderr, notes, reap)

    @property
    def last_output(self) -> str:
        return "\n".join([*self._tails["stdout"], *self._tails["stderr"]][-TAIL_LINES:])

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

    def _listen(self, stdout: int, stderr: int, notes: int, reap: Reaper) -> None:
        supervisor = self._supervisor.fileno()
        # In this order, a worker's last words are read before the news of its end.
        readers = {
            stdout: Relay("stdout", self.spec.prefix, self.spec.shown, self._tails["stdout"]).feed,
            stderr: Relay("stderr", self.spec.prefix, self.spec.shown, self._tails["stderr"]).feed,
            notes: self._note_reader(),
            supervisor: self._note_reader(),
        }
        with selectors.PollSelector() as selector:
            for fd in readers:
                selector.register(fd, selectors.EVENT_READ)
            while supervisor in selector.get_map():
                ready = {key.fd for key, _ in selector.select()}
                for fd in (fd for fd in readers if fd in ready):
                    readers[fd](data := _read(fd))
                    if not data:
                        selector.unregister(fd)
        for fd in (stdout, stderr, notes):
            readers[fd](b"")
            os.close(fd)
        self._supervisor.close()
        if not self._has_exited:  # We killed it, or its supervisor was killed and the kernel has.
            self._kill_orphans()
            self._on_note(self, WorkerEvent("exit", -9))
        with contextlib.suppress(ChildProcessError):
            reap()
        self.gone.set()

    def _note_reader(self) -> Callable[[bytes], None]:
        pending = b""

        def read(data: bytes) -> None:
            nonlocal pending
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                note = msgspec.json.decode(line, type=WorkerEvent)
                self.pid = note.number if note.kind == "pid" else self.pid
                self._has_exited |= note.kind == "exit"
                self._on_note(self, note)

        return read

    def _kill_orphans(self) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, 9)


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 1 << 20)
    except ConnectionResetError:
        return b""


def _open_stdin(inherit: bool) -> int:
    with contextlib.suppress(OSError):
        if inherit and os.isatty(0):
            return os.dup(0)
    return os.open(os.devnull, os.O_RDONLY)


def _write_request(spec: ProcessSpec) -> int:
    path = [str(entry) for entry in sys.path]
    request = Surroundings(
        dict(spec.env), os.getcwd(), path, sys.argv, os.getpid(), spec.rank, spec.host, spec.is_program
    )
    fd = memory_file("request")
    os.write(fd, request.encode())
    return fd
