"""The sink that keeps the report up to date: the events file on each node, and the Deck on one."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from flytekit import Deck
from flytekit.core.context_manager import FlyteContext

from ..engine import Sink
from ..engine.protocol.events import Event
from ..log import logger
from ..report.page import render
from ..report.timeline import Timeline, duration
from . import internals
from .placement import is_on_cluster
from .storage import Storage

EVENTS_FILE = "elastic-events.jsonl"


class _LiveDeck(Deck):
    def __init__(self, html: Callable[[], str]) -> None:
        super().__init__("Elastic", auto_add_to_deck=False)
        self._render = html

    @property
    def html(self) -> str:
        return self._render()


class Reporter(Sink):
    def __init__(self, ctx: FlyteContext, with_deck: bool) -> None:
        self._ctx, self._with_deck = ctx, with_deck
        chosen = os.environ.get("FLYTE_ELASTIC_EVENTS")
        self._path = Path(chosen or os.path.join(ctx.file_access.get_random_local_directory(), EVENTS_FILE))
        self._own: list[Event] = []
        self._inherited: list[Event] | None = None
        self._publishing = threading.Lock()
        self._is_file_failing = False
        if with_deck and ctx.user_space_params:
            ctx.user_space_params.decks.append(_LiveDeck(lambda: render(self._timeline())))

    def record(self, events: Sequence[Event]) -> None:
        self._own += events
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.writelines(event.to_line() for event in events)
        except OSError as error:  # A full disk must not end the job.
            if not self._is_file_failing:
                logger.warning("cannot write events to %s: %s", self._path, error.strerror)
            self._is_file_failing = True

    def publish(self) -> None:
        self._publish()

    def finish(self) -> None:
        """On the node that has the job's result. flytekit then stores the Deck, unless a local run has failed."""
        page, timeline = self._publish(), self._timeline()
        if not is_on_cluster(self._ctx) and timeline.restarts:
            logger.info(
                "%d restart%s cost %s, and %.0f%% of the run went into steps that were kept. Details: %s",
                *(timeline.restarts, "s" * (timeline.restarts > 1), duration(timeline.time_lost)),
                *(100 * timeline.goodput, page or self._path),
            )

    def _events(self) -> list[Event]:
        inherited = self._inherited or []
        return inherited + [e for e in list(self._own) if not inherited or e.time > inherited[-1].time]

    def _timeline(self) -> Timeline:
        return Timeline(self._events(), time.time())

    def _publish(self) -> Path | None:
        if not self._with_deck:
            return None
        with self._publishing:
            try:
                if is_on_cluster(self._ctx):
                    contextvars.copy_context().run(self._upload)
                    return None
                page = self._path.with_suffix(".html")
                page.write_text(f'<!doctype html><meta charset="utf-8">{render(self._timeline())}', encoding="utf-8")
                return page
            except Exception as error:
                logger.warning("cannot publish the report: %r", error)
                return None

    def _upload(self) -> None:
        assert self._ctx.execution_state is not None and self._ctx.user_space_params is not None
        params = self._ctx.user_space_params.with_enable_deck(True).build()
        path = f"{params.output_metadata_prefix.rstrip('/')}/{EVENTS_FILE}"
        filesystem = Storage.of(self._ctx.file_access).filesystem(path)
        if self._inherited is None:  # From the pod that had rank 0 before.
            lines = filesystem.cat_file(path).splitlines() if filesystem.exists(path) else []
            self._inherited = []
            with contextlib.suppress(msgspec.DecodeError):
                self._inherited += map(Event.from_line, lines)
        filesystem.pipe_file(path, b"".join(event.to_line() for event in self._events()))
        state = self._ctx.execution_state.with_params(user_space_params=params)
        internals.begin_context_stack(self._ctx.with_execution_state(state).build())
        Deck.publish()
