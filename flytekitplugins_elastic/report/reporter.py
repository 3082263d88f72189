"""The sink that keeps the report up to date: the events file on each node, and the page on one."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..checkpoint.format.location import BlobLocation, write_whole
from ..engine import Sink
from ..engine.protocol.events import Event, Readings
from ..system.log import logger
from .curves import Curves
from .page import render
from .timeline import Timeline, duration

EVENTS_FILE, CURVES_FILE = "elastic-events.jsonl", "elastic-curves.json"


def chosen_events_file() -> Path | None:
    return Path(chosen) if (chosen := os.environ.get("FLYTE_ELASTIC_EVENTS")) else None


def _summary(timeline: Timeline) -> str:
    restarts = "since this node joined, " * (timeline.rounds[0].number > 1)
    restarts += f"{timeline.restarts} restart{'s' * (timeline.restarts > 1)}"
    if timeline.goodput is None:
        return (
            f"{restarts} cost at least {duration(timeline.time_lost)}. How much work was done again is not known, "
            "since no step had been saved with checkpoint.save."
        )
    kept = f"{timeline.goodput:.0%} of the run went into steps that were kept"
    return f"{restarts} cost {duration(timeline.time_lost)}, and {kept}."


class Reporter(Sink):
    def __init__(self, events: Path | None, page: Path | None = None, shared: BlobLocation | None = None) -> None:
        """Through `shared`, a node that gets rank 0 takes the story over from the one that had it."""
        self._path, self._page, self._shared = events, page, shared
        self._details = page or events
        """The file that the last line points to."""
        self._own: list[Event] = []
        self._inherited: list[Event] | None = None
        self._earlier, self._curves, self._caught_up_in = Curves(), Curves(), -1
        """Of the rounds before this one, and of this one."""
        self._publishing, self._measuring = threading.Lock(), threading.Lock()
        self._is_file_failing = False

    def record(self, events: Sequence[Event]) -> None:
        self._own += events
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.writelines(event.to_line() for event in events)
        except OSError as error:  # A full disk must not end the job.
            if not self._is_file_failing:
                logger.warning("cannot write events to %s: %s", self._path, error.strerror)
            self._is_file_failing = True

    def measure(self, readings: Readings) -> None:
        with self._measuring:
            self._begin_round(readings.round)
            self._curves.add(readings)

    def publish(self) -> None:
        with self._publishing:
            try:
                if self._shared:
                    self._share(self._shared.filesystem(self._shared.folder), self._shared.folder.rstrip("/"))
                self.show()
            except Exception as error:
                logger.warning("cannot publish the report: %r", error)

    def show(self) -> None:
        """A front end also puts `html()` where its users look for it."""
        if self._page:
            self._page.parent.mkdir(parents=True, exist_ok=True)
            head = '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            self._page.write_text(head + self.html(), encoding="utf-8")

    def finish(self) -> None:
        """On the node that has the job's result."""
        self.publish()
        if (timeline := self._timeline()).restarts:
            logger.info("%s%s", _summary(timeline), f" Details: {self._details}" if self._details else "")

    def html(self) -> str:
        return render(self._timeline(), self._all_curves())

    def _begin_round(self, number: int) -> None:
        if number > self._curves.round:
            if self._curves.memory:  # Or this node has measured nothing in that round.
                self._earlier.extend(self._curves)
            self._curves = Curves(number)

    def _all_curves(self) -> Curves:
        with self._measuring:
            curves = copy.deepcopy(self._earlier)
            if self._curves.memory:
                curves.extend(self._curves)
        return curves

    def _events(self) -> list[Event]:
        inherited = self._inherited or []
        return inherited + [e for e in list(self._own) if not inherited or e.time > inherited[-1].time]

    def _timeline(self) -> Timeline:
        return Timeline(self._events(), time.time())

    def _share(self, filesystem: Any, folder: str) -> None:
        def read(name: str) -> bytes:
            return bytes(filesystem.cat_file(f"{folder}/{name}")) if filesystem.exists(f"{folder}/{name}") else b""

        if self._inherited is None:
            lines, self._inherited = read(EVENTS_FILE).splitlines(), []
            with contextlib.suppress(msgspec.DecodeError):
                self._inherited += map(Event.from_line, lines)
        if (number := max(event.round for event in self._own)) != self._caught_up_in:
            with contextlib.suppress(msgspec.DecodeError):
                stored = msgspec.json.decode(read(CURVES_FILE), type=Curves)
                with self._measuring:
                    self._begin_round(number)
                    self._earlier = stored if stored.round > self._earlier.round else self._earlier
            self._caught_up_in = number
        write_whole(filesystem, f"{folder}/{EVENTS_FILE}", b"".join(event.to_line() for event in self._events()))
        write_whole(filesystem, f"{folder}/{CURVES_FILE}", msgspec.json.encode(self._all_curves()))
