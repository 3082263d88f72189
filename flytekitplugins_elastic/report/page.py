"""The report as HTML, with no script and nothing to fetch. Every text from the job passes through `escape`."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from html import escape

from ..engine.protocol.blame import explain, name_ranks
from ..engine.protocol.events import Event
from . import charts
from .curves import Curves
from .timeline import RoundSpan, Timeline, duration

COLUMNS = 1000
"""The timeline's resolution, which bounds the page's size however long the job."""
COLOURS = {"waiting": "#c9ccd1", "starting": "#f2c14e", "training": "#4c9f70", "recovering": "#e4572e"}

_STYLE = """<style>
.elastic{font:14px/1.45 system-ui,sans-serif;color:#222;background:#fff;max-width:1100px;margin:auto}
.elastic h2{font-size:16px;margin:24px 0 8px}
.elastic .figures{display:flex;flex-wrap:wrap;gap:12px 40px}.elastic .figures b{display:block;font-size:24px}
.elastic .scroll{max-height:420px;overflow:auto}
.elastic .lane{display:grid;grid-template-columns:min(200px,22%) 1fr;gap:12px;align-items:center;margin:3px 0}
.elastic .lane>span{overflow:hidden;text-overflow:ellipsis;white-space:nowrap}
.elastic svg{width:100%;height:22px;display:block}
.elastic .charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(300px,100%),1fr));gap:16px 28px}
.elastic figure{margin:0;display:grid;grid-template-columns:minmax(52px,max-content) minmax(0,1fr)}
.elastic figure{gap:2px 6px;align-content:end}
.elastic figcaption{grid-column:1/3;overflow-wrap:anywhere}.elastic figure .axis{grid-column:2}
.elastic .y{display:flex;flex-direction:column;justify-content:space-between;text-align:right;color:#666;font-size:12px}
.elastic figure svg{height:130px;background:#f6f6f6;overflow:visible}
.elastic figure path{fill:none;stroke-width:1.5;stroke-linecap:round;stroke-linejoin:round}
.elastic figure path{vector-effect:non-scaling-stroke}.elastic figure .restarts{stroke-width:1;stroke-dasharray:3 3}
.elastic .axis{display:flex;justify-content:space-between;color:#666;font-size:12px}
.elastic .key{display:flex;flex-wrap:wrap;gap:0 14px;color:#555;font-size:12px}
.elastic i{display:inline-block;width:10px;height:10px;margin-right:4px}
.elastic table{width:100%;border-collapse:collapse}.elastic .members{min-width:70px}.elastic .why{min-width:280px}
.elastic th,.elastic td{text-align:left;vertical-align:top;padding:4px 16px 4px 0;border-bottom:1px solid #e5e5e5}
.elastic td,.elastic code,.elastic li{overflow-wrap:anywhere}
.elastic .tight{white-space:nowrap}.elastic th{position:sticky;top:0;background:#fff}
.elastic pre{background:#f6f6f6;padding:12px;overflow:auto;max-height:420px;font-size:12px}
</style>"""
_FAULT, _CHECKPOINT = "#111", "#2457c5"
_TIERS = {None: "memory", "memory": "memory", "peers": "a peer's memory", "blob": "blob store"}
MAX_NOTES = 100


def render(timeline: Timeline, curves: Curves) -> str:
    notes = _divergences, _checks, _batch, _stragglers, _exclusions
    rest = (section(timeline) for section in (_lanes, _rounds, *notes, _stored, _logs, _cause))
    sections = [_figures(timeline), charts.training(timeline, curves), *rest]
    return f'{_STYLE}<div class="elastic">{"".join(sections)}</div>'


def _figures(timeline: Timeline) -> str:
    status = "Running" if timeline.end is None else "Failed" if timeline.end.failure else "Succeeded"
    figures = {
        "status": status,
        "run time": duration(timeline.ended - timeline.began),
        "goodput": "unknown" if timeline.goodput is None else f"{timeline.goodput:.1%}",
        "restarts": timeline.restarts,
        "lost to restarts": "at least " * (timeline.goodput is None and timeline.restarts > 0)
        + duration(timeline.time_lost),
    }
    return (
        f'<div class="figures">{"".join(f"<div><b>{value}</b>{name}</div>" for name, value in figures.items())}</div>'
    )


def _lanes(timeline: Timeline) -> str:
    length = timeline.ended - timeline.began

    def column(time: float) -> int:
        return max(0, min(COLUMNS, round((time - timeline.began) / length * COLUMNS)))

    shapes: dict[str, dict[str, list[str]]] = {
        node: defaultdict(list) for each in timeline.rounds for node in each.nodes
    }
    for (node, state), runs in _runs(timeline, column).items():
        shapes[node][COLOURS[state]] += [f"M{start} 4H{end}V18H{start}z" for start, end in runs]
    for each in timeline.rounds:
        for node in each.nodes:
            shapes[node][_CHECKPOINT] += [f"M{column(save.time) - 1} 18h1v4h-1z" for save in each.checkpoints]
        for node in _culprits(each):
            shapes[node][_FAULT].append(f"M{max(0, column(each.ended) - 2)} 0h2v18h-2z")
    # Nodes with the same story share a lane.
    lanes: dict[str, list[str]] = defaultdict(list)
    for node in sorted(shapes, key=_natural_order):
        layers = ((colour, shapes[node][colour]) for colour in (*COLOURS.values(), _CHECKPOINT, _FAULT))
        lanes["".join(f'<path fill="{c}" d="{"".join(dict.fromkeys(d))}"/>' for c, d in layers if d)].append(node)
    rows = "".join(
        f'<div class="lane"><span title="{escape(_name_nodes(nodes))}">{escape(_name_nodes(nodes))}</span>'
        f'<svg viewBox="0 0 {COLUMNS} 22" preserveAspectRatio="none">{paths}</svg></div>'
        for paths, nodes in lanes.items()
    )
    ticks = "".join(f"<span>{duration(length * i / 4) if i else 0}</span>" for i in range(5))
    key = charts.legend({**COLOURS, "checkpoint": _CHECKPOINT, "fault": _FAULT})
    return (
        f'<h2>Timeline</h2><div class="scroll">{rows}</div>'
        f'<div class="lane"><span></span><div class="axis">{ticks}</div>'
        f'<span></span><div class="key">{key}</div></div>'
    )


def _runs(timeline: Timeline, column: Callable[[float], int]) -> dict[tuple[str, str], list[list[int]]]:
    """Each node's stretches in each state, with those that touch joined."""
    runs: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
    for began, ended, state, nodes in timeline.spans():
        start, end = column(began), column(ended)
        for node in nodes if end > start else ():
            own = runs[node, state]
            if own and own[-1][1] == start:
                own[-1][1] = end
            else:
                own.append([start, end])
    return runs


def _culprits(stopped: RoundSpan) -> list[str]:
    event = stopped.stop
    if event and event.failure:
        return [node for node in stopped.nodes if node == event.failure.host]
    lost = event.stop.nodes if event and event.stop and event.stop.kind in ("lost", "evicted") else ()
    return [node for node in stopped.nodes if node in lost]


def _rounds(timeline: Timeline) -> str:
    def row(each: RoundSpan) -> str:
        why = each.stop.stop.describe(each.stop.failure) if each.stop and each.stop.stop else ""
        cost = "" if each.cost is None else "at least " * each.is_unaccounted + duration(each.cost)
        resumed = f"step {e.step}, {_TIERS['blob' if e.uri else e.tier]}" if (e := each.resumed) else ""
        return (
            f'<tr><td class="tight">{each.number}</td><td class="tight">{duration(each.began - timeline.began)}</td>'
            f'<td class="members">{escape(_name_nodes(each.nodes))}</td><td class="tight">{resumed}</td>'
            f'<td class="tight">{duration(each.ended - each.training)}</td>'
            f'<td class="why">{escape(why)}</td><td class="tight">{cost}</td></tr>'
        )

    head = "".join(
        f'<th class="tight">{name}</th>'
        for name in ("Round", "At", "Members", "Resumed from", "Trained", "Stopped by", "Cost")
    )
    return (
        f'<h2>Rounds</h2><div class="scroll"><table><tr>{head}</tr>{"".join(map(row, timeline.rounds))}</table></div>'
    )


def _stored(timeline: Timeline) -> str:
    if not (event := timeline.stored):
        return ""
    age = f", stored {duration(max(0, timeline.ended - event.time))} {'before the end' if timeline.end else 'ago'}"
    age = age if event.kind == "stored" else ", from before this round"
    return f"<h2>Newest stored checkpoint</h2><p>Step {event.step}{age}, at <code>{escape(event.uri or '')}</code></p>"


def _logs(timeline: Timeline) -> str:
    where = f"<code>{escape(timeline.logs or '')}</code>"
    return f"<h2>Logs</h2><p>Each rank's output for each round is in {where}</p>" if timeline.logs else ""


def _divergences(timeline: Timeline) -> str:
    return _notes("Diverged steps", timeline.divergences, timeline)


def _checks(timeline: Timeline) -> str:
    verified_first = sorted(timeline.checks, key=lambda event: event.kind == "inexact")  # Only the last are shown.
    return _notes("Resumes", verified_first, timeline)


def _batch(timeline: Timeline) -> str:
    return _notes("Changes of the global batch", timeline.batch_changes, timeline)


def _stragglers(timeline: Timeline) -> str:
    return _notes("Stragglers", timeline.stragglers, timeline)


def _exclusions(timeline: Timeline) -> str:
    return _notes("Excluded nodes", timeline.exclusions, timeline)


def _notes(title: str, events: Sequence[Event], timeline: Timeline) -> str:
    items = (f"<li>At {duration(e.time - timeline.began)}, {escape(e.text)}.</li>" for e in events[-MAX_NOTES:])
    return f'<h2>{title}</h2><ul class="scroll">{"".join(items)}</ul>' if events else ""


def _cause(timeline: Timeline) -> str:
    failure = timeline.first_cause
    if failure is None:
        return ""
    output = f"<h2>Last output of rank {failure.rank}</h2><pre>{escape(failure.output)}</pre>" if failure.output else ""
    return f"<h2>First cause</h2><pre>{escape(explain(failure, with_output=False))}</pre>{output}"


def _natural_order(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*?)(\d{1,9})", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, -1)


def _name_nodes(nodes: Iterable[str]) -> str:
    """`worker 0-2, 5`. The job's own name, which every pod's starts with, is left out."""
    groups = []
    for stem, members in itertools.groupby(sorted(map(_natural_order, nodes)), key=lambda entry: entry[0]):
        numbers: Sequence[int] = [number for _, number in members]
        label = "worker" if stem.endswith("-worker-") else stem.rstrip("-")
        groups.append(stem if numbers[0] < 0 else f"{label} {name_ranks(numbers).partition(' ')[2]}")
    return "; ".join(groups)
