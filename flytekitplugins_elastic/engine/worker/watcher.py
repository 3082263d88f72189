"""The thread that keeps a worker's counters up to date with what the program does not report itself."""

from __future__ import annotations

import _thread
import random
import time
from collections.abc import Callable, Sequence

from ... import progress
from ...progress.counter import Cell, ProgressCounter
from ..standby import promotion
from . import collectives, lightning_handler, transport
from .imports import hook
from .wire import WorkerEvent

WATCH_INTERVAL = 0.04
_PACKAGE = __name__.partition(".")[0]
_REPORTS_PROGRESS = {"checkpoint", "heartbeat", "log_metrics", "resumable", "progress", "frameworks"}
"""The public names that lead to heartbeats, and the modules that they are in."""


def start(counter: ProgressCounter, tell: Callable[[WorkerEvent], None], may_call_us: bool) -> None:
    watcher = _Watcher(counter, tell, may_call_us)
    hook.listen(watcher.note_import)
    # `threading` does not list it, so the program finds only its own.
    promotion.once_in_a_round(lambda: _thread.start_new_thread(watcher.run, ()))


class _Watcher:
    def __init__(self, counter: ProgressCounter, tell: Callable[[WorkerEvent], None], may_call_us: bool) -> None:
        self._counter, self._tell, self._may_call_us = counter, tell, may_call_us

    def note_import(self, module: str, names: Sequence[str], importer: str) -> None:
        package, _, inner = module.partition(".")
        # Work that travels by value imports what it uses as it is unpickled.
        if package == _PACKAGE and (importer.partition(".")[0] != _PACKAGE or importer == transport.__name__):
            wanted = {inner.partition(".")[0]} if inner else set(names)
            self._may_call_us |= not wanted or bool(wanted & {"*", *_REPORTS_PROGRESS})

    def run(self) -> None:
        cells, chance, finished = self._counter.cells, random.Random(), 0
        while True:
            time.sleep(WATCH_INTERVAL * chance.uniform(0.5, 1.5))  # Or it could fall into step with the training.
            before, finished = finished, collectives.poll(cells)
            if finished != before:
                self._note_progress()
            cells[Cell.HAS_IDLE_HANDLER] = lightning_handler.is_alone_under_resumable()
            if cells[Cell.IS_ASKED]:
                cells[Cell.IS_ASKED] = 0
                self._tell(WorkerEvent("collectives", collectives=collectives.newest_collectives()))

    def _note_progress(self) -> None:
        """A program that reports progress itself decides when the clock starts, so its start-up is not timed."""
        if self._counter.beats:
            self._counter.cells[Cell.LAST_BEAT] = time.monotonic()
        elif not self._may_call_us:
            progress.heartbeat()
