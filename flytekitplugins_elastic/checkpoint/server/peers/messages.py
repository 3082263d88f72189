"""What the checkpoint servers of a job ask of each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Raw, Struct

from ...format.messages import (
    Compare,
    FileInfo,
    FindLastSteps,
    FindStep,
    Frozen,
    Key,
    Kind,
    ListFiles,
    Outline,
    Persist,
    Request,
    Resume,
    Step,
    Version,
)
from ...format.nans import Scan
from ..memory.digests import Digest


class Inventory(Struct, frozen=True, array_like=True):
    """A server's entry in the membership view, which is how only members learn its token."""

    port: int
    token: str
    is_in_use: bool


class Holding(Struct, frozen=True, array_like=True):
    step: Step
    ranks: dict[Kind, list[int]]


def holdings_of(keys: Iterable[Key]) -> list[Holding]:
    steps: dict[Step, dict[Kind, list[int]]] = defaultdict(lambda: defaultdict(list))
    for key in keys:
        steps[key.step][key.kind].append(key.rank)
    return [Holding(step, dict(ranks)) for step, ranks in steps.items()]


def keys_in(holdings: Iterable[Holding]) -> list[Key]:
    return [Key(each.step, kind, rank) for each in holdings for kind, ranks in each.ranks.items() for rank in ranks]


# A round's opening.


class AskOpening(Request, frozen=True):
    serial: int


class Survey(Request, frozen=True):
    """Gives a `Stock`, and keeps all that it lists until the round has opened."""

    serial: int


class FileStock(Struct, frozen=True):
    digest: str
    generation: int
    """The last round in which the node had all files, or 0."""
    member: int
    """Its number in that round."""
    keepers: dict[int, int]
    """For each node that wrote files in that round, the other node that has them all."""


class Stock(Struct, frozen=True):
    holdings: list[Holding]
    is_current: bool
    """The node has missed no round, so it knows of whatever has been stored."""
    generation: int
    base: int
    """The last generation, less the serial of its round."""
    maybe_stored: Version | None
    files: FileStock
    digests: set[Digest]


class Download(Request, frozen=True):
    """Reads the node's share of a stored step. Gives what is wrong with it, if anything."""

    step: Step
    folder: str


class ScanParts(Request, frozen=True):
    """Gives a `Scan` of each of these parts of one step."""

    keys: list[Key]
    patience: float
    """How long the node's workers get to finish saving it."""


class Divergence(Struct, frozen=True):
    step: int
    paths: list[str]

    def __str__(self) -> str:
        return f"step {self.step} has NaN or infinity in {', '.join(self.paths)}, where earlier steps had none"


class Opening(Struct, frozen=True):
    generation: int
    """The `round` of the versions that this round saves."""
    resume: Resume | None
    holdings: list[list[Holding]]
    """Each node's parts of that step."""
    copied: Step | None
    """An earlier step that could outlive one more node."""
    folder: str | None
    """Where the step was read from, if not from memory."""
    divergence: Divergence | None
    """The newest step, if it is passed over."""
    maybe_stored: Version | None
    files_generation: int | None
    """Nodes whose files are of any other round drop them."""
    file_holders: dict[str, int]
    """A node for each digest."""
    stored_files: dict[str, FileInfo]


class Fetch(Request, frozen=True):
    """Gives `PartInfo`. The connection then carries spans of the part."""

    key: Key


class PartInfo(Struct, frozen=True):
    size: int
    header_offset: int
    frozen: Frozen | None


class ListSizes(Request, frozen=True):
    """Gives those of the files that a node in this one's place would have to get."""


# Copies.


class AwaitOwnParts(Request, frozen=True):
    """Is answered once the node has what its workers resume from."""


class NoteSaved(Request, frozen=True):
    """Is answered once all nodes have come as far. Gives the newest of these steps that all have, if any."""

    node: int
    saved: tuple[Version, ...]


class PlanCopy(Request, frozen=True):
    """Gives a `CopyStatus`, once the node has saved the step. It keeps the step until the next plan."""

    serial: int
    last_copy: Version | None
    """Two nodes have each part of that step, so older ones are no longer needed."""
    step: Step | None


class CopyStatus(Struct, frozen=True):
    is_ready: bool
    """The node has its parts of the step, and room for those of the node before."""
    stall: float
    """The seconds for which the last copy has kept its workers waiting."""


class CopyParts(Request, frozen=True):
    """Sends the parts that only this node has to a second one."""

    step: Step


class Keep(Request, frozen=True):
    """Tells whether the part is wanted. If so, the connection carries spans of it, and then one more answer."""

    key: Key
    part: PartInfo
    host: str
    inventory: Inventory
    """With `host`, where the sender takes more connections."""


class Hold(Request, frozen=True):
    """Gives `HeldParts`, and keeps those parts until the next hold or the connection's end."""

    step: Step
    patience: float = 0
    """How long the node's workers get to finish saving it."""


class HeldParts(Struct, frozen=True):
    sizes: list[tuple[Key, int]]
    is_leaving: bool
    digests: list[Digest]


class TakeOver(Request, frozen=True):
    """The asking node is leaving. This one keeps all that it has or gets of the step until the round ends."""

    version: Version


class Discard(Request, frozen=True):
    step: Step


# Small values.


class CompareDigests(Request, frozen=True):
    digests: list[Digest]


class RequireValues(Request, frozen=True):
    since: Version


# Uploads.


class ExpectUpload(Request, frozen=True):
    """The node lets go of the step's other parts, whose buffers the next copies need."""

    step: Step
    keys: list[Key]


class Upload(Request, frozen=True):
    """Gives the hash of each piece."""

    folder: str
    pieces: list[tuple[Key, int]]
    is_frozen: bool = False
    """They are pieces of the part's frozen file."""


class Inspect(Request, frozen=True):
    key: Key


class Inspection(Struct, frozen=True):
    scan: Scan
    outline: Raw
    hashes: list[str]
    """Of each piece of a state, which other nodes help to upload."""
    frozen: Frozen | None


class FlushSteps(Request, frozen=True):
    """Gives the newest version that is stored by then."""

    steps: list[Step]
    """Those that the asking node has parts of."""


# Files.


class FetchFile(Request, frozen=True):
    path: str


class PullFiles(Request, frozen=True):
    """Tells whether the node has them now, and stays."""

    holder: int
    generation: int
    listing: dict[str, FileInfo]


class NoteKeepers(Request, frozen=True):
    generation: int
    keepers: dict[int, int]


class HoldFiles(Request, frozen=True):
    """Gives `HeldFiles`, and keeps their contents until the next hold or the connection's end."""


class HeldFiles(Struct, frozen=True):
    stock: FileStock
    listing: dict[str, FileInfo]
    is_writing: bool


class ForgetFiles(Request, frozen=True):
    deletions: dict[str, FileInfo]
    is_known_to_all: bool


class UploadFile(Request, frozen=True):
    """Gives the file's entry for the index."""

    path: str


OpeningRequest = AskOpening | Survey | Download | ScanParts
PartRequest = Fetch | ListSizes | Outline | Hold | Discard
CopyRequest = AwaitOwnParts | NoteSaved | PlanCopy | CopyParts | Keep | TakeOver
UploadRequest = ExpectUpload | Upload | Inspect | FlushSteps | Persist
PeerFileRequest = ListFiles | FetchFile | PullFiles | NoteKeepers | HoldFiles | UploadFile | ForgetFiles
ComparisonRequest = Compare | CompareDigests | RequireValues
PeerRequest = (
    OpeningRequest
    | PartRequest
    | CopyRequest
    | UploadRequest
    | PeerFileRequest
    | ComparisonRequest
    | FindStep
    | FindLastSteps
)
