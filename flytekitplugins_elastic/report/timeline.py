"""Works a job's rounds, and what they cost, out of its events."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..engine.protocol.events import Event
from ..engine.protocol.messages import Failure

Activity = Literal["waiting", "starting", "training", "recovering"]
NEGLIGIBLE = 0.01
"""The share of a run that may be unaccounted for, while its goodput still counts as known."""


@dataclass
class RoundSpan:
    number: int
    nodes: tuple[str, ...]
    began: float
    training: float
    """When a worker first made progress. Without heartbeats or saves, when the round began."""
    ended: float
    kept_until: float
    """Training after this was done again."""
    checkpoints: list[Event] = field(default_factory=list)
    resumed: Event | None = None
    stop: Event | None = None
    cost: float | None = None
    """From the last step that was kept to the next round's first. If `is_unaccounted`, from this round's stop."""
    is_unaccounted: bool = False
    """It stopped before the job had saved a step here. The program may have kept its work in files of its own."""


class Timeline:
    def __init__(self, events: Sequence[Event], now: float) -> None:
        self.began = events[0].time
        self.end = next((event for event in reversed(events) if event.kind == "end"), None)
        if self.end and any(event.kind == "round" and event.time > self.end.time for event in events):
            self.end = None  # Its writer was lost, and the job went on.
        self.ended = max(self.end.time if self.end else now, self.began + 1e-3)
        self.rounds = _rounds(events)
        self.exclusions = [event for event in events if event.kind == "excluded"]
        self.checks = [event for event in events if event.kind in ("verified", "inexact")]
        self.batch_changes = [event for event in events if event.kind == "batch"]
        self.stragglers = [event for event in events if event.kind == "straggler"]
        self.divergences = [event for event in events if event.kind == "diverged"]
        self.logs = next((event.uri for event in events if event.kind == "begin"), None)
        in_store = (event for event in reversed(events) if event.kind in ("stored", "resumed") and event.uri)
        self.stored = next(in_store, None)
        if self.rounds and self.rounds[-1].stop is None:
            self.rounds[-1].ended = self.rounds[-1].kept_until = self.ended
        _discount_steps_done_again(self.rounds)
        for each in itertools.takewhile(lambda each: not (each.checkpoints or each.resumed), self.rounds):
            each.is_unaccounted = each.stop is not None
        for earlier, later in itertools.pairwise(self.rounds):
            earlier.cost = later.training - (earlier.ended if earlier.is_unaccounted else earlier.kept_until)

    @property
    def goodput(self) -> float | None:
        """The share of the time that went into steps that were kept, if that is known."""
        length = self.ended - self.began
        if sum(each.ended - each.training for each in self.rounds if each.is_unaccounted) > NEGLIGIBLE * length:
            return None
        return sum(each.kept_until - each.training for each in self.rounds) / length

    @property
    def restarts(self) -> int:
        return max(0, len(self.rounds) - 1)

    @property
    def time_lost(self) -> float:
        return sum(each.cost or 0 for each in self.rounds)

    @property
    def first_cause(self) -> Failure | None:
        """Of the job's failure, or else of its first restart."""
        earlier = (each.stop.failure for each in self.rounds if each.stop and each.stop.failure)
        return (self.end.failure if self.end else None) or next(earlier, None)

    def spans(self) -> list[tuple[float, float, Activity, tuple[str, ...]]]:
        """Each with the nodes that it applies to."""
        spans: list[tuple[float, float, Activity, tuple[str, ...]]] = []
        since = self.began
        for index, each in enumerate(self.rounds):
            before = set(self.rounds[index - 1].nodes) if index else set()
            spans += [
                (since, each.began, "recovering", tuple(node for node in each.nodes if node in before)),
                (since, each.began, "waiting", tuple(node for node in each.nodes if node not in before)),
                (each.began, each.training, "starting", each.nodes),
                (each.training, each.ended, "training", each.nodes),
            ]
            since = each.ended
        return [*spans, (since, self.ended, "recovering", self.rounds[-1].nodes)] if self.rounds else []


def _rounds(events: Sequence[Event]) -> list[RoundSpan]:
    rounds: list[RoundSpan] = []
    for event in sorted(events, key=lambda event: event.time):
        if event.kind == "round" and not (rounds and rounds[-1].number == event.round):
            rounds.append(RoundSpan(event.round, event.nodes, event.time, event.time, event.time, event.time))
        if not rounds or rounds[-1].number != event.round or rounds[-1].stop:
            continue
        current = rounds[-1]
        if event.kind == "training":
            current.training = current.ended = current.kept_until = event.time
        elif event.kind == "checkpoint":
            current.checkpoints.append(event)
            current.ended = current.kept_until = event.time
        elif event.kind == "resumed":
            current.resumed = event
        elif event.kind == "stop":
            current.ended, current.stop = event.time, event
    return rounds


def _discount_steps_done_again(rounds: Sequence[RoundSpan]) -> None:
    """A round may go back further than the last save, as after a fall back to the blob store."""
    kept_step = math.inf
    for each in reversed(rounds):
        saves = [(event.step, event.time) for event in each.checkpoints if event.step is not None]
        start = each.resumed.step if each.resumed else None
        if start is None and saves:  # It found no checkpoint, or its events are of the first release.
            start = saves[0][0] - 1
        if start is None:
            continue
        marks = [(start, each.training), *saves]
        # Where the steps go down, another run has begun. Those before it are stored, and are not done again.
        drops = [index for index in range(1, len(marks)) if marks[index][0] < marks[index - 1][0]]
        if drops:
            marks = [(0, marks[drops[-1] - 1][1]), *marks[drops[-1] :]]
        if saves and kept_step < saves[-1][0]:
            # Only some saves are recorded, so the time of the last step that counts lies between two of them.
            each.kept_until = marks[0][1]
            for (step, time), (next_step, next_time) in itertools.pairwise(marks):
                if step <= kept_step < next_step:
                    each.kept_until = time + (next_time - time) * (kept_step - step) / (next_step - step)
        kept_step = start if drops else min(kept_step, start)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
