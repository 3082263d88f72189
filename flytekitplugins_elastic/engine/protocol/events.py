"""The job's story, as the events file stores it. These records are users' data: docs/report.md describes them."""

from __future__ import annotations

import re
from typing import Literal

import msgspec
from msgspec.structs import replace

from .messages import Failure, Message, Stop


class Straggler(Message, frozen=True):
    rank: int
    share: float
    """Of the time, how much the other ranks spend waiting for it."""
    seconds: float
    """What that cost while it was being watched."""


class Readings(Message, frozen=True):
    """What has been measured since the last time. Unlike events, these are not kept one by one."""

    round: int
    time: float
    step: tuple[float, int] | None = None
    """When rank 0 reached its newest step, and which that is."""
    values: tuple[tuple[str, int, float], ...] = ()
    """Each with its name and its step."""
    memory: dict[str, tuple[int, int]] = {}
    """For each node, the bytes in use and their limit."""


class Event(Message, frozen=True):
    kind: Literal[
        "begin",
        "waiting",
        "round",
        "training",
        "checkpoint",
        "resumed",
        "verified",
        "inexact",
        "batch",
        "stored",
        "diverged",
        "straggler",
        "stop",
        "excluded",
        "end",
    ]
    time: float
    text: str
    """For people. Programs read the other fields."""
    round: int = 0
    nodes: tuple[str, ...] = ()
    failure: Failure | None = None
    stop: Stop | None = None
    step: int | None = None
    uri: str | None = None
    tier: Literal["memory", "peers", "blob"] | None = None
    straggler: Straggler | None = None

    def to_line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Event:
        return _migrate(msgspec.json.decode(line, type=cls))


def _migrate(event: Event) -> Event:
    """The first release had neither `stop` nor `step`, and kept those facts in the text alone."""
    if event.kind == "checkpoint" and event.step is None and (saved := re.fullmatch(r"saved step (\d+)", event.text)):
        return replace(event, step=int(saved[1]))
    if event.kind != "stop" or event.stop:
        return event
    if event.failure:
        return replace(event, stop=Stop("failure"))
    reason = event.text.partition(": ")[2]
    for kind, words in Stop.WORDS.items():
        if reason.endswith(f" {words}"):
            return replace(event, stop=Stop(kind, tuple(reason.removesuffix(f" {words}").split(", "))))
    return replace(event, stop=Stop("store_lost"))
