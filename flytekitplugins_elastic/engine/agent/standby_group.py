"""One node's standby workers for one plan. Their life has these steps.

start     They run the program's set-up beside training, with a store of their own. Their output is held back.
pause     Each stops by itself, at its first use of `checkpoint` or before a side effect.
check     Once the last round's workers are gone, each looks whether a file that it has read has changed.
promote   Each is checked again, gets its round's variables, and goes on as an ordinary worker.
discard   Otherwise they end. Nothing that they do before promotion counts as a failure of the job.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Sequence

import psutil
from msgspec.structs import replace

from ...system.log import logger
from ...system.threads import in_thread, is_set_within, start_task
from ..output import HIDDEN
from ..protocol import node_io as io
from ..protocol.blame import name_ranks
from ..protocol.leader import KILL_TIMEOUT
from ..protocol.standby_leader import PAUSE_PATIENCE
from ..protocol.texts import shorten
from ..rendezvous.stores import RoundStore
from ..standby import gpus, pacing
from ..standby.promotion import StandbyNews, encode_order
from ..worker.failures import describe_exit
from ..worker.wire import WorkerEvent
from .preloader import Preloader
from .process import Process, ProcessSpec, until_gone

CHECK_TIMEOUT = 5.0
PROMOTION_TIMEOUT = 60.0
"""A standby that has not paused may still be starting its interpreter, or in a long call that holds the GIL."""
EXIT_TIMEOUT = 1.0
"""A standby that is discarded gets this long to remove its temporary files."""
MEMORY_CHECK_INTERVAL, STALE_CHECK_INTERVAL = 0.25, 30.0
MAX_REASON = 400

OnEvent = Callable[[Process, WorkerEvent], None]


@dataclasses.dataclass
class _Standby:
    process: Process
    orders: int
    paused_at: str = ""
    gpu_bytes: int | None = None
    unanswered: int = 0


class StandbyGroup:
    """It posts what becomes of them, and raises nothing."""

    def __init__(
        self, plan_id: str, store: RoundStore | None, preloader: Preloader, post: Callable[[io.StandbyEvent], None]
    ) -> None:
        self.plan_id, self.store, self._preloader, self._post = plan_id, store, preloader, post
        self._standbys: dict[int, _Standby] = {}
        """Those that have yet to confirm their promotion."""
        self._processes: list[Process] = []
        """Those that no round has taken over."""
        self._tasks: list[asyncio.Task[None]] = []
        self._pacing: asyncio.Task[None] | None = None
        self._has_started, self._has_answered = asyncio.Event(), asyncio.Event()
        self._has_paused, self._have_all_paused = asyncio.Event(), asyncio.Event()
        self.is_discarded = False
        self._on_promoted_event: OnEvent | None = None

    def start(self, specs: Sequence[ProcessSpec], gives_way: bool) -> None:
        self._post(io.StandbysStarted(self.plan_id, self.store.port if self.store else 0))
        chores = self._launch(specs), self._mind_memory(), self._mind_reads(), self._describe_pause()
        self._tasks = [start_task("standbys", each) for each in chores]
        if gives_way:
            self._pacing = start_task("standbys", pacing.give_way(self._signal_the_busy))

    async def check(self) -> None:
        """Any that has paused, and is stale or silent, has been posted as a failure by the time that this returns."""
        self._stop_pacing()
        self._ask_for_a_check()
        if not await is_set_within(self._has_answered, CHECK_TIMEOUT):
            self._fail(f"a standby gave no answer within {CHECK_TIMEOUT:g} s")

    async def gpu_bytes(self) -> int:
        """The most that they take of any one GPU."""
        await self.check()
        sizes = (each.gpu_bytes for each in self._standbys.values())
        return max((size + gpus.CONTEXT for size in sizes if size is not None), default=0)

    async def promote(self, specs: Sequence[ProcessSpec], adopt: Callable[[Process], None], on_event: OnEvent) -> None:
        """From its own confirmation on, each worker's events go to `on_event`."""
        await self._has_started.wait()
        self._stop_watching()
        self._on_promoted_event = on_event
        for spec in specs if self._standbys else ():
            process = (standby := self._standbys[spec.rank]).process
            variables = {name: value for name, value in spec.env.items() if process.spec.env.get(name) != value}
            process.promote(spec)
            adopt(process)
            self._processes.remove(process)
            self._order(standby, encode_order(variables))
        self._tasks.append(start_task("standbys", self._mind_promotion()))

    def discard(self) -> None:
        self.is_discarded = True
        self._stop_watching()
        while self._standbys:
            os.close(self._standbys.popitem()[1].orders)  # That tells it to end.
        self._has_started.set()
        self._has_answered.set()

    async def close(self) -> None:
        """Discards those that no round has, and waits until their memory is free."""
        self.discard()
        processes, self._processes = self._processes, []
        await until_gone(processes, EXIT_TIMEOUT)
        for process in processes:
            process.close()
        await until_gone(processes, KILL_TIMEOUT)
        if self.store:  # Last, or they would complain of it.
            self.store.close()

    async def _launch(self, specs: Sequence[ProcessSpec]) -> None:
        try:
            for launcher, spec in await self._preloader.place(specs):
                theirs, ours = os.pipe()
                with contextlib.ExitStack() as on_failure, open(theirs, "rb"):
                    on_failure.callback(os.close, ours)
                    spec = dataclasses.replace(spec, is_standby=True, routes=HIDDEN, extra_fds=[theirs])
                    self._processes.append(process := Process(launcher, spec, self._on_event))
                    on_failure.pop_all()
                self._standbys[spec.rank] = _Standby(process, ours)
        except Exception as error:
            self._fail(f"standbys could not be started: {error}")
        self._has_started.set()

    def _on_event(self, process: Process, event: WorkerEvent) -> None:
        if (standby := self._standbys.get(rank := process.spec.rank)) is None:
            return
        if event.standby:
            self._on_news(standby, event.standby)
        elif event.kind == "imported":
            self._preloader.hear(process, event)
        elif event.kind == "mismatch":
            self._preloader.hear(process, event)
            self._fail(f"the standby for rank {rank} sets {event.variable} before it imports {event.library}")
        elif event.kind == "returned":
            self._fail(f"the standby for rank {rank} came to its end without using checkpoint")
        elif event.kind in ("failed", "exit"):
            evidence = process.last_output, process.abort_reason, process.spec.is_program
            failure = event.failure or describe_exit(event.number, rank, process.spec.host, *evidence)
            logger.debug("the standby for rank %d ended:\n%s\n%s", rank, process.last_output, failure.trace)
            self._fail(f"the standby for {replace(failure, rank=rank, host=process.spec.host).headline}")

    def _on_news(self, standby: _Standby, news: StandbyNews) -> None:
        process = standby.process
        match news.kind:
            case "paused" if not standby.paused_at:
                standby.paused_at, standby.gpu_bytes = news.text, news.gpu_bytes
                are_all = all(each.paused_at for each in self._standbys.values())
                if are_all or not self._has_paused.is_set():
                    self._post(io.StandbysPaused(self.plan_id, are_all))
                self._has_paused.set()
                if are_all:
                    self._stop_pacing()
                    self._have_all_paused.set()
            case "checked":
                standby.gpu_bytes, standby.unanswered = news.gpu_bytes, standby.unanswered - 1
                self._count_answers()
            case "stale":
                self._fail(f"the standby for rank {process.spec.rank} is stale: {news.text}")
            case "promoted" if self._on_promoted_event:
                process.on_event = self._on_promoted_event
                os.close(self._standbys.pop(process.spec.rank).orders)
                process.on_event(process, WorkerEvent("standby"))

    def _fail(self, why: str) -> None:
        if not self.is_discarded:
            self._post(io.StandbysFailed(self.plan_id, shorten(why.partition("\n")[0], MAX_REASON)))
            self.discard()

    def _ask_for_a_check(self) -> None:
        for standby in self._standbys.values():
            standby.unanswered += 1
            self._order(standby, encode_order())
        self._count_answers()

    def _count_answers(self) -> None:
        is_awaited = any(each.paused_at and each.unanswered for each in self._standbys.values())
        (self._has_answered.clear if is_awaited else self._has_answered.set)()

    def _order(self, standby: _Standby, order: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # The news of its end is on its way.
            os.write(standby.orders, order)

    def _signal_the_busy(self, number: int) -> None:
        for standby in self._standbys.values():
            if number == signal.SIGCONT or not standby.paused_at:
                standby.process.send_signal(number)

    def _stop_pacing(self) -> None:
        if self._pacing and self._pacing.cancel():
            self._signal_the_busy(signal.SIGCONT)
        self._pacing = None

    def _stop_watching(self) -> None:
        self._stop_pacing()
        for task in self._tasks:
            task.cancel()

    async def _mind_memory(self) -> None:
        while not (shortage := pacing.memory_shortage()):
            await asyncio.sleep(MEMORY_CHECK_INTERVAL * (4 if self._have_all_paused.is_set() else 1))
        self._fail(f"memory is short: {shortage}")

    async def _mind_promotion(self) -> None:
        await asyncio.sleep(PROMOTION_TIMEOUT)
        if self._standbys:
            self._fail(f"a standby gave no answer within {PROMOTION_TIMEOUT:g} s")

    async def _mind_reads(self) -> None:
        """So that stale standbys are replaced before they are needed."""
        await self._have_all_paused.wait()
        while True:
            await asyncio.sleep(STALE_CHECK_INTERVAL)
            self._ask_for_a_check()
            await self._has_answered.wait()

    async def _describe_pause(self) -> None:
        await self._has_paused.wait()
        await is_set_within(self._have_all_paused, PAUSE_PATIENCE)
        standbys, ranks = list(self._standbys.values()), defaultdict(list)
        for standby in standbys:
            where = f"paused {standby.paused_at}" if standby.paused_at else "not paused yet"
            ranks[where].append(standby.process.spec.rank)
        size = await in_thread("standbys", _own_memory, [each.process.pid for each in standbys if each.process.pid])
        cost = f"{size >> 20:,} MiB of memory"
        if on_gpus := [each.gpu_bytes for each in standbys if each.gpu_bytes is not None]:
            cost += f", {sum(on_gpus) >> 20:,} MiB of GPU memory and their CUDA contexts"
        places = "; ".join(f"{name_ranks(each)} {where}" for where, each in ranks.items())
        logger.info("the standby workers take %s: %s", cost, places)


def _own_memory(pids: Sequence[int]) -> int:
    """What the processes' end would free."""
    size = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            size += psutil.Process(pid).memory_full_info().uss
    return size
