"""The job's story as one node sees it: a line in the log and a record for each event."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Literal

from ...log import logger
from ..protocol.blame import name_ranks
from ..protocol.messages import Failure, Message, Phase, View

CHECKPOINT_MARKS = 100
"""About this many saves are recorded each time that the run's age grows by e, however many are made."""


class Event(Message, frozen=True):
    kind: Literal["begin", "waiting", "round", "training", "checkpoint", "stop", "end"]
    time: float
    text: str
    round: int = 0
    nodes: tuple[str, ...] = ()
    failure: Failure | None = None


class Journal:
    def __init__(self, on_event: Callable[[Event], None] = lambda _: None) -> None:
        self.events: list[Event] = []
        self.view = View()
        self._on_event = on_event
        self._lock = threading.RLock()
        self._unrecorded_save: Event | None = None
        self._began = self._last_recorded_save = time.time()
        self._training_in = ""
        self._stopped_at = 0.0
        self._record(Event("begin", self._began, "the node started"), logging.DEBUG)

    def saw(self, view: View) -> None:
        with self._lock:
            before, self.view = self.view, view
            same_round = view.round_id == before.round_id
            if before.phase is Phase.RUNNING and not (same_round and view.phase is Phase.RUNNING):
                self._stopped_at = time.time()
                self._record_last_save()
            # Why a round stopped is known only once all its nodes have.
            if self._stopped_at and view.phase is not Phase.STOPPING:
                self._stopped(before, view)
            if view.phase.is_ending and not before.phase.is_ending:
                text = "the job failed" if view.cause else "all workers finished"
                self._record(Event("end", time.time(), text, view.round, failure=view.cause))
            if view.phase is Phase.RUNNING and not same_round:
                self._started(view)
            if view.notice and view.notice != before.notice:
                self.waiting(view.notice)

    def waiting(self, why: str) -> None:
        self._record(Event("waiting", time.time(), f"waiting: {why}", self.view.round))

    def training(self) -> None:
        if self._training_in != self.view.round_id:
            self._training_in = self.view.round_id
            text = f"round {self.view.round} is training"
            self._record(Event("training", time.time(), text, self.view.round))

    def saved(self, step: int) -> None:
        with self._lock:
            now = time.time()
            self._unrecorded_save = Event("checkpoint", now, f"saved step {step}", self.view.round)
            if now - self._last_recorded_save > max(1, (now - self._began) / CHECKPOINT_MARKS):
                self._record_last_save()

    def _started(self, view: View) -> None:
        names = tuple(member.node.name for member in view.members)
        text = f"round {view.round} starts: {_count(view.world_size, 'worker')} on {_count(len(names), 'node')}"
        spent = f", {_count(view.restarts, 'restart')} spent" if view.restarts else ""
        self._record(Event("round", time.time(), text + spent, view.round, names))

    def _stopped(self, before: View, view: View) -> None:
        stopped_at, self._stopped_at = self._stopped_at, 0.0
        if view.phase.is_ending and not view.cause:
            return
        reason = view.reason.partition("\n")[0][:200] or "the store was lost"
        event = Event("stop", stopped_at, f"round {before.round} stopped: {reason}", before.round, failure=view.cause)
        # The job's last failure is raised, and logging it too would print it twice.
        self._record(event, logging.DEBUG if view.phase.is_ending else logging.INFO)
        if view.cause and not view.phase.is_ending:
            details = [view.cause.trace, *(f"{name_ranks(s.ranks)}:\n{s.text}" for s in view.cause.stacks)]
            if any(details):
                logger.info("%s", "\n".join(filter(None, details)))

    def _record_last_save(self) -> None:
        if self._unrecorded_save:
            event, self._unrecorded_save = self._unrecorded_save, None
            self._last_recorded_save = event.time
            self._record(event, logging.DEBUG)

    def _record(self, event: Event, level: int = logging.INFO) -> None:
        with self._lock:
            self.events.append(event)
        logger.log(level, "%s", event.text)
        self._on_event(event)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
