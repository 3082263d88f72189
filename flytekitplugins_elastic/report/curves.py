"""The curves of a run, in a size that does not depend on its length."""

from __future__ import annotations

import itertools
import math
from operator import itemgetter

from msgspec import Struct, field

from ..engine.protocol.events import Readings

Point = tuple[float, float | None]
"""None stands for a value that is not finite."""

MAX_CURVES, MAX_CHARTED_NODES, MAX_RESTARTS = 64, 512, 1000
NODE_COLUMNS = 20


class Curve(Struct):
    points: list[Point] = []
    columns: int = 250

    def add(self, x: float, y: float | None) -> None:
        """It replaces any points from `x` on, as a step that is done again should."""
        while self.points and self.points[-1][0] >= x:
            self.points.pop()
        self.points.append((x, y if y is not None and math.isfinite(y) else None))
        if len(self.points) > 4 * self.columns + 2:
            self._thin()

    def _thin(self) -> None:
        """Each column keeps its lowest point, its highest and one gap. An average would hide a spike."""
        first, *middle, last = self.points
        width, kept = (last[0] - first[0]) / self.columns, []
        for _, group in itertools.groupby(middle, lambda point: (point[0] - first[0]) // width):
            column = list(group)
            finite = sorted((point for point in column if point[1] is not None), key=itemgetter(1))
            gaps = [point for point in column if point[1] is None]
            kept += sorted({*finite[:1], *finite[-1:], *gaps[:1]}, key=itemgetter(0))
        self.points = [first, *kept, last]


class Curves(Struct):
    round: int = 0
    metrics: dict[str, Curve] = {}
    """By step. The others are by time."""
    speed: Curve = field(default_factory=Curve)
    memory: dict[str, Curve] = {}
    limits: dict[str, int] = {}
    first_steps: dict[int, int] = {}
    """The first step that each round logged."""
    last_step: tuple[float, int] | None = None

    def add(self, readings: Readings) -> None:
        if readings.round != self.round:
            self.round, self.last_step = readings.round, None
            if self.speed.points:
                self.speed.add(readings.time, None)
        for name, step, value in readings.values:
            self.first_steps[readings.round] = min(step, self.first_steps.get(readings.round, step))
            if name in self.metrics or len(self.metrics) < MAX_CURVES:
                self.metrics.setdefault(name, Curve()).add(step, value)
        for node, (used, limit) in readings.memory.items():
            self._memory_of(node, limit).add(readings.time, used)
        if readings.step and self.last_step:
            seconds, steps = readings.step[0] - self.last_step[0], readings.step[1] - self.last_step[1]
            if seconds > 0 and steps > 0:
                self.speed.add(readings.time, steps / seconds)
        self.last_step = readings.step or self.last_step
        self._forget_the_oldest()

    def extend(self, later: Curves) -> None:
        self.round = max(self.round, later.round)
        self.first_steps |= later.first_steps
        pairs = [(self.speed, later.speed)]
        pairs += [(self._memory_of(node, later.limits[node]), curve) for node, curve in later.memory.items()]
        for name, curve in later.metrics.items():
            if name in self.metrics or len(self.metrics) < MAX_CURVES:
                pairs.append((self.metrics.setdefault(name, Curve()), curve))
        if self.speed.points and later.speed.points:
            self.speed.add((self.speed.points[-1][0] + later.speed.points[0][0]) / 2, None)
        for own, more in pairs:
            for x, y in more.points:
                own.add(x, y)
        self._forget_the_oldest()

    def _memory_of(self, node: str, limit: int) -> Curve:
        self.limits[node] = limit
        return self.memory.setdefault(node, Curve(columns=NODE_COLUMNS))

    def _forget_the_oldest(self) -> None:
        for node in list(self.memory)[:-MAX_CHARTED_NODES]:
            del self.memory[node], self.limits[node]
        for number in list(self.first_steps)[:-MAX_RESTARTS]:
            del self.first_steps[number]
