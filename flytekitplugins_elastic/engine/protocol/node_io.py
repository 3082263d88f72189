"""What a node's rules are told, and what they ask for. The agent and the simulator both speak this."""

from __future__ import annotations

from typing import Literal

from .messages import Failure, JobCounters, Message, NodeStatus, Offer, Outage, Stack, View

ExitKind = Literal["succeeded", "failed", "over", "evicted", "interrupted", "left"]
"""The first three mean that the job's result is stored. With "over", this node does not know what it is."""


class Prepare(Message, frozen=True):
    """Get the work and the start method ready."""


class Prepared(Message, frozen=True):
    failure: Failure | None = None


class MakeOffer(Message, frozen=True):
    """Give up the last round's store, and take stock of the checkpoints."""


class Offered(Message, frozen=True):
    offer: Offer


class StartWorkers(Message, frozen=True):
    """If the view says so, by promoting the standbys."""

    view: View
    offer: Offer


class WorkersEnded(Message, frozen=True):
    """All have finished, or one has failed. It comes again if a likelier cause turns up."""

    failure: Failure | None = None


class NewRoundWanted(Message, frozen=True):
    """A worker has to start again, through no fault of the program."""


class StopWorkers(Message, frozen=True):
    grace: float
    """What any worker gets after SIGTERM. One with a handler of the program's own gets the shutdown time-out."""


class HaltWorkers(Message, frozen=True):
    """Take their stacks, and leave them standing."""


class WorkersStopped(Message, frozen=True):
    failure: Failure | None = None
    stacks: tuple[Stack, ...] = ()
    halted: bool = False
    stuck: bool = False
    """SIGKILL has not ended them all. This event comes again if it ever does."""
    releasing: bool = False
    """They have been killed, and have yet to free their GPU memory. This event comes again within a minute."""


class SaveLastStep(Message, frozen=True):
    """Have the job's workers save a step and stand still. Asking this node's is enough, since they tell the others."""


class LastStepSaved(Message, frozen=True):
    """Every rank has saved it. Or none will: the program does not offer it, or a worker has ended."""


class StartStandbys(Message, frozen=True):
    """By the view's plan."""

    view: View


class DiscardStandbys(Message, frozen=True):
    pass


class StandbysStarted(Message, frozen=True):
    plan_id: str
    store_port: int


class StandbysPaused(Message, frozen=True):
    plan_id: str
    are_all: bool


class StandbysFailed(Message, frozen=True):
    """It may come until each of them has confirmed its promotion."""

    plan_id: str
    why: str


class StepSaved(Message, frozen=True):
    """For the first time in this round, in a job with standbys."""


class HandOver(Message, frozen=True):
    """Finish copying to another node what only this one holds."""


class HandedOver(Message, frozen=True):
    pass


class Flush(Message, frozen=True):
    """Send the newest checkpoint to the blob store."""


class Flushed(Message, frozen=True):
    failure: Failure | None = None
    """It matters only to a job that would succeed without its last step."""


class Convert(Message, frozen=True):
    """Have the sink make the job's outputs, or its error, ready to store."""

    failure: Failure | None


class Converted(Message, frozen=True):
    pass


class Store(Message, frozen=True):
    pass


class Stored(Message, frozen=True):
    pass


class StoreFailed(Message, frozen=True):
    why: str


class CheckForResult(Message, frozen=True):
    """Ask the sink whether the job's result is stored."""


class ResultChecked(Message, frozen=True):
    is_stored: bool


class MarkStarted(Message, frozen=True):
    """Mark the job as started, in the sink."""


class MarkedStarted(Message, frozen=True):
    is_first: bool | None
    """None if the sink could not be reached."""


class Post(Message, frozen=True):
    status: NodeStatus
    counters: JobCounters


class SayWaiting(Message, frozen=True):
    why: str


class Leave(Message, frozen=True):
    """Tell the job that this node is gone."""

    is_evicted: bool = False


class Exit(Message, frozen=True):
    kind: ExitKind
    failure: Failure | None = None
    why: str = ""


class Tick(Message, frozen=True):
    """Only time has passed."""


class Evicted(Message, frozen=True):
    """SIGTERM."""


class Interrupted(Message, frozen=True):
    """SIGINT."""


class Crashed(Message, frozen=True):
    """A thread or a task of the agent has died."""


_Answer = (
    Prepared | Offered | WorkersStopped | Flushed | Converted | Stored | StoreFailed | ResultChecked | MarkedStarted
)
_News = View | Outage | WorkersEnded | NewRoundWanted | Tick | Evicted | Interrupted | Crashed
StandbyEvent = StepSaved | StandbysStarted | StandbysPaused | StandbysFailed
NodeEvent = _News | StandbyEvent | LastStepSaved | HandedOver | _Answer

SlowAction = (
    Prepare | MakeOffer | StopWorkers | HaltWorkers | HandOver | Flush | Convert | Store | CheckForResult | MarkStarted
)
"""Each is answered by one event."""
NodeAction = (
    SlowAction | SaveLastStep | StartWorkers | StartStandbys | DiscardStandbys | Post | SayWaiting | Leave | Exit
)
