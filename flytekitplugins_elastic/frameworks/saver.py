"""The checkpoints of a Trainer's run: when to save one, and what every library's has in common."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import cuda
from ..checkpoint.client.session import current_session
from ..engine.worker.failures import SetupError
from ..log import logger
from . import ranks
from .patches import refuse

BUDGET = 0.015
"""The share of the time that saves may take. It leaves room under 2% for the agent's part, which is not measured."""

_has_trained = False


@dataclass
class Pace:
    """The steps between two saves. Every rank feeds it the same numbers, and so saves the same steps."""

    interval: int = 1
    costs: list[float] = field(default_factory=list)

    def update(self, save_seconds: float, step_seconds: float) -> None:
        if save_seconds:
            # A worker's first saves also map their memory, and one slow save must not stretch the interval for long.
            self.costs = [*self.costs[-6:], save_seconds]
            needed = math.ceil(statistics.median_low(self.costs) / (BUDGET * max(step_seconds, 1e-6)))
            self.interval = min(needed, 4 * self.interval)


class Box:
    """Takes whatever was saved in its place. Tensors of `contents` that match the saved ones are filled in place."""

    def __init__(self, contents: Any = None) -> None:
        self.contents = contents

    def state_dict(self) -> Any:
        return self.contents

    def load_state_dict(self, contents: Any) -> None:
        self.contents = contents


class Saver:
    def __init__(self, library: str) -> None:
        global _has_trained
        if _has_trained:  # After a restart, the first would resume from the second's step.
            refuse("a second training run in one task", "give each run a task of its own")
        _has_trained, self._library, self._session = True, library, current_session()
        saved = self._session.load_keys({"resumable": {}, "ranks": None})
        if saved is not None and saved["resumable"].get("library") != library:
            raise SetupError(
                f"This job has a checkpoint that is not from a resumable Trainer of {library}: "
                "do not call checkpoint.save beside resumable, and give each kind of run its own checkpoint_path."
            )
        head = saved["resumable"] if saved else {}
        self.progress: dict[str, Any] | None = head.get("progress")
        """What the library's support saved to plan a resume, or None on a first start."""
        self.own: dict[str, Any]
        self.own, self.is_own = ranks.unpack(saved["ranks"]) if saved else ({}, False)
        self._pace = Pace(**head.get("pace", {}))
        self._last: tuple[int, float] | None = None
        self._cost = 0.0

    def load(self, into: dict[str, Any]) -> None:
        self._session.load_keys(into)

    def is_due(self, step: int) -> bool:
        """The step that a worker starts from is saved already, or needs no saving."""
        self._last = self._last or (step, time.perf_counter())
        return step - self._last[0] >= self._pace.interval

    def save(self, step: int, describe: Callable[[], tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]) -> None:
        """`describe` gives the shared state, the progress, and this rank's own state."""
        cuda.wait_for_kernels()  # The kernels that are still queued belong to the step's time.
        began = time.perf_counter()
        last_step, last_time = self._last or (step, began)
        state, progress, own = describe()
        packed, step_seconds = ranks.pack(own), (began - last_time) / max(1, step - last_step)
        waited = time.perf_counter()  # For the slowest rank, as the next collective would anyway.
        size, cost, step_seconds = ranks.largest([len(packed), self._cost, step_seconds])
        began += time.perf_counter() - waited
        self._pace.update(cost, step_seconds)
        head = {"library": self._library, "progress": progress, "pace": vars(self._pace)}
        state |= {"resumable": head, "ranks": ranks.gather(packed, size)}
        self._session.save(state, step, uncompared=("trainer", "resumable"))  # Of logs and timers, any rank's will do.
        self._last = step, time.perf_counter()
        self._cost = self._last[1] - began
        logger.debug("saved step %d in %.1f ms: the next in %d steps", step, 1000 * self._cost, self._pace.interval)
