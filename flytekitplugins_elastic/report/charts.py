"""The report's curves, as SVG that stretches to any width. Their labels are HTML, which stays readable."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from .curves import Curves, Point
from .timeline import Timeline, duration

WIDTH, HEIGHT = 1000, 300
LINE, RESTART = "#2457c5", "#e4572e"


def training(timeline: Timeline, curves: Curves) -> str:
    by_step = list(curves.first_steps.values())[1:]
    charts = [_by_step(name, curve.points, by_step) for name, curve in sorted(curves.metrics.items(), key=_loss_first)]
    if speed := [y for _, y in curves.speed.points if y is not None]:
        lines, top = [curves.speed.points], max(speed)
        charts.insert(min(1, len(charts)), _by_time("steps a second", f"{speed[-1]:.3g}", lines, top, timeline))
    if curves.memory:
        charts.insert(min(2, len(charts)), _memory(curves, timeline))
    key = f'<p class="key">{legend({"restart": RESTART})}</p>' * bool(timeline.restarts)
    return f'<h2>Training</h2><div class="charts">{"".join(charts)}</div>{key}' if charts else ""


def legend(colours: Mapping[str, str]) -> str:
    return "".join(f'<span><i style="background:{colour}"></i>{name}</span>' for name, colour in colours.items())


def _loss_first(entry: tuple[str, object]) -> tuple[bool, int, str]:
    return not re.search("loss", entry[0], re.IGNORECASE), len(entry[0]), entry[0]


def _by_step(name: str, points: Sequence[Point], restarts: Sequence[int]) -> str:
    values = [y for _, y in points if y is not None] or [0]
    (first, _), (last, newest) = points[0], points[-1]
    low, high = min(values), max(values)
    shapes = _shapes([points], (first, last), (low, high), restarts)
    now = "not finite" if newest is None else f"{newest:.4g}"
    return _frame(name, now, shapes, (f"{low:.3g}", f"{high:.3g}"), (f"step {first:,.0f}", f"{last:,.0f}"))


def _memory(curves: Curves, timeline: Timeline) -> str:
    shares = {
        node: [(x, (y or 0) / max(1, curves.limits[node])) for x, y in curve.points]
        for node, curve in curves.memory.items()
    }
    peak, node = max((y, node) for node, points in shares.items() for _, y in points)
    note = f"{node} reached {peak:.0%} of {curves.limits[node] / 2**30:,.1f} GiB"
    return _by_time("memory of each node", note, shares.values(), 1, timeline, ("0", "limit"))


def _by_time(
    name: str, note: str, lines: Iterable[Sequence[Point]], top: float, timeline: Timeline, labels: Sequence[str] = ()
) -> str:
    restarts = [each.began for each in timeline.rounds[1:]]
    shapes = _shapes(lines, (timeline.began, timeline.ended), (0, top), restarts)
    return _frame(name, note, shapes, labels or ("0", f"{top:.3g}"), ("0", duration(timeline.ended - timeline.began)))


def _shapes(
    lines: Iterable[Sequence[Point]], across: tuple[float, float], up: tuple[float, float], restarts: Sequence[float]
) -> str:
    def scale(value: float, bounds: tuple[float, float], size: int) -> int:
        low, high = bounds[0] / 2, bounds[1] / 2  # Or the distance between two large floats could overflow.
        return round(size * min(1, max(0, (value / 2 - low) / (high - low)))) if high > low else size // 2

    steps = []
    for points in lines:
        is_drawing = False
        for x, y in points:
            if y is not None:
                place = f"{scale(x, across, WIDTH)} {HEIGHT - scale(y, up, HEIGHT)}"
                steps.append(f"L{place}" if is_drawing else f"M{place}h0")  # A lone point shows as a dot.
            is_drawing = y is not None
    columns = sorted({scale(x, across, WIDTH) for x in restarts if across[0] <= x <= across[1]})
    marks = "".join(f"M{x} 0V{HEIGHT}" for x in columns)
    return f'<path class="restarts" stroke="{RESTART}" d="{marks}"/><path stroke="{LINE}" d="{"".join(steps)}"/>'


def _frame(name: str, note: str, shapes: str, y_labels: Sequence[str], x_labels: Sequence[str]) -> str:
    return (
        f"<figure><figcaption><b>{escape(name)}</b> {escape(note)}</figcaption>"
        f'<div class="y"><span>{y_labels[1]}</span><span>{y_labels[0]}</span></div>'
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" preserveAspectRatio="none">{shapes}</svg>'
        f'<div class="axis"><span>{x_labels[0]}</span><span>{x_labels[1]}</span></div></figure>'
    )
