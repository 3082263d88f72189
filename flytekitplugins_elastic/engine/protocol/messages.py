"""What nodes tell each other, as JSON.

Each node posts a `Report` about itself. The leader publishes a `View` of the job. Both describe the
present rather than a change, so either can be repeated, skipped, or posted again to a wiped store.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from .texts import list_names

Device = Literal["cpu", "gpu"]


class Message(Struct, frozen=True, omit_defaults=True):
    pass


class Collective(Message, frozen=True):
    """How far a rank has got in one process group, whose collectives are numbered from 1."""

    group: str
    entered: int
    waits_in: int = 0
    """The first that has not finished, if there is one."""
    name: str = ""
    """Of that one."""


class Stack(Message, frozen=True):
    """Where some ranks were when the job hung."""

    ranks: tuple[int, ...]
    host: str
    text: str
    beats: int = 0
    stopped: bool = False
    collectives: tuple[Collective, ...] = ()


class Failure(Message, frozen=True):
    kind: Literal["exception", "exit", "hang", "setup", "timeout"]
    message: str
    time: float
    host: str = ""
    rank: int | None = None
    type_module: str = ""
    type_name: str = ""
    trace: str = ""
    output: str = ""
    """The rank's last lines."""
    recoverable: bool = False
    symptom: bool = False
    """It looks like the result of a peer's trouble, as "connection closed" does."""
    stacks: tuple[Stack, ...] = ()

    @property
    def headline(self) -> str:
        where = self.host if self.rank is None else f"rank {self.rank} on {self.host}"
        what = f"raised {self.type_name}: {self.message}" if self.type_name else self.message
        return f"{where} {what}".strip()


class Node(Message, frozen=True):
    id: str
    """New for each start of a pod."""
    name: str
    number: int | None = None
    """The pod's number or the node's rank, which orders the ranks."""
    host: str = ""
    heartbeat_port: int = 0
    store_port: int = 0
    """Already listening, in case this node takes the c10d store over."""
    device: Device | None = None
    """What it has one worker for each of. "cpu" means that it looked for GPUs and found none."""


class Offer(Message, frozen=True):
    """What a node brings to one round. It makes a new offer for each."""

    id: str
    nproc: int = 1
    store_port: int = 0
    """Already listening, in case this node gets rank 0 and must host the workers' store."""
    checkpoints: Any = None
    """What the node's checkpoint server holds, for the other servers to read."""
    step: int = -1
    """The newest that the node's workers have saved, which tells whether the job gets anywhere."""
    sample_port: int = 0
    """Where it takes the other nodes' samples, in case it gets rank 0."""


class Stage(str, Enum):
    PREPARING = "preparing"
    UNFIT = "unfit"
    """It cannot start, and keeps trying."""
    BROKEN = "broken"
    """It must not run workers, because of its `defect`."""
    RELEASING = "releasing"
    """Its last workers have been killed, and have yet to free their GPU memory."""
    READY = "ready"
    RUNNING = "running"
    HALTED = "halted"
    """Its workers stand still and cannot go on, so the round has to stop."""
    FAILED = "failed"
    DONE = "done"
    STORING = "storing"
    STORED = "stored"
    LEFT = "left"
    EVICTED = "evicted"


StandbyStage = Literal["none", "started", "partly paused", "paused", "promoted", "failed"]


class StandbyStatus(Message, frozen=True):
    """A node's standby workers, and what the leader needs to know to plan the next."""

    plan_id: str = ""
    stage: StandbyStage = "none"
    store_port: int = 0
    """Of their store, on the plan's first node."""
    why: str = ""
    """They have failed."""
    saved_in: str = ""
    """The last round in which this node's workers have saved a step."""
    is_leaving: bool = False
    """The node has had SIGTERM, and trains on until it is dismissed."""

    @property
    def is_alive(self) -> bool:
        return self.stage in ("started", "partly paused", "paused")


class NodeStatus(Message, frozen=True):
    stage: Stage
    offer: Offer | None = None
    failure: Failure | None = None
    stacks: tuple[Stack, ...] = ()
    defect: Failure | None = None
    """One that is recoverable may pass by itself."""
    informed: tuple[int, ...] = ()
    """The numbers of nodes that know of the job's success, where every node has to hear of it."""
    standby: StandbyStatus = StandbyStatus()


class Probe(Message, frozen=True):
    """Asks these nodes whether they reach each other."""

    id: str = ""
    nodes: tuple[Node, ...] = ()


class Links(Message, frozen=True):
    """A node's answer to a probe. It goes on trying the nodes that it could not reach."""

    probe_id: str = ""
    unreachable: tuple[str, ...] = ()


class JobCounters(Message, frozen=True):
    """What a node remembers of the job, from which a wiped store is restored."""

    round: int = 0
    restarts: int = 0
    nodes: int = 0
    uses_gpus: bool = False

    def after(self, view: View) -> JobCounters:
        restarts, uses_gpus = max(self.restarts, view.restarts), self.uses_gpus or view.uses_gpus
        if view.round >= self.round and view.members:
            return JobCounters(view.round, restarts, len(view.members), uses_gpus)
        return JobCounters(self.round, restarts, self.nodes, uses_gpus)


class Report(Message, frozen=True):
    node: Node
    status: NodeStatus
    counters: JobCounters = JobCounters()
    links: Links = Links()


class Member(Message, frozen=True):
    node: Node
    offer: Offer


class Phase(str, Enum):
    GATHERING = "gathering"
    RUNNING = "running"
    STOPPING = "stopping"
    CLOSING = "closing"
    """The writer prepares the job's outputs or its error."""
    STORING = "storing"
    """The writer has asked once more, and may store them."""
    CLOSED = "closed"

    @property
    def is_ending(self) -> bool:
        return self in (Phase.CLOSING, Phase.STORING, Phase.CLOSED)


StopKind = Literal["failure", "lost", "evicted", "joined", "asked", "store_lost"]


class Stop(Message, frozen=True):
    """Why a round stopped."""

    kind: StopKind
    nodes: tuple[str, ...] = ()
    """The names of the nodes that were lost, were evicted, joined or asked."""

    WORDS: ClassVar[dict[StopKind, str]] = {
        "lost": "is gone",
        "evicted": "got SIGTERM and is gone",
        "joined": "joined",
        "asked": "asked for a new round",
    }

    def describe(self, failure: Failure | None) -> str:
        if failure:
            return failure.headline.partition("\n")[0][:200]
        return f"{list_names(self.nodes)} {self.WORDS[self.kind]}" if self.nodes else "the store was lost"


class Outage(Message, frozen=True):
    """The job cannot be reached. The next view ends that."""

    why: str
    hopeless: bool = False
    """Waiting will not help, as with a wrong password."""
    job_goes_on: bool = False
    """The job is known to be running without this node, which so has no reason to give up."""


class Exclusion(Message, frozen=True):
    """A node that stays in the job, and gets no place in its rounds."""

    node_id: str
    name: str
    kind: Literal["failures", "defect", "link", "device"]
    why: str


class Strike(Message, frozen=True):
    """The node of the last first cause, and the newest step that had been saved by then."""

    node_id: str
    step: int


class StandbyPlan(Message, frozen=True):
    """The round that standby workers prepare."""

    id: str
    members: tuple[Member, ...]

    @property
    def store_port(self) -> int:
        """0 until the first node has told it."""
        return self.members[0].offer.store_port

    def with_store_port(self, port: int) -> StandbyPlan:
        first, *others = self.members
        return replace(self, members=(Member(first.node, replace(first.offer, store_port=port)), *others))


class StandbyView(Message, frozen=True):
    """Each round begins with a new one."""

    promoted: str = ""
    """The plan whose workers this round has."""
    fallback: str = ""
    """Or else why it has not started from standbys."""
    plan: StandbyPlan | None = None
    why: str = ""
    """Why there is no plan any more."""
    failures: int = 0
    dismissed: tuple[str, ...] = ()
    """Evicted members that need not train on."""


class View(Message, frozen=True):
    phase: Phase = Phase.GATHERING
    round: int = 0
    round_id: str = ""
    restarts: int = 0
    members: tuple[Member, ...] = ()
    """Of the current or last round, in rank order."""
    awaited: int = 0
    """With fewer nodes than this, a round starts only after the last call."""
    stop: Stop | None = None
    cause: Failure | None = None
    """The failure that stopped the last round, if one did. From `CLOSING` on, the job's error."""
    is_halting: bool = False
    """After a hang, no worker is ended until every node has taken the stacks of its own."""
    notice: str = ""
    """What a long gathering waits for."""
    writer: str = ""
    dropped: tuple[str, ...] = ()
    """Nodes that count as gone until they report again."""
    excused: tuple[str, ...] = ()
    """Members that went after their workers had finished, and that the round can do without."""
    excluded: tuple[Exclusion, ...] = ()
    strike: Strike | None = None
    uses_gpus: bool = False
    """Some node has brought a worker for each of its GPUs. That holds for the rest of the job."""
    probe: Probe = Probe()
    term: int = 0
    """It grows with each change of the c10d store's host that goes through the ledger."""
    standby: StandbyView | None = None
    """Only in a job with standby workers."""

    @property
    def serial(self) -> int:
        """Unlike the round's number, it is never given out twice, even by a host that is cut off and replaced."""
        return self.term * 1_000_000 + self.round

    @property
    def is_eviction(self) -> bool:
        return self.stop is not None and self.stop.kind == "evicted"

    @property
    def promoted_plan(self) -> str:
        """Empty unless the round has started from standbys."""
        return self.standby.promoted if self.standby else ""

    def rank_of(self, offer: Offer | None) -> int | None:
        return next((i for i, member in enumerate(self.members) if offer and member.offer.id == offer.id), None)

    @property
    def world_size(self) -> int:
        return sum(member.offer.nproc for member in self.members)
