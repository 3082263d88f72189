"""The names of checkpoints' parts, and what workers and peers may ask of a server."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Kind = Literal["state", "rank", "shard"]
"""A step has one state, and may have each rank's `per_rank` and each rank's pieces of the DTensors."""

SMALL_PART = 64 << 10
"""Up to this size, sending a part costs less than waiting for a buffer, and is never refused for lack of memory."""


class CheckpointError(RuntimeError):
    pass


class Version(Struct, frozen=True, order=True, array_like=True):
    step: int
    round: int
    repeat: int = 0
    """Counts the saves of one step, whose parts must not be mixed."""


class Step(Struct, frozen=True, array_like=True):
    """One call of `save`, made on every rank."""

    version: Version
    world_size: int
    kinds: tuple[Kind, ...]

    def parts(self) -> list[Key]:
        ranked = [Key(self, kind, rank) for kind in self.kinds if kind != "state" for rank in range(self.world_size)]
        return [Key(self, "state"), *ranked]

    def key(self, kind: Kind, rank: int) -> Key:
        return Key(self, kind, 0 if kind == "state" else rank)

    @property
    def has_ranked_parts(self) -> bool:
        return len(self.kinds) > 1


class Key(Struct, frozen=True, array_like=True):
    step: Step
    kind: Kind
    rank: int = 0


class Holding(Struct, frozen=True, array_like=True):
    """The parts of one step that a node has."""

    step: Step
    ranks: dict[Kind, list[int]]


class Inventory(Struct, frozen=True, array_like=True):
    """A server's entry in the membership view, which is how only members learn its token."""

    port: int
    token: str
    holdings: list[Holding]
    files_digest: str


class Resume(Struct, frozen=True):
    """The step that a round starts from."""

    step: Step
    blob_folder: str | None = None
    has_per_rank: bool = True


class FileInfo(Struct, frozen=True, array_like=True):
    stamp: tuple[int, int]
    """The round, then the time: clocks differ between nodes."""
    size: int | None
    """None once it is deleted, so that an old copy elsewhere does not bring it back."""


class Request(Struct, frozen=True, tag=True):
    pass


# From the workers of the server's node.


class Greet(Request, frozen=True):
    """Gives the round's number."""


class Reserve(Request, frozen=True):
    key: Key
    size: int


class Reserved(Struct, frozen=True):
    buffer: int
    living: list[int]
    """Any other buffer is gone, and its mapping only wastes memory."""


class Commit(Request, frozen=True):
    """Completes this worker's parts of a step: those it has reserved, and those that come along.

    Only a step with ranked parts gets an answer. Its ranks must not run ahead of what the server has
    seen, and its `per_rank` must reach the next node. Otherwise, the socket keeps the request for
    the server even if the worker dies.
    """

    step: Step
    rank: int
    small_parts: dict[Kind, bytes]


class FindResume(Request, frozen=True):
    saved: Step | None
    """What this worker has saved last, which is newer than anything else."""


class Borrow(Request, frozen=True):
    """Gives a descriptor, and keeps its contents until the next request."""

    key: Key


class Release(Request, frozen=True):
    pass


class PutFile(Request, frozen=True):
    """Comes with a descriptor. Without one, it deletes."""

    path: str


class OpenFile(Request, frozen=True):
    path: str


# From workers and peers.


class Outline(Request, frozen=True):
    key: Key


class Preview(Request, frozen=True):
    """Gives a part's header, so that a worker can make its tensors while the part is on its way."""

    key: Key


class ListFiles(Request, frozen=True):
    prefix: str = ""


# From peers.


class Fetch(Request, frozen=True):
    key: Key


class Keep(Request, frozen=True):
    """The bytes follow."""

    key: Key
    size: int


class Hold(Request, frozen=True):
    """Keeps a step's parts while the connection lasts."""

    step: Step


class AskResume(Request, frozen=True):
    round: int


class Flush(Request, frozen=True):
    pass


class FetchFile(Request, frozen=True):
    path: str


class PullFiles(Request, frozen=True):
    token: str
    """Of the server that has news."""


_EitherRequest = Outline | Preview | ListFiles
WorkerRequest = Greet | Reserve | Commit | FindResume | Borrow | Release | PutFile | OpenFile | _EitherRequest
PeerRequest = Fetch | Keep | Hold | AskResume | Flush | FetchFile | PullFiles | _EitherRequest
