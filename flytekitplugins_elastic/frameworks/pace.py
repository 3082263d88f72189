"""How often a Trainer's run is saved."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

SMALL_LOSS = 0.25
"""Seconds of training. Doing them again costs less than a restart does."""
BUDGET, CEILING = 0.015, 0.05
"""The share of the time that saves take where a fault then loses little, and the most that they may take."""


@dataclass
class Pace:
    """The steps between two saves. Every rank feeds it the same numbers, and so saves the same steps."""

    interval: int = 1
    costs: list[float] = field(default_factory=list)

    def update(self, save_seconds: float, step_seconds: float) -> None:
        if save_seconds:
            # A worker's first saves also map their memory, and one slow save must not stretch the interval for long.
            self.costs, step = [*self.costs[-6:], save_seconds], max(step_seconds, 1e-6)
            cheap, shortest = (math.ceil(statistics.median_low(self.costs) / step / each) for each in (BUDGET, CEILING))
            self.interval = min(cheap, max(shortest, int(SMALL_LOSS / step)), 4 * self.interval)
