"""What crosses the boundary between an agent and a worker: descriptors, surroundings and events."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from ..protocol.messages import Collective, Failure
from ..standby.promotion import StandbyNews
from .imports.footprint import Footprint


class Descriptors(NamedTuple):
    """A worker's descriptors. Pickles travel in files that both sides hold, never over a socket."""

    supervisor: int
    """A socket. Signal numbers go in, the pid and exit status come out, and closing it kills the worker."""
    stdin: int
    stdout: int
    stderr: int
    events: int
    surroundings: int
    work: int
    result: int
    progress: int
    stacks: int

    @property
    def kept_by_the_worker(self) -> tuple[int, ...]:
        return self[self._fields.index("events") :]


class Surroundings(Struct, frozen=True):
    """The surroundings of the caller, which a worker takes on before it loads its work."""

    env: dict[str, str]
    cwd: str
    path: list[str]
    argv: list[str]
    agent_pid: int
    rank: int
    host: str
    is_program: bool = False
    """It speaks through its exit status, and signals go to its children too, as a shell script needs."""
    tells_imports: bool = False
    is_epilogue: bool = False
    is_standby: bool = False

    # The standard library's JSON, unlike msgspec's, keeps paths and variables that are not UTF-8.
    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Surroundings:
        return cls(**json.loads(data))


class WorkerEvent(Struct, frozen=True, omit_defaults=True):
    kind: Literal[
        "supervisor",
        "pid",
        "scratch",
        "imported",
        "mismatch",
        "progress",
        "verified",
        "inexact",
        "batch",
        "collectives",
        "standby",
        "waiting",
        "returned",
        "finished",
        "failed",
        "exit",
    ]
    number: int = 0
    """A pid, an exit status or a step."""
    failure: Failure | None = None
    time: float = 0
    """Of a failure or an exit, on the monotonic clock that a machine's processes share."""
    folders: tuple[str, ...] = ()
    """To be removed after the worker, as far as they are empty."""
    imports: list[Footprint] = []
    variable: str = ""
    library: str = ""
    """It read `variable` when it was imported ahead, and the program has given that another value."""
    starts_over: bool = False
    collectives: tuple[Collective, ...] = ()
    standby: StandbyNews | None = None
    verdict: str = ""
    awaited: str = ""
    """What keeps it from ending."""
