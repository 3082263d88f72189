"""What a node's rules are given, and what they remember."""

from __future__ import annotations

from enum import Enum, auto

from msgspec import Struct

from . import node_io as io
from .messages import Failure, JobCounters, Message, NodeStatus, Outage, Stack, Stage, StandbyStatus, View
from .seat import Seat


class NodeRules(Message, frozen=True):
    node_id: str
    join_timeout: float
    close_timeout: float
    grace: float
    outage_spares_workers: bool = False
    """Whether the store is apart from the job, so that workers can train on without it."""
    defect: Failure | None = None
    """Why this node must not run workers at all."""
    keeps_last_step: bool = False
    """Checkpoints outlive the job, so the last one is stored after a success and after Ctrl-C too."""


class ActionStatus(Enum):
    NOT_BEGUN = auto()
    DUE = auto()
    """It has failed and is to be tried again, or it waits for its turn."""
    UNDER_WAY = auto()
    DONE = auto()


class WorkersPhase(Enum):
    NONE = auto()
    RUNNING = auto()
    HALTED = auto()
    """Hung, and standing still. Their end would fail the other nodes' workers before those are looked at."""
    STOPPING = auto()
    RELEASING = auto()
    """Killed, with their GPU memory still in use. Only new workers have to wait for that."""
    STUCK = auto()


class Writing(Enum):
    NOT_BEGUN = auto()
    CONVERTING = auto()
    ASKING = auto()
    """The leader is asked once more, since this node may have been replaced while it converted."""
    STORING = auto()
    PAUSED = auto()
    STORED = auto()


class NodeState(Struct):
    view: View = View()
    outage: Outage | None = None
    counters: JobCounters = JobCounters()
    status: NodeStatus = NodeStatus(Stage.PREPARING)

    preparing: ActionStatus = ActionStatus.NOT_BEGUN
    seat: Seat | None = None
    is_offering: bool = False
    workers: WorkersPhase = WorkersPhase.NONE
    last_save: ActionStatus = ActionStatus.NOT_BEGUN
    failure: Failure | None = None
    stacks: tuple[Stack, ...] = ()
    """With `failure`, how the last round's workers fared. The next offer carries both."""
    standby: StandbyStatus = StandbyStatus()
    standby_plans: tuple[str, ...] = ()
    """The latest that this node has had a part in."""

    flushing: ActionStatus = ActionStatus.NOT_BEGUN
    flush_failure: Failure | None = None
    writing: Writing = Writing.NOT_BEGUN
    verdict: Failure | None = None
    """The error that this node writes, if it writes one."""
    store_failures: int = 0
    store_trouble: str = ""

    result_check: ActionStatus = ActionStatus.NOT_BEGUN
    was_away: bool = False
    """The job may have ended during an outage, and the rendezvous have forgotten it since."""
    start_mark: ActionStatus = ActionStatus.NOT_BEGUN
    giving_up: str = ""
    """Why this node no longer waits for the job."""
    is_evicted: bool = False
    handing_over: ActionStatus = ActionStatus.NOT_BEGUN
    exit: io.Exit | None = None
    """Set once the node has left the job. It exits when its workers are gone."""

    deadlines: dict[str, float] = {}
    wake_at: float | None = None

    @property
    def is_working(self) -> bool:
        return self.workers is WorkersPhase.RUNNING and self.status.stage is not Stage.DONE

    @property
    def has_rank_zero(self) -> bool:
        return self.seat is not None and self.seat.round_id is not None and self.view.rank_of(self.seat.offer) == 0
