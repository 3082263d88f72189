"""The names of checkpoints' parts, and what a worker may ask of its node's server."""

from __future__ import annotations

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

Kind = Literal["state", "rank", "shard", "values"]
"""A step has one state. It may have each rank's `per_rank`, pieces of the DTensors, and small values of the state."""

SMALL_PART = 64 << 10
"""Up to this size, sending a part costs less than waiting for a buffer, and is never refused for lack of memory."""


class Summary(Struct, frozen=True, array_like=True):
    """Of one value in a state."""

    shape: str
    digest: str
    is_shared: bool
    """A node keeps it once, so it may not differ between ranks."""


Fingerprint = dict[str, Summary]


class CheckpointError(RuntimeError):
    pass


class StoreOutageError(CheckpointError):
    """The blob store fails in a way that may pass."""


class Version(Struct, frozen=True, order=True, array_like=True):
    """Orders saves by when they were made, so that a job that goes back to a lower step stays there."""

    round: int
    """It grows across attempts and executions too."""
    rewinds: int
    """How often the round's workers have gone back with `load(step=)` or `load(source=)`, or on to another run."""
    step: int
    repeat: int = 0
    """Counts the saves of one step, whose parts must not be mixed."""


class Step(Struct, frozen=True, array_like=True):
    """One call of `save`, made on every rank."""

    version: Version
    world_size: int
    kinds: tuple[Kind, ...]
    run: str = ""
    """The resumable run that saved it. The program's own calls of `save` have no name."""

    def parts(self) -> list[Key]:
        return [Key(self, "state"), *self.ranked_parts(range(self.world_size))]

    def ranked_parts(self, ranks: range) -> list[Key]:
        return [Key(self, kind, rank) for kind in self.kinds if kind != "state" for rank in ranks]

    def key(self, kind: Kind, rank: int) -> Key:
        return Key(self, kind, 0 if kind == "state" else rank)

    def with_values(self) -> Step:
        """The same step, once its small values are known to differ between ranks. It needs each rank's then."""
        return self if "values" in self.kinds else replace(self, kinds=(*self.kinds, "values"))

    @property
    def has_ranked_parts(self) -> bool:
        return len(self.kinds) > 1


class Key(Struct, frozen=True, array_like=True):
    step: Step
    kind: Kind
    rank: int = 0

    def of(self, step: Step) -> Key:
        return replace(self, step=step)

    @property
    def name(self) -> str:
        return "state" if self.kind == "state" else f"{self.kind}-{self.rank}"


class Resume(Struct, frozen=True):
    """A step that can be loaded."""

    step: Step
    has_per_rank: bool = True
    folder: str | None = None
    """Where its parts are read from, if that is not the job's memory."""


_LAST_STEP, _PROGRAM = "last step of ", "checkpoint.save"


def name_of_last_step(run: str) -> str:
    """For `Persist`, as the run makes way for another."""
    return _LAST_STEP + (f"run {run}" if run else _PROGRAM)


def run_in(name: str) -> str | None:
    """None if the name is one of the program's own."""
    return next((run for run in ("", name.removeprefix(f"{_LAST_STEP}run ")) if name_of_last_step(run) == name), None)


class StoredFile(Struct, frozen=True):
    prefix: str
    pieces: tuple[str, ...]


class FileInfo(Struct, frozen=True, omit_defaults=True):
    stamp: tuple[int, int]
    """The round, then the time: clocks differ between nodes."""
    size: int | None
    """None once it is deleted, so that an old copy elsewhere does not bring it back."""
    stored: StoredFile | None = None
    """Where the blob store has it. A node says this only of a file that is not in its memory."""


class Request(Struct, frozen=True, tag=True):
    pass


class Greet(Request, frozen=True):
    """Gives the round's number."""


class Frozen(Struct, frozen=True):
    """A file of tensors that do not change, which a part points into."""

    name: str
    size: int


class Reserve(Request, frozen=True):
    """Gives the buffer's descriptor. With `frozen` it comes with that file's, and also gives the node's own of that."""

    key: Key
    size: int
    frozen: Frozen | None = None


class Reserved(Struct, frozen=True):
    buffer: int
    living: list[int]
    """Any other buffer is gone, and its mapping only wastes memory."""


class Commit(Request, frozen=True):
    """Completes this worker's parts of a step: those it has reserved, and those that come along.

    A worker waits for an answer only if it knows of ranked parts, since those ranks must not run ahead of what the
    server has seen. Otherwise, the socket keeps the request for the server even if the worker dies.
    """

    step: Step
    rank: int
    small_parts: dict[Kind, bytes]
    wants_answer: bool


class Compare(Request, frozen=True):
    """Gives a `Verdict`. Only rank 0 sends its fingerprint unasked."""

    step: Step
    rank: int
    count: int
    """Of this worker's saves."""
    digest: str
    fingerprint: Fingerprint | None


class Verdict(Struct, frozen=True):
    kind: Literal["accepted", "differs", "refused", "rank 0 does not save"]
    why: str = ""
    values_differ: bool = False


class FindResume(Request, frozen=True):
    saved: Step | None
    """What this worker has saved last, which is newer than anything else."""


class FindStep(Request, frozen=True):
    """Gives a `Resume`. Ranks that ask the same in the same `turn` get the same answer."""

    saved: Step | None
    source: str | None
    step: int | None
    turn: int


class FindLastSteps(Request, frozen=True):
    """Gives a `Resume` for each run that has made way for another, or None if the job has no blob store."""

    turn: int


class ListSteps(Request, frozen=True):
    saved: Step | None
    source: str | None


class Persist(Request, frozen=True):
    """Gives the URI."""

    step: Step
    name: str | None


class Borrow(Request, frozen=True):
    """Gives `Lent`, with the part's descriptor and its frozen file's. Any request but `AwaitBytes` ends the loan."""

    key: Key
    folder: str | None = None


class ByteSpan(NamedTuple):
    file: int
    """0 for a part's own, and 1 for its frozen file."""
    offset: int
    size: int


class Lent(Struct, frozen=True):
    frozen: str | None
    """The frozen file's name."""
    missing: list[ByteSpan]
    """What has yet to come from a peer, in order. The header never is."""


class AwaitBytes(Request, frozen=True):
    """Of the part that is borrowed. Gives what is still missing once these have come."""

    spans: list[ByteSpan]


class Release(Request, frozen=True):
    pass


class Outline(Request, frozen=True):
    """Gives the offsets and shapes of a shard's pieces."""

    key: Key
    folder: str | None = None


class PutFile(Request, frozen=True):
    """Comes with a descriptor."""

    path: str


class DeleteFile(Request, frozen=True):
    path: str


class OpenFile(Request, frozen=True):
    path: str


class ListFiles(Request, frozen=True):
    prefix: str = ""


class NoteDrafts(Request, frozen=True):
    """Gets no answer. An upload waits for open files, since they and the closed ones may be one checkpoint."""

    pid: int
    last_opened: float | None
    """In monotonic time, of the files that the process has open."""


FileRequest = PutFile | DeleteFile | OpenFile | ListFiles
LoadRequest = FindResume | FindStep | FindLastSteps | ListSteps | Borrow | AwaitBytes | Outline
WorkerRequest = Greet | Reserve | Commit | Compare | Persist | Release | NoteDrafts | LoadRequest | FileRequest
