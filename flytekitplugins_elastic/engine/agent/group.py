"""One node's workers for one round."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ...log import logger
from ...progress import ProgressCounter
from ..protocol.blame import first_cause
from ..protocol.messages import Failure, Stack
from ..worker.failures import describe_exit
from ..worker.wire import WorkerEvent
from .process import Process, ProcessSpec
from .stacks import collect_stacks
from .start_methods import StartMethod

CLEAN_UP_TIMEOUT = 60.0
"""For exit handlers and threads that outlast the task's function."""
KILL_TIMEOUT = 30.0


class _Worker:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.progress = ProgressCounter(process.progress)
        self.returned_at: float | None = None
        self.finished = False
        self.failure: Failure | None = None


class Group:
    """Workers' threads update it, then call `on_change`. The agent's thread does the rest."""

    def __init__(self, hang_timeout: float | None, on_change: Callable[[], None]) -> None:
        self._hang_timeout, self._on_change = hang_timeout, on_change
        self._workers: dict[int, _Worker] = {}
        self._notes: list[tuple[Process, WorkerEvent]] = []
        self._stopped_at: float | None = None

    def start(self, starter: StartMethod, specs: Sequence[ProcessSpec]) -> None:
        for spec in specs:
            self._workers[spec.rank] = _Worker(Process(starter, spec, self._on_note))

    @property
    def is_stopped(self) -> bool:
        return self._stopped_at is not None

    @property
    def is_done(self) -> bool:
        return all(worker.finished for worker in self._workers.values())

    @property
    def has_progressed(self) -> bool:
        return any(worker.progress.beats for worker in self._workers.values())

    @property
    def failure(self) -> Failure | None:
        failures = [worker.failure for worker in self._workers.values() if worker.failure]
        return first_cause(failures) if failures else None

    def result_file(self, rank: int | None) -> int | None:
        """Holds what that rank returned or raised, if it ran here."""
        return self._workers[rank].process.result if rank in self._workers else None

    def update(self) -> float | None:
        """Takes in what has happened, and gives the seconds until a clock runs out."""
        while self._notes:
            self._apply(*self._notes.pop(0))
        clocks = [self._check_clock(worker) for worker in self._workers.values() if not self.is_stopped]
        return min((seconds for seconds in clocks if seconds is not None), default=None)

    def halt(self) -> tuple[Stack, ...]:
        """Gives the workers' stacks. They then stand still, with their connections open, until `stop`."""
        self.update()
        self._stopped_at = time.time()
        return collect_stacks([(w.process, w.progress.beats) for w in self._workers.values() if not w.finished])

    def stop(self, grace: float) -> None:
        self.update()
        self._stopped_at = self._stopped_at or time.time()
        processes = [worker.process for worker in self._workers.values()]
        try:
            for worker in self._workers.values():
                worker.process.send_signal(signal.SIGKILL if worker.finished else signal.SIGTERM)
            _wait_for(processes, grace)
        finally:
            for process in processes:
                process.kill()
        if not _wait_for(processes, KILL_TIMEOUT):
            logger.warning("a worker is still there %g s after SIGKILL: a driver or a disk may be stuck", KILL_TIMEOUT)
        self.update()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].process.close()

    def _on_note(self, process: Process, note: WorkerEvent) -> None:
        if note.kind == "exit":  # Described here, while its time is exact.
            spec = process.spec
            failure = describe_exit(note.number, spec.rank, spec.host, process.last_output, spec.is_program)
            note = replace(note, failure=failure)
        self._notes.append((process, note))
        self._on_change()

    def _apply(self, process: Process, note: WorkerEvent) -> None:
        worker = self._workers.get(process.spec.rank)
        if worker is None or worker.failure:
            return
        if note.kind == "returned":
            worker.returned_at = time.monotonic()
        elif note.kind == "finished" or (note.kind == "exit" and self._is_success(worker, note.number)):
            worker.finished = True
        elif note.failure and not self._is_our_doing(note, note.failure):
            worker.failure = replace(note.failure, output=process.last_output)

    def _is_success(self, worker: _Worker, status: int) -> bool:
        """Once the function has returned, a crash on the way out loses nothing."""
        return bool(worker.returned_at) or (worker.process.spec.is_program and status == 0 and not self.is_stopped)

    def _is_our_doing(self, note: WorkerEvent, failure: Failure) -> bool:
        crashed = note.kind == "exit" and note.number < 0 and -note.number not in (signal.SIGTERM, signal.SIGKILL)
        return self._stopped_at is not None and failure.time >= self._stopped_at and not crashed

    def _check_clock(self, worker: _Worker) -> float | None:
        spec = worker.process.spec
        if worker.finished or worker.failure:
            return None
        if worker.returned_at:
            left = worker.returned_at + CLEAN_UP_TIMEOUT - time.monotonic()
            if left <= 0:
                logger.warning("rank %d returned, but a thread or exit handler of it runs on: ending it", spec.rank)
                worker.finished = True
        elif self._hang_timeout and worker.progress.beats:
            left = worker.progress.last_beat + self._hang_timeout - time.monotonic()
            if left <= 0:
                message = f"made no progress for hang_timeout={self._hang_timeout:g} s"
                worker.failure = Failure(
                    "hang", message, time.time(), spec.host, spec.rank, output=worker.process.last_output
                )
        else:
            return None
        return max(left, 0)


def _wait_for(processes: Sequence[Process], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    return all(process.gone.wait(max(0, deadline - time.monotonic())) for process in processes)
