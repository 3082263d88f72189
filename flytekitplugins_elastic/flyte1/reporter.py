"""Keeps the report up to date: the events file on each node, and the Deck on one."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from flytekit import Deck
from flytekit.core.context_manager import FlyteContext, FlyteContextManager

from ..engine.agent.journal import Event, Journal
from ..log import logger
from ..report.page import render
from ..report.timeline import Timeline, duration
from ..system import start_thread
from .placement import is_on_cluster
from .storage import Storage

EVENTS_FILE = "elastic-events.jsonl"
PUBLISH_INTERVAL = 10.0


class _LiveDeck(Deck):
    def __init__(self, html: Callable[[], str]) -> None:
        super().__init__("Elastic", auto_add_to_deck=False)
        self._render = html

    @property
    def html(self) -> str:
        return self._render()


class Reporter:
    def __init__(self, ctx: FlyteContext, with_deck: bool) -> None:
        self._ctx, self._with_deck = ctx, with_deck
        chosen = os.environ.get("FLYTE_ELASTIC_EVENTS")
        self._path = Path(chosen or os.path.join(ctx.file_access.get_random_local_directory(), EVENTS_FILE))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._inherited: list[Event] | None = None
        self._has_news, self._is_over = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self.journal = Journal(self._on_event)

    def publish_while(self, is_our_turn: Callable[[], bool]) -> None:
        if self._with_deck and self._ctx.user_space_params:
            self._ctx.user_space_params.decks.append(_LiveDeck(lambda: render(self._timeline())))
            start_thread("report", self._keep_publishing, is_our_turn)

    def finish(self) -> None:
        """On the node that stores the job's result. flytekit then stores the Deck, unless a local run has failed."""
        self.close()
        page = self._publish() if self._with_deck else None
        timeline = self._timeline()
        if not is_on_cluster(self._ctx) and timeline.restarts:
            logger.info(
                "%d restart%s cost %s, and %.0f%% of the run went into steps that were kept. Details: %s",
                *(timeline.restarts, "s" * (timeline.restarts > 1), duration(timeline.time_lost)),
                *(100 * timeline.goodput, page or self._path),
            )

    def close(self) -> None:
        self._is_over.set()
        self._has_news.set()

    def _on_event(self, event: Event) -> None:
        with contextlib.suppress(OSError), self._path.open("ab") as file:  # A full disk must not end the job.
            file.write(msgspec.json.encode(event) + b"\n")
        self._has_news.set()

    def _keep_publishing(self, is_our_turn: Callable[[], bool]) -> None:
        while self._has_news.wait() and not self._is_over.wait(1):
            self._has_news.clear()
            if is_our_turn():
                self._publish()
                self._is_over.wait(PUBLISH_INTERVAL)

    def _events(self) -> list[Event]:
        inherited = self._inherited or []
        return inherited + [e for e in list(self.journal.events) if not inherited or e.time > inherited[-1].time]

    def _timeline(self) -> Timeline:
        return Timeline(self._events(), time.time())

    def _publish(self) -> Path | None:
        with self._lock:
            try:
                if is_on_cluster(self._ctx):
                    self._upload()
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
                self._inherited += (msgspec.json.decode(line, type=Event) for line in lines)
        filesystem.pipe_file(path, b"".join(msgspec.json.encode(event) + b"\n" for event in self._events()))
        FlyteContextManager.current_context()  # Makes the base context, which a new thread lacks.
        state = self._ctx.execution_state.with_params(user_space_params=params)
        with FlyteContextManager.with_context(self._ctx.with_execution_state(state)):
            Deck.publish()
