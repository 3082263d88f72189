"""One node's workers for one round."""

from __future__ import annotations

import dataclasses
import signal
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ...log import logger
from ...progress import ProgressCounter
from ...threads import start_task
from ..output import OURS
from ..protocol.blame import first_cause
from ..protocol.leader import KILL_TIMEOUT
from ..protocol.messages import Failure, Stack
from ..protocol.node_io import WorkersEnded
from ..rendezvous.clock import Alarm
from ..spec import Result
from ..worker.failures import describe_exit
from ..worker.wire import WorkerEvent
from .preloader import Preloader
from .process import Launcher, Process, ProcessSpec, until_gone
from .stacks import collect_stacks

CLEAN_UP_TIMEOUT = 60.0
"""For exit handlers and threads that outlast the task's function."""
_EPILOGUE = -1


class _Worker:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.progress = ProgressCounter(process.progress)
        self.returned_at: float | None = None
        self.finished = False
        self.is_cleaning_up = False
        """It has crashed by itself, and its exit handlers may be telling a tracker so."""
        self.failure: Failure | None = None


class Group:
    def __init__(
        self,
        preloader: Preloader,
        hang_timeout: float | None,
        on_end: Callable[[WorkersEnded], None],
        on_progress: Callable[[], None],
    ) -> None:
        self._preloader = preloader
        self._hang_timeout, self._on_end, self._on_progress = hang_timeout, on_end, on_progress
        self._workers: dict[int, _Worker] = {}
        self._epilogue: tuple[Launcher, ProcessSpec] | None = None
        self._stopped_at: float | None = None
        self._told: WorkersEnded | None = None
        self._alarm = Alarm(self._review)

    def start(self, specs: Sequence[ProcessSpec], has_epilogue: bool) -> None:
        async def start() -> None:
            placed = await self._preloader.place(specs)
            for launcher, spec in () if self._stopped_at else placed:
                self._workers[spec.rank] = _Worker(Process(launcher, spec, self._on_event))
            if has_epilogue:
                spec = dataclasses.replace(specs[0], is_epilogue=True, is_program=False, routes=OURS)
                self._epilogue = self._preloader.launcher, spec

        start_task("workers", start())

    @property
    def failure(self) -> Failure | None:
        failures = [worker.failure for worker in self._workers.values() if worker.failure]
        return first_cause(failures) if failures else None

    @property
    def counters(self) -> dict[int, ProgressCounter]:
        return {rank: worker.progress for rank, worker in self._workers.items() if rank != _EPILOGUE}

    def result_of(self, rank: int | None) -> Result | None:
        return Result(self._workers[rank].process.result) if rank in self._workers else None

    async def halt(self) -> tuple[Stack, ...]:
        """Gives the workers' stacks. They then stand still, with their connections open, until `stop`."""
        self._stopped_at = time.monotonic()
        return await collect_stacks([(w.process, w.progress) for w in self._workers.values() if not w.finished])

    async def stop(self, grace: float, clean_up_grace: float = 0) -> bool:
        """Tells whether the workers are gone."""
        self._stopped_at = self._stopped_at or time.monotonic()
        processes = [worker.process for worker in self._workers.values()]
        spared = [worker.process for worker in self._workers.values() if worker.is_cleaning_up and clean_up_grace]
        for worker in self._workers.values():
            if worker.process not in spared:
                worker.process.send_signal(signal.SIGKILL if worker.finished else signal.SIGTERM)
        await until_gone(processes, grace)
        for process in {*processes} - {*spared}:
            process.kill()
        if not await until_gone(spared, max(0, clean_up_grace - grace)):
            logger.warning("the failed worker's exit handlers have run for %g s: ending it", clean_up_grace)
        for process in spared:
            process.kill()
        return await until_gone(processes, KILL_TIMEOUT)

    async def until_gone(self, timeout: float | None = None) -> bool:
        return await until_gone([worker.process for worker in self._workers.values()], timeout)

    def close(self) -> None:
        self._alarm.set(None)
        while self._workers:
            self._workers.popitem()[1].process.close()

    def _on_event(self, process: Process, event: WorkerEvent) -> None:
        spec = process.spec
        worker = self._workers.get(_EPILOGUE if spec.is_epilogue else spec.rank)
        if worker is None or worker.failure:
            return
        if event.kind in ("imported", "mismatch"):
            self._preloader.hear(spec, event)
        elif event.kind == "progress":
            self._on_progress()
        elif event.kind == "returned":
            worker.returned_at = time.monotonic()
        elif event.kind == "finished" or (event.kind == "exit" and self._is_success(worker, event.number)):
            worker.finished = True
        elif event.kind in ("failed", "exit") and not self._is_our_doing(event):
            output = process.last_output
            failure = event.failure or describe_exit(
                event.number, spec.rank, spec.host, output, process.abort_reason, spec.is_program
            )
            worker.failure = replace(failure, output=output)
            worker.is_cleaning_up = event.kind == "failed" and not failure.symptom
        self._review()

    def _is_success(self, worker: _Worker, status: int) -> bool:
        """Once the function has returned, a crash on the way out loses nothing."""
        return bool(worker.returned_at) or (worker.process.spec.is_program and status == 0 and not self._stopped_at)

    def _is_our_doing(self, event: WorkerEvent) -> bool:
        crashed = event.kind == "exit" and event.number < 0 and -event.number not in (signal.SIGTERM, signal.SIGKILL)
        return self._stopped_at is not None and event.time >= self._stopped_at and not crashed

    def _review(self) -> None:
        if self._stopped_at:
            return
        deadlines = [deadline for worker in self._workers.values() if (deadline := self._check_clock(worker))]
        self._alarm.set(min(deadlines, default=None))
        if self._epilogue and all(worker.finished for worker in self._workers.values()):
            (launcher, spec), self._epilogue = self._epilogue, None
            self._workers[_EPILOGUE] = _Worker(Process(launcher, spec, self._on_event))
        news = WorkersEnded(self.failure)
        if news != self._told and (news.failure or all(worker.finished for worker in self._workers.values())):
            self._told = news
            self._on_end(news)

    def _check_clock(self, worker: _Worker) -> float | None:
        """Gives the time at which it needs another look."""
        spec = worker.process.spec
        if worker.finished or worker.failure:
            return None
        if worker.returned_at:
            if (deadline := worker.returned_at + CLEAN_UP_TIMEOUT) > time.monotonic():
                return deadline
            logger.warning("rank %d returned, but a thread or exit handler of it runs on: ending it", spec.rank)
            worker.finished = True
        elif self._hang_timeout and worker.progress.beats:
            if (deadline := worker.progress.last_beat + self._hang_timeout) > time.monotonic():
                return deadline
            message, output = f"made no progress for hang_timeout={self._hang_timeout:g} s", worker.process.last_output
            worker.failure = Failure("hang", message, time.time(), spec.host, spec.rank, output=output)
        return None
