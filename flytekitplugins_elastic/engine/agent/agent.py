"""One node's agent: the loop that feeds the node's rules their events, and carries their actions out."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ...checkpoint.format.location import BlobLocation
from ...checkpoint.format.messages import CheckpointError
from ...checkpoint.server.blob.store import StoreTimeoutError
from ...checkpoint.server.node import NewsKind, Tier
from ...checkpoint.server.server import ADDRESS_VARIABLE, CheckpointServer
from ...system.log import logger
from ...system.threads import in_thread, loop_caller, start_task
from ..protocol import leader, node
from ..protocol import node_io as io
from ..protocol.messages import Failure, Offer, View
from ..protocol.node_state import NodeRules, NodeState, WorkersPhase
from ..protocol.texts import MAX_MESSAGE, shorten
from ..rendezvous.backends import open_membership
from ..rendezvous.clock import Alarm, now
from ..rendezvous.stores import RoundStore, cut_off_strangers
from ..secret import STORE_KEY
from ..spec import NodeSetupError, Outcome, Sink, Spec
from ..worker import transport
from ..worker.failures import SetupError, describe_exception
from .environment import worker_specs
from .gpu_memory import GpuMemory
from .group import Group
from .journal import Journal
from .life_record import LifeRecord
from .monitor import Monitor
from .preloader import Preloader
from .process import Launcher, ProcessSpec
from .standbys import Standbys

CHORE_INTERVAL = 5.0
LOG_INTERVAL = 120.0
CLAIM_RELEASE_TIMEOUT = 5.0

Locate = Callable[[], BlobLocation | None]


class Agent(contextlib.AsyncExitStack):
    """Entering it joins the job. Whatever ends the node, leaving it frees everything."""

    def __init__(
        self,
        spec: Spec,
        dump_work: Callable[[], int],
        locate: Locate,
        sink: Sink,
        launcher: Launcher,
        inbox: asyncio.Queue[io.NodeEvent],
    ) -> None:
        super().__init__()
        self._spec, self._dump_work, self._sink, self._launcher, self._inbox = spec, dump_work, sink, launcher, inbox
        self._locate, self._state = locate, NodeState()
        self._group: Group | None = None
        self._store: RoundStore | None = None
        self._newest_step = -1
        self._tasks: set[asyncio.Task[None]] = set()
        self._leaving: asyncio.Task[None] | None = None
        self.work: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """The pickled work, once the start method is ready too."""
        self.evicted = asyncio.Event()
        self._is_abandoned = False
        """Ctrl-C has come while the node was leaving, so nothing is waited for."""
        self.blob: BlobLocation | None = None

    async def __aenter__(self) -> Agent:
        spec, on_loop = self._spec, loop_caller()
        async with contextlib.AsyncExitStack() as stack:
            self._life = LifeRecord(spec.life_record)
            stack.callback(self._life.close)
            self._journal = Journal(
                self._sink, self._speaks_for_the_job, lambda: self._membership.is_current(), spec.output.uri
            )
            stack.push_async_callback(self._journal.close)
            self._membership = open_membership(spec.join, self._inbox.put_nowait)
            stack.push_async_callback(self._leave)
            host, is_current = self._membership.bind_host, self._membership.is_current
            report = partial(on_loop, self._note_step)
            self._checkpoints = CheckpointServer(host, spec.uploads, report, is_current, spec.extra_buffers)
            stack.callback(self._checkpoints.close)
            stack.push_async_callback(self._release_checkpoint_path)
            self._preloader = Preloader(spec, self._launcher)
            stack.push_async_callback(self._preloader.close)
            self._monitor = Monitor(spec.join.name, host if spec.join.nodes.max > 1 else None, self._journal)
            stack.callback(self._monitor.close)
            self._standbys = Standbys(self._membership, self._preloader, self._worker_specs, self._inbox.put_nowait)
            stack.push_async_callback(self._standbys.close)
            self._gpu_memory = GpuMemory(spec.env.get("CUDA_VISIBLE_DEVICES"), self._standbys.gpu_bytes)
            stack.push_async_callback(self._gpu_memory.close)
            stack.push_async_callback(self._end_workers)
            stack.callback(start_task("chores", self._do_chores()).cancel)
            stack.callback(start_task("logs", self._keep_storing_logs()).cancel)
            self.push_async_exit(stack.pop_all())
        return self

    async def run(self) -> Outcome:
        join, membership = self._spec.join, self._membership
        times = join.timeouts.join, join.timeouts.close, join.grace
        traits = membership.outage_spares_workers, self._life.defect, self._spec.keeps_last_step
        rules = NodeRules(membership.node.id, *times, *traits)
        alarm = Alarm(lambda: self._inbox.put_nowait(io.Tick()))
        event: io.NodeEvent = io.Tick()
        self.callback(alarm.set, None)
        while True:
            self._observe(event)
            self._state, actions = node.step(rules, self._state, event, now())
            alarm.set(self._state.wake_at)
            for action in actions:
                if isinstance(action, io.Exit):
                    if action.why:
                        logger.error("this node leaves the job: %s", action.why)
                    return self._outcome(action)
                self._perform(action)
            event = await self._inbox.get()

    @property
    def ending(self) -> io.ExitKind | None:
        return self._state.exit.kind if self._state.exit else None

    async def until_hurried(self) -> None:
        """After `run`: until a signal says that the user will wait no longer."""
        while not self._is_abandoned:
            self._is_abandoned = isinstance(await self._inbox.get(), io.Evicted | io.Interrupted)

    def _observe(self, event: io.NodeEvent) -> None:
        if isinstance(event, View) and self._state.exit is None:
            self._journal.saw(event)
            is_waiting = self._group is None and event.rank_of(self._state.status.offer) is None
            if is_waiting and event.members != self._state.view.members:
                self._checkpoints.allocate_ahead(_checkpoint_servers(event))
        elif isinstance(event, io.Evicted) and not self.evicted.is_set():
            self.evicted.set()
            self._life.close()  # The SIGKILL that may follow is no death of its own.
            logger.warning("got SIGTERM: leaving the job")
        elif isinstance(event, io.Interrupted):
            self._is_abandoned = self._state.exit is not None

    def _perform(self, action: io.NodeAction) -> None:
        match action:
            case io.Post(status, counters):
                self._membership.post(status, counters)
            case io.StartWorkers(view, offer):
                self._start_workers(view, offer)
            case io.StartStandbys(view):
                self._standbys.start(view)
            case io.DiscardStandbys():
                self._standbys.discard()
            case io.SayWaiting(why):
                self._journal.waiting(why)
            case io.Leave(is_evicted):
                self._leaving = start_task("leaving", self._leave_the_job(is_evicted))
            case _:
                self._tasks.add(task := start_task(type(action).__name__, self._answer(action)))
                task.add_done_callback(self._tasks.discard)

    async def _answer(self, action: io.NodeAction) -> None:
        answer: io.NodeEvent
        match action, self._group:
            case io.Prepare(), _:
                answer = io.Prepared(await self._prepare())
            case io.MakeOffer(), _:
                answer = io.Offered(await self._make_offer())
            case io.StopWorkers(grace), Group() as group:
                await self._stop_workers(group, grace)
                answer = io.WorkersStopped(group.failure)
            case io.HaltWorkers(), Group() as group:
                self._monitor.end_round()
                stacks = await group.halt()
                answer = io.WorkersStopped(group.failure, stacks, halted=True)
            case io.SaveLastStep(), Group() as group:
                await group.save_last_step()
                answer = io.LastStepSaved()
            case io.HandOver(), _:
                if self._spec.join.nodes.max > 1:
                    await asyncio.wrap_future(self._checkpoints.hand_over())
                answer = io.HandedOver()
            case io.Flush(), _:
                answer = io.Flushed(await self._flush())
            case io.Convert(failure), _:
                await self._journal.settle()
                outcome = self._outcome(io.Exit("failed" if failure else "succeeded", failure))
                await in_thread("convert", self._sink.convert, outcome)
                answer = io.Converted()
            case io.Store(), _:
                answer = await self._store_result()
            case io.CheckForResult(), _:
                answer = io.ResultChecked(bool(await self._ask_sink(self._sink.is_stored)))
            case io.MarkStarted(), _:
                answer = io.MarkedStarted(await self._ask_sink(self._sink.mark_started))
            case _:
                raise AssertionError(f"{action} has no place here")
        self._inbox.put_nowait(answer)

    async def _stop_workers(self, group: Group, grace: float) -> None:
        """The node's rules hear of each long wait as it begins, since the end of the job need not wait too."""
        self._checkpoints.let_saves_return()
        join, ending = self._spec.join, self.ending
        # torchrun passes Ctrl-C on as it came, and a program may save when it gets a KeyboardInterrupt.
        number = signal.SIGINT if ending == "interrupted" and self._spec.is_program else signal.SIGTERM
        group.ask_to_end(number)
        if ending == "evicted" and grace < join.shutdown_timeout and not await group.until_gone(grace):
            await asyncio.wrap_future(self._checkpoints.flush())  # The pod may be killed before the handlers are done.
        is_gone = await group.end(grace, join.shutdown_timeout)
        if self._gpu_memory.has_gpus and not (is_gone and await self._gpu_memory.is_free()):
            self._inbox.put_nowait(io.WorkersStopped(group.failure, releasing=True))
            deadline = time.monotonic() + leader.GPU_RELEASE_TIMEOUT
            if is_gone := await group.until_gone(leader.GPU_RELEASE_TIMEOUT):
                await self._gpu_memory.until_free(deadline)
        if not is_gone:
            self._inbox.put_nowait(io.WorkersStopped(group.failure, stuck=True))
            logger.warning("a worker is still there after SIGKILL: a driver or a disk may be stuck")
            await group.until_gone()
        self._monitor.end_round()

    async def _prepare(self) -> Failure | None:
        try:
            with contextlib.ExitStack() as on_failure:
                await self._use(
                    self._spec.blob
                )  # First, since even an attempt that cannot start must link to the last.
                on_failure.callback(os.close, work := await in_thread("prepare", self._dump_work))
                await self._use(self._locate())
                await self._launcher.until_ready()  # A node that offered sooner would keep all the others waiting.
                await self._gpu_memory.measure_baseline()
                self.push(on_failure.pop_all())
        except Exception as error:
            if not self._spec.outlasts_setup_errors:
                raise
            name = self._spec.join.name
            failure = replace(describe_exception(error, None, name), host=f"{name} could not start:", symptom=False)
            logger.warning("%s", failure.headline)
            return replace(failure, recoverable=True) if isinstance(error, NodeSetupError) else failure
        self.work.set_result(work)
        return None

    async def _use(self, blob: BlobLocation | None) -> None:
        if blob and not self.blob:
            try:
                await asyncio.wrap_future(self._checkpoints.use(blob))
            except CheckpointError as error:
                raise (NodeSetupError if isinstance(error, StoreTimeoutError) else SetupError)(str(error)) from None
            self.blob = blob

    async def _make_offer(self) -> Offer:
        if self._store:
            self._store.close()
        store = self._store = RoundStore(self._membership.bind_host)
        inventory = await asyncio.wrap_future(self._checkpoints.inventory())
        await self._standbys.check()
        return replace(store.offer(self._spec.nproc, inventory, self._newest_step), sample_port=self._monitor.port)

    def _note_step(self, kind: NewsKind, step: int, uri: str | None, tier: Tier | None) -> None:
        if kind == "checkpoint":
            self._newest_step = max(self._newest_step, step)
            self._life.saved(step)
            if (view := self._state.view).standby and self._state.standby.saved_in != view.round_id:
                self._inbox.put_nowait(io.StepSaved())
        self._journal.note_step(kind, step, uri, tier)

    def _start_workers(self, view: View, offer: Offer) -> None:
        node_rank = view.rank_of(offer)
        assert node_rank is not None and self._store is not None, "workers start on an invitation"
        standbys, as_workers_see_it = self._standbys.take(view) if view.promoted_plan else (None, view)
        if standbys and standbys.store:
            self._store.close()
            self._store, standbys.store = standbys.store, None
        else:
            self._store.enter_round(node_rank)
        nodes = _checkpoint_servers(view)
        self._checkpoints.begin_round(view.serial, node_rank, nodes, follows_failure=view.cause is not None)
        traces = {}
        if self._group:
            traces = {rank: bytes(counter.trace) for rank, counter in self._group.counters.items()}
            self._group.close()
        specs = self._worker_specs(as_workers_see_it, node_rank)
        has_epilogue = self._spec.join.nodes.max > 1 and transport.has_epilogue(self.work.result())
        group = Group(self._preloader, self._spec.hang_timeout, self._inbox.put_nowait, self._journal)
        group.start(specs, has_epilogue, traces, standbys)
        self._group = group
        self._monitor.begin_round(view, node_rank, lambda: group.counters)

    def _worker_specs(self, view: View, node_rank: int) -> list[ProcessSpec]:
        keys = {ADDRESS_VARIABLE: self._checkpoints.address, STORE_KEY: self._membership.cipher.derive("workers")}
        return worker_specs(self._spec, view, node_rank, self.work.result(), keys)

    async def _flush(self) -> Failure | None:
        view = self._state.view
        if why := await asyncio.wrap_future(self._checkpoints.flush(view.phase.is_ending and not view.cause)):
            text = f"The workers have finished, but their last checkpoint is not stored at checkpoint_path: {why}"
            return Failure("setup", shorten(text, MAX_MESSAGE), time.time(), recoverable=True)
        return None

    async def _store_result(self) -> io.Stored | io.StoreFailed:
        try:
            await in_thread("store", self._sink.store)
        except Exception as error:
            why = shorten(" ".join(str(error).split()) or repr(error), MAX_MESSAGE)
            logger.warning("cannot store the job's result: %s", why)
            return io.StoreFailed(why)
        return io.Stored()

    async def _ask_sink(self, question: Callable[[], bool]) -> bool | None:
        try:
            return await in_thread("sink", question)
        except Exception as error:
            logger.debug("the sink does not answer: %r", error)
            return None

    def _outcome(self, ending: io.Exit) -> Outcome:
        failure, result = ending.failure, None
        if self._group and ending.kind == "succeeded" and self._state.has_rank_zero:
            result = self._group.result_of(0)
        elif self._group and failure and failure.kind == "exception" and failure.host == self._spec.join.name:
            result = self._group.result_of(failure.rank)
        return Outcome(ending.kind, failure, ending.why, result)

    def _speaks_for_the_job(self) -> bool:
        """True of one node at a time, as long as this one hears from the job."""
        state = self._state
        is_in_touch = state.outage is None and self._membership.node.id not in state.view.dropped
        return state.has_rank_zero and is_in_touch and not state.view.phase.is_ending and state.exit is None

    async def _do_chores(self) -> None:
        while True:
            await asyncio.sleep(CHORE_INTERVAL)
            self._launcher.start_method.revive()
            ports = {self._membership.store_port, self._store and self._state.has_rank_zero and self._store.port}
            ports.add(self._standbys.store_port)
            await in_thread("strangers", cut_off_strangers, {port for port in ports if port})

    async def _keep_storing_logs(self) -> None:
        while self._spec.output.store:
            await asyncio.sleep(LOG_INTERVAL)
            await in_thread("logs", self._launcher.console.files.store)

    async def _release_checkpoint_path(self) -> None:
        join, ending = self._spec.join, self._state.exit
        is_whole_job = join.nodes.max == 1 or join.takes_rank_zero
        if self._spec.keeps_last_step and (is_whole_job or (ending and ending.kind in ("succeeded", "failed", "over"))):
            await asyncio.wait([asyncio.wrap_future(self._checkpoints.release())], timeout=CLAIM_RELEASE_TIMEOUT)

    async def _end_workers(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._group:
            if self._state.workers not in (WorkersPhase.RELEASING, WorkersPhase.STUCK):
                self._group.ask_to_end(signal.SIGTERM)
                timeout = 0 if self._is_abandoned else self._spec.join.shutdown_timeout
                await self._group.end(node.RESTART_GRACE, timeout)
            self._group.close()
        if self._store:
            self._store.close()

    async def _leave_the_job(self, is_evicted: bool) -> None:
        if is_evicted:
            await self._membership.announce_eviction()
        await self._membership.leave()

    async def _leave(self) -> None:
        async def hurry_on_a_signal() -> None:
            await self.until_hurried()
            self._membership.is_hurried.set()

        listening = start_task("signals", hurry_on_a_signal())
        if self.evicted.is_set():
            self._membership.is_hurried.set()
        try:
            await (self._leaving or self._membership.leave())
        finally:
            listening.cancel()


def _checkpoint_servers(view: View) -> list[tuple[str, int, object]]:
    return [(member.node.host, member.offer.nproc, member.offer.checkpoints) for member in view.members]
