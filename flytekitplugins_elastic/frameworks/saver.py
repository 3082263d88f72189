"""The checkpoints of a Trainer's run: when to save one, and what every library's has in common."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.client.fingerprint import is_compared
from ..checkpoint.client.last_save import last_save
from ..checkpoint.client.session import current_session
from ..engine.worker.failures import SetupError
from ..system import cuda
from ..system.log import logger
from . import ranks
from .kept_files import KeptFiles
from .options import RunOptions
from .pace import Pace
from .runs import TrainingRun
from .trace import Trace

_UNCOMPARED = ("trainer", "resumable", "files")
"""Logs and timers differ between ranks, so they are not compared. Rank 0's are saved."""


class Box:
    """Takes whatever was saved in its place. Tensors of `contents` that match the saved ones are filled in place."""

    def __init__(self, contents: Any = None) -> None:
        self.contents = contents

    def state_dict(self) -> Any:
        return self.contents

    def load_state_dict(self, contents: Any) -> None:
        self.contents = contents


@dataclass
class Snapshot:
    shared: dict[str, Any] = field(default_factory=dict)
    progress: dict[str, Any] | None = None
    """What is needed to plan a resume. None before training has begun."""
    own: dict[str, Any] = field(default_factory=dict)
    """This rank's small values, which every node gets."""
    per_rank: Any = None


class Saver:
    def __init__(self, library: str, kind: type, options: RunOptions) -> None:
        self.options, self._session = options, current_session()
        self.run = TrainingRun(self._session, options.name, library, kind.__name__)
        saved = self.run.load({"resumable": {}, "ranks": None})
        self._rows: Iterable[Any]
        head, self._rows = (saved["resumable"], saved["ranks"]) if saved else ({}, ())
        self.progress: dict[str, Any] | None = head.get("progress")
        """That of the snapshot to resume from, or None if training starts from the beginning."""
        self.own: dict[str, Any]
        self.own, self.is_own = ranks.unpack(saved["ranks"]) if saved else ({}, False)
        self.step: int = head.get("step", 0)
        """The newest that is saved."""
        self.is_first_start = saved is None
        is_same_job = head.get("job") == _job() and self._session.client.round > head["round"]
        self.is_stop_final = saved is not None and (is_same_job or self.run.has_been_followed())
        """Whether the run stays stopped if a callback has stopped it."""
        self.files = KeptFiles(head.get("files", {}), lambda: self.read("files"))
        is_resumed = self.progress is not None
        self.trace = Trace(head.get("trace") if self.is_own and is_resumed else None, is_resumed, self.run.start)
        self._pace, self._exchange = Pace(**head.get("pace", {})), ranks.Exchange()
        self._last: tuple[int, float] | None = None
        self._cost, self._saves, self._seconds_waited = 0.0, 0, self._session.seconds_waited

    def load(self, into: dict[str, Any]) -> None:
        self._session.load_keys(into, self.run.name)

    def read(self, key: str) -> Any:
        self.load({key: (box := Box())})
        return box.contents

    def read_per_rank(self) -> Any:
        return self._session.load_per_rank(run=self.run.name) if self.is_own else None

    def own_of_every_rank(self) -> list[dict[str, Any]]:
        return [ranks.read(row) for row in self._rows]

    def is_due(self, step: int) -> bool:
        """The step that a worker starts from is saved already, or needs no saving."""
        self._last = self._last or (step, time.perf_counter())
        return last_save.poll() or step - self._last[0] >= (self.options.every or self._pace.interval)

    def save_the_start(self) -> None:
        """Of the run's loggers alone, so that a restart before the first save opens the same ones."""
        if self.progress is None:
            self.save(0, Snapshot)
            self._last, self._cost = None, 0.0
            ranks.wait_for_all()

    def save(self, step: int, describe: Callable[[], Snapshot], is_last: bool = False) -> None:
        cuda.wait_for_kernels()  # The kernels that are still queued belong to the step's time.
        began = time.perf_counter()
        last_step, last_time = self._last or (step, began)
        before, self._seconds_waited = self._seconds_waited, self._session.seconds_waited
        stall = self._seconds_waited - before  # Of the optimizer, for the last save's copy.
        snapshot, step_seconds = describe(), (began - last_time - stall) / max(1, step - last_step)
        news, switches, exchange = self.files.news(), self._session.last_steps.switches, self._exchange
        numbers = [switches, -switches, len(news), self._cost and self._cost + stall, -exchange.seconds, step_seconds]
        rows, numbers = exchange.run(snapshot.own, [*numbers, *self.trace.findings()])
        began += exchange.seconds
        most, fewest, size_of_news, cost, quickest, step_seconds, *findings = numbers
        if most != -fewest:  # The ranks would number this step differently, and it would never be complete.
            raise SetupError("Only some ranks have called checkpoint.save: beside resumable, call it on every rank.")
        # Only the shortest time in the collective counts. The rest is a wait that the next one would have anyway.
        self._pace.update(cost and cost - quickest, step_seconds)
        self.trace.conclude(findings, is_last)
        self.files.share(news, int(size_of_news))
        head = self.run.describe() | {
            "progress": snapshot.progress,
            "pace": vars(self._pace),
            "step": step,
            "job": _job(),
            "round": self._session.client.round,
            "files": self.files.sizes,
            "trace": self.trace.state(),
        }
        state = snapshot.shared | {"resumable": head, "ranks": rows, "files": self.files.contents}
        trains_on = not (is_last or last_save.is_due)
        self._session.save(state, step, snapshot.per_rank, _UNCOMPARED, trains_on, self.run.name, is_last)
        self.step, self._last = step, (step, time.perf_counter())
        self._saves, seconds = self._saves + 1, self._last[1] - began
        # The few saves at which the ranks' states are compared cost several times what the others do.
        self._cost = 0.0 if is_compared(self._saves) else seconds
        logger.debug("saved step %d in %.1f ms: the next in %d steps", step, 1000 * seconds, self._pace.interval)
        if is_last:
            last_save.withdraw()
        last_save.pause()


def may_stop_on_sigterm() -> bool:
    """A run that a handler of the program's own has stopped is not over, and nothing else tells it from one that is."""
    handler = signal.getsignal(signal.SIGTERM)
    handlers = getattr(handler, "signal_handlers", [handler])  # Lightning calls several.
    modules = (getattr(each, "__module__", None) or "" for each in handlers if callable(each))
    return not all(
        module.startswith(("lightning.", "pytorch_lightning.", "flytekitplugins_elastic.")) for module in modules
    )


def _job() -> str | None:
    return os.environ.get("TORCHELASTIC_RUN_ID", "")
