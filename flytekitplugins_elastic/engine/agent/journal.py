"""The job's story as one node sees it: a line in the log, and an event for the sink, each time something happens."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from ...checkpoint.server.node import NewsKind, Tier
from ...system.log import logger
from ...system.threads import in_thread, is_set_within, start_task
from ..protocol.blame import name_ranks
from ..protocol.events import Event, Readings, Straggler
from ..protocol.messages import Phase, StandbyView, Stop, View
from ..protocol.standby_leader import MAX_FAILURES
from ..protocol.texts import MAX_MESSAGE, shorten
from ..spec import Sink

CHECKPOINT_MARKS = 100
"""About this many saves are recorded each time that the run's age grows by e, however many are made."""
PUBLISH_DELAY, PUBLISH_INTERVAL = 1.0, 10.0
CURVE_INTERVAL = 60.0
"""How often the report of a long run is published when only its curves have changed."""
RECORD_TIMEOUT = 10.0
MAX_READINGS = 60
_NEWS = {
    "checkpoint": "saved step {}",
    "resumed": "resumed from step {}",
    "stored": "stored step {}",
    "diverged": "step {} has NaN or infinity where earlier steps had none, so the job goes back to before that",
}
_OPENING_NEWS = ("resumed", "diverged")


class Journal:
    def __init__(
        self, sink: Sink, speaks_for_the_job: Callable[[], bool], is_current: Callable[[], bool], logs: str | None
    ) -> None:
        self._sink, self._speaks_for_the_job, self._is_current = sink, speaks_for_the_job, is_current
        self._view = View()
        self._unrecorded: dict[NewsKind, Event] = {}
        self._began = self._last_recorded_save = time.monotonic()
        self._training_in = ""
        self._stopped_at = 0.0
        self._unsent: list[Event] = []
        self._readings: deque[Readings] = deque(maxlen=MAX_READINGS)
        self._readings_published_at = self._began
        self._has_unsent, self._is_settled, self._has_unpublished = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._tasks = start_task("journal", self._keep_sending()), start_task("report", self._keep_publishing())
        text = f"the node started, and keeps its logs in {logs}" if logs else "the node started"
        self._record(Event("begin", time.time(), text, uri=logs), logging.INFO if logs else logging.DEBUG)

    def saw(self, view: View) -> None:
        before, self._view = self._view, view
        same_round = view.round_id == before.round_id
        if before.phase is Phase.RUNNING and not (same_round and view.phase is Phase.RUNNING):
            self._stopped_at = time.time()
            self._record_last_save()
        # Why a round stopped is known only once all its nodes have.
        if self._stopped_at and view.phase is not Phase.STOPPING:
            self._stopped(before, view)
        for exclusion in view.excluded:
            if exclusion not in before.excluded:
                text = shorten(f"{exclusion.name} is excluded: {exclusion.why}", MAX_MESSAGE)
                self._record(Event("excluded", time.time(), text, view.round, (exclusion.name,)), logging.WARNING)
        if view.phase.is_ending and (not before.phase.is_ending or (view.cause and not before.cause)):
            text = "the job failed" if view.cause else "all workers finished"
            self._record(Event("end", time.time(), text, view.round, failure=view.cause))
        if view.phase is Phase.RUNNING and not same_round:
            self._started(view)
        if view.phase is Phase.RUNNING and view.standby:
            _log_standbys(view.round, view.standby, before.standby if same_round else None)
        if view.notice and view.notice != before.notice:
            self.waiting(view.notice)

    def waiting(self, why: str) -> None:
        self._record(Event("waiting", time.time(), f"waiting: {shorten(why, MAX_MESSAGE)}", self._view.round))

    def training(self) -> None:
        if self._training_in != self._view.round_id:
            self._training_in = self._view.round_id
            self._record(Event("training", time.time(), f"round {self._view.round} is training", self._view.round))

    def checked(self, kind: Literal["verified", "inexact", "batch"], step: int, text: str) -> None:
        event = Event(kind, time.time(), shorten(text, MAX_MESSAGE), self._view.round, step=step or None)
        self._record(event, logging.INFO if kind == "verified" else logging.WARNING)

    def measured(self, readings: Readings) -> None:
        self._readings.append(readings)
        self._send_soon()

    def straggler(self, found: Straggler, host: str) -> None:
        text = (
            f"rank {found.rank} on {host} is a straggler: the other ranks wait for it {found.share:.0%} of the time, "
            f"which cost {found.seconds:.1f} s of the last {found.seconds / found.share:.0f} s"
        )
        self._record(Event("straggler", time.time(), text, self._view.round, (host,), straggler=found), logging.WARNING)

    def note_step(self, kind: NewsKind, step: int, uri: str | None, tier: Tier | None) -> None:
        text = _NEWS[kind].format(step) + (f" at {uri}" if uri else "")
        self._unrecorded[kind] = Event(kind, time.time(), text, self._view.round, step=step, uri=uri, tier=tier)
        now = time.monotonic()
        if kind in _OPENING_NEWS or now - self._last_recorded_save > max(1, (now - self._began) / CHECKPOINT_MARKS):
            self._record_last_save()

    async def settle(self) -> None:
        """Waits until the sink has every event."""
        self._record_last_save()
        if not await is_set_within(self._is_settled, RECORD_TIMEOUT):
            logger.warning("the last events are left unrecorded, since that takes over %g s", RECORD_TIMEOUT)

    async def close(self) -> None:
        await self.settle()
        for task in self._tasks:
            task.cancel()

    def _started(self, view: View) -> None:
        names = tuple(member.node.name for member in view.members)
        text = f"round {view.round} starts: {_count(view.world_size, 'worker')} on {_count(len(names), 'node')}"
        spent = f", {_count(view.restarts, 'restart')} spent" if view.restarts else ""
        self._record(Event("round", time.time(), text + spent, view.round, names))

    def _stopped(self, before: View, view: View) -> None:
        stopped_at, self._stopped_at = self._stopped_at, 0.0
        if view.phase.is_ending and not view.cause:
            return
        stop = view.stop or Stop("store_lost")
        text = f"round {before.round} stopped: {stop.describe(view.cause)}"
        event = Event("stop", stopped_at, text, before.round, failure=view.cause, stop=stop)
        # The job's last failure is raised, and logging it too would print it twice.
        self._record(event, logging.DEBUG if view.phase.is_ending else logging.INFO)
        if view.cause and not view.phase.is_ending:
            details = [view.cause.trace, *(f"{name_ranks(s.ranks)}:\n{s.text}" for s in view.cause.stacks)]
            if any(details):
                logger.info("%s", "\n".join(filter(None, details)))

    def _record_last_save(self) -> None:
        for kind in list(self._unrecorded):
            self._record(self._unrecorded.pop(kind), logging.DEBUG)
            if kind not in _OPENING_NEWS:
                self._last_recorded_save = time.monotonic()

    def _record(self, event: Event, level: int = logging.INFO) -> None:
        logger.log(level, "%s", event.text)
        self._unsent.append(event)
        self._send_soon()

    def _send_soon(self) -> None:
        self._is_settled.clear()
        self._has_unsent.set()

    async def _keep_sending(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            events, readings, self._unsent = self._unsent, [*self._readings], []
            self._readings.clear()
            await in_thread("record", self._send, events, readings)
            now = time.monotonic()
            if events or now - self._readings_published_at > min(CURVE_INTERVAL, (now - self._began) / 10):
                self._readings_published_at = now
                self._has_unpublished.set()
            if not self._has_unsent.is_set():
                self._is_settled.set()

    def _send(self, events: list[Event], readings: list[Readings]) -> None:
        if events:
            self._sink.record(events)
        for each in readings:
            self._sink.measure(each)

    async def _keep_publishing(self) -> None:
        while await self._has_unpublished.wait():
            await asyncio.sleep(PUBLISH_DELAY)  # A restart is over by then.
            self._has_unpublished.clear()
            if self._speaks_for_the_job():
                await in_thread("publish", self._publish)
                await asyncio.sleep(PUBLISH_INTERVAL)

    def _publish(self) -> None:
        try:
            is_current = self._is_current()
        except Exception as error:
            return logger.warning("cannot publish the report: %r", error)
        if is_current:
            self._sink.publish()


def _log_standbys(number: int, standby: StandbyView, before: StandbyView | None) -> None:
    """`before` is None as the round starts."""
    if before is None:
        if standby.promoted:
            logger.info("round %d starts from standby workers", number)
        elif number > 1:
            logger.info("round %d starts without standby workers: %s", number, standby.fallback)
    elif standby.failures > before.failures:
        outlook = "new ones follow" if standby.failures < MAX_FAILURES else "this round gets no more"
        logger.warning("the standby workers are discarded, and %s: %s", outlook, standby.why)
    elif standby.why and standby.why != before.why:
        logger.info("there are no standby workers: %s", standby.why)
    elif standby.plan and not (before.plan and before.plan.id == standby.plan.id):
        nodes = _count(len(standby.plan.members), "node")
        logger.info("standby workers start for a round on %s, while this round trains on", nodes)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
