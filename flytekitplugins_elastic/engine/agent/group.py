"""One node's workers for one round."""

from __future__ import annotations

import asyncio
import dataclasses
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from ...progress.counter import Cell, LastSaveOrder, LastSaveState, ProgressCounter
from ...system.limits import oom_kills
from ...system.log import logger
from ...system.threads import start_task, together
from ..output import OURS
from ..protocol.blame import first_cause, name_ranks
from ..protocol.leader import KILL_TIMEOUT
from ..protocol.messages import Failure, Stack
from ..protocol.node_io import NewRoundWanted, WorkersEnded
from ..rendezvous.clock import Alarm
from ..spec import Result
from ..worker.failures import describe_exit
from ..worker.wire import WorkerEvent
from .journal import Journal
from .preloader import Preloader
from .process import Launcher, Process, ProcessSpec, until_gone
from .stacks import collect_stacks
from .standby_group import StandbyGroup

CLEAN_UP_ALLOWANCE = 60.0
"""Exit handlers make no heartbeats, so `hang_timeout` runs only from this long after the work has returned."""
REMINDER_DELAY = 2.0
_EPILOGUE = -1


class _Worker:
    def __init__(self, process: Process) -> None:
        self.process, self.rank = process, process.spec.rank
        self.progress = ProgressCounter(process.progress)
        self.returned_at: float | None = None
        self.finished = False
        self.failure: Failure | None = None
        self.has_crashed = False
        """By itself, so its threads may be finishing a file and its exit handlers telling a tracker."""
        self.is_void = False
        """It has found a library with the wrong settings, and stands still."""
        self.cleaned_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """After a failure."""
        self._had_handler = False

    def ask_to_end(self, number: int) -> None:
        self._had_handler = self.process.outlasts_sigterm  # A handler's first step may be to remove itself.
        has_saved = self.progress.last_save_state is LastSaveState.MADE
        if self.finished or self.is_void or (has_saved and self.progress.cells[Cell.HAS_IDLE_HANDLER]):
            self.process.send_signal(signal.SIGKILL)
        elif not self.has_crashed:
            self.process.send_signal(number)
            self.process.send_signal(signal.SIGCONT)
        self.progress.cells[Cell.IS_HALTED] = 0  # A handler may only set a flag, for the program to act on.
        if self._had_handler:  # Any other would begin one more step before the signal has reached it.
            self.progress.last_save_order = LastSaveOrder.GO_ON

    async def end(self, asked_at: float, grace: float, shutdown_timeout: float) -> None:
        async def is_over_after(seconds: float) -> bool:
            left, ends = max(0, asked_at + seconds - time.monotonic()), [self.process.gone, self.cleaned_up]
            return bool((await asyncio.wait(ends, timeout=left, return_when=asyncio.FIRST_COMPLETED))[0])

        if not await is_over_after(grace) and self._may_be_saving() and shutdown_timeout:
            what = "threads and exit handlers" if self.has_crashed else "signal handler"
            if shutdown_timeout > REMINDER_DELAY and not await is_over_after(REMINDER_DELAY):
                logger.info("waiting: rank %d gets up to %g s for its %s", self.rank, shutdown_timeout, what)
            if not await is_over_after(shutdown_timeout):
                logger.warning(
                    "rank %d has had %g s for its %s: killing it. FLYTE_ELASTIC_GRACE_SECONDS or --shutdown-timeout "
                    "gives it longer",
                    *(self.rank, shutdown_timeout, what),
                )
        self.process.kill()

    def _may_be_saving(self) -> bool:
        if self.finished or self.is_void:
            return False
        # In a program, any of its processes may have a handler.
        has_handler = self.process.spec.is_program or self._had_handler or self.process.outlasts_sigterm
        return self.has_crashed or (has_handler and not self.progress.cells[Cell.HAS_IDLE_HANDLER])


class Group:
    def __init__(
        self,
        preloader: Preloader,
        hang_timeout: float | None,
        post: Callable[[WorkersEnded | NewRoundWanted], None],
        journal: Journal,
    ) -> None:
        self._preloader = preloader
        self._hang_timeout, self._post, self._journal = hang_timeout, post, journal
        self._workers: dict[int, _Worker] = {}
        self._epilogue: tuple[Launcher, ProcessSpec] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._stopped_at: float | None = None
        self._asked_at: float | None = None
        self._oom_kills = 0
        self._reminder: asyncio.TimerHandle | None = None
        self._told: WorkersEnded | None = None
        self._alarm = Alarm(self._review)

    def start(
        self,
        specs: Sequence[ProcessSpec],
        has_epilogue: bool,
        traces: Mapping[int, bytes],
        standbys: StandbyGroup | None,
    ) -> None:
        def adopt(process: Process) -> None:
            worker = self._workers[process.spec.rank] = _Worker(process)
            if worker.rank in traces:
                worker.progress.trace[:] = traces[worker.rank]
            if standbys:
                worker.progress.cells[Cell.LAST_BEAT] = time.monotonic()  # Its pause was no hang.

        async def start() -> None:
            if standbys:
                await standbys.promote(specs, adopt, self._on_event)
            else:
                for launcher, spec in await self._preloader.place(specs):
                    adopt(Process(launcher, spec, self._on_event))
            if has_epilogue:
                spec = dataclasses.replace(specs[0], is_epilogue=True, is_program=False, routes=OURS)
                self._epilogue = self._preloader.launcher, spec

        self._oom_kills = oom_kills()
        self._starting = start_task("workers", start())
        if self._hang_timeout:
            self._reminder = asyncio.get_running_loop().call_later(self._hang_timeout, self._name_untimed_ranks)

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
        """Gives the workers' stacks. They then stand still, with their connections open, until asked to end."""
        self._stop_the_round()
        return await collect_stacks([(w.process, w.progress) for w in self._workers.values() if not w.finished])

    async def save_last_step(self) -> None:
        """Returns once every rank of the job has saved a step and stands still, or as soon as that cannot be."""
        workers = [*self._workers.values()]
        while not (self._stopped_at or any(each.failure or each.returned_at or each.finished for each in workers)):
            states = {worker.progress.last_save_state for worker in workers}
            if LastSaveState.NOT_OFFERED in states or LastSaveState.OFFERED not in states:
                return
            for worker in workers:
                worker.progress.last_save_order = LastSaveOrder.SAVE
            await asyncio.sleep(0.01)

    def ask_to_end(self, number: int) -> None:
        """Sends that signal, once."""
        if self._asked_at is None:
            self._stop_the_round()
            self._asked_at = time.monotonic()
            for worker in self._workers.values():
                worker.ask_to_end(number)

    async def end(self, grace: float, shutdown_timeout: float) -> bool:
        """Kills each worker when its time since `ask_to_end` is up. Tells whether they are gone."""
        assert self._asked_at is not None, "workers are asked first"
        await together(worker.end(self._asked_at, grace, shutdown_timeout) for worker in self._workers.values())
        return await self.until_gone(KILL_TIMEOUT)

    async def until_gone(self, timeout: float | None = None) -> bool:
        return await until_gone([worker.process for worker in self._workers.values()], timeout)

    def close(self) -> None:
        self._stop_the_round()
        self._alarm.set(None)
        while self._workers:
            self._workers.popitem()[1].process.close()

    def _stop_the_round(self) -> None:
        self._stopped_at = self._stopped_at or time.monotonic()
        if self._starting:
            self._starting.cancel()  # Or the preloader could take these ranks for the next round's.
        if self._reminder:
            self._reminder.cancel()

    def _name_untimed_ranks(self) -> None:
        running = (worker for worker in self._workers.values() if not (worker.finished or worker.returned_at))
        if ranks := [worker.rank for worker in running if worker.rank != _EPILOGUE and not worker.progress.beats]:
            logger.info("hang_timeout does not apply to %s yet: it starts with the first progress", name_ranks(ranks))

    def _on_event(self, process: Process, event: WorkerEvent) -> None:
        spec = process.spec
        if (worker := self._workers.get(_EPILOGUE if spec.is_epilogue else spec.rank)) is None:
            return
        if event.kind == "waiting":
            logger.warning("rank %d has come to its end, and waits for %s", spec.rank, event.awaited)
        elif event.kind == "finished" and not worker.returned_at:
            worker.cleaned_up.set_result(None)
        elif worker.failure:
            return
        elif event.kind in ("imported", "mismatch"):
            self._preloader.hear(process, event)
            if event.kind == "mismatch" and not event.starts_over:
                worker.is_void = True
                self._post(NewRoundWanted())
        elif event.kind == "progress" or (event.kind == "standby" and worker.progress.beats):
            self._journal.training()
        elif event.kind == "verified" or event.kind == "inexact" or event.kind == "batch":
            self._journal.checked(event.kind, event.number, event.verdict)
        elif event.kind == "returned":
            worker.returned_at = time.monotonic()
        elif event.kind == "finished" or (event.kind == "exit" and self._is_success(worker, event.number)):
            worker.finished = True
        elif event.kind in ("failed", "exit") and not self._is_our_doing(event):
            output = process.last_output
            evidence = process.abort_reason, spec.is_program, oom_kills() > self._oom_kills
            failure = event.failure or describe_exit(event.number, spec.rank, spec.host, output, *evidence)
            worker.failure = replace(failure, output=output)
            worker.has_crashed = event.kind == "failed" and not failure.symptom
        self._review()

    def _is_success(self, worker: _Worker, status: int) -> bool:
        """A library that crashes at exit loses nothing, but a kill may cut short a process that still writes."""
        if worker.returned_at:
            return worker.finished or status not in (-signal.SIGKILL, -signal.SIGTERM)
        return worker.process.spec.is_program and status == 0 and not self._stopped_at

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
            self._post(news)

    def _check_clock(self, worker: _Worker) -> float | None:
        """Gives the time at which it needs another look."""
        if worker.finished or worker.failure or not (self._hang_timeout and worker.progress.beats):
            return None
        since = max(worker.progress.last_beat, worker.returned_at + CLEAN_UP_ALLOWANCE if worker.returned_at else 0)
        if (deadline := since + self._hang_timeout) > time.monotonic():
            return deadline
        message, process = f"made no progress for hang_timeout={self._hang_timeout:g} s", worker.process
        worker.failure = Failure(
            "hang", message, time.time(), process.spec.host, worker.rank, output=process.last_output
        )
        return None
