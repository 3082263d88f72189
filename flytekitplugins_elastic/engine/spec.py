"""What a front end hands to `engine.run`, and what it gets back."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..checkpoint.format.location import BlobLocation, UploadPolicy
from ..cluster.etcd_credentials import EtcdCredentials
from ..config import BUILT_IN_BACKENDS, NodeRange, Timeouts
from .protocol.events import Event
from .protocol.messages import Failure
from .protocol.node_io import ExitKind
from .worker import transport

OWN_FOLDER = "FLYTE_ELASTIC_NODE_FOLDER"
"""The variable that gives workers their node's `own_folder`."""


@dataclass(frozen=True)
class JoinSpec:
    """Which job to join, where, and as whom."""

    job_id: str
    nodes: NodeRange
    name: str
    number: int | None = None
    backend: str = "c10d"
    endpoint: str = ""
    """Empty for a job of one node, which needs no store."""
    timeouts: Timeouts = field(default_factory=Timeouts)
    max_restarts: int = 0
    expected_nodes: int | None = None
    """How many nodes will come, where that is known to be fewer than the maximum."""
    hosts_store: bool | None = None
    """Left open, the first node to start on the endpoint's machine does."""
    fails_over: bool = False
    """Whether another node may take the c10d store over from the endpoint's."""
    ledger: BlobLocation | None = None
    """A folder that all nodes share, which then decides the host. Without one, a majority does."""
    grace: float = 15
    """Seconds that workers get when a pod is evicted. Kubernetes allows 30, and checkpoints are flushed afterwards."""
    local_addr: str | None = None
    etcd_prefix: str = "/flyte-elastic"
    etcd_credentials: EtcdCredentials = field(default_factory=EtcdCredentials)
    create_handler: Callable[..., Any] | None = None
    """For a backend from torch's registry, which gets `handler_configs` as they are."""
    handler_configs: Mapping[str, Any] = field(default_factory=dict)
    takes_rank_zero: bool = False
    """Whatever such a handler says, since the caller of a local run has to get rank 0's value."""
    needs_first_node: bool = False
    """For the same reason, node 0 is not excluded for its failures."""

    def configured(self, configs: Mapping[str, Any], env: Mapping[str, str]) -> JoinSpec:
        """With what `rdzv_configs` and the variables say. Another handler's keys are its own business."""
        if self.backend not in BUILT_IN_BACKENDS:
            from .torch_registry import find_creator  # It imports torch.

            return replace(self, create_handler=find_creator(self.backend), handler_configs=dict(configs))
        return replace(
            self,
            timeouts=Timeouts.parse(configs),
            etcd_prefix=str(configs.get("etcd_prefix", self.etcd_prefix)),
            etcd_credentials=EtcdCredentials.parse(env, configs),
        )


@dataclass(frozen=True)
class Spec:
    """All that one node is told. It can be pickled, for a simulated node."""

    join: JoinSpec
    nproc: int
    env: Mapping[str, str]
    """What every worker's environment starts from."""
    start_method: str = "warm"
    libraries: Sequence[str] = ()
    """The front end's own modules, for the warm process to import. The first is the one that loads the work."""
    preload: Sequence[str] = ()
    hang_timeout: float | None = None
    log_ranks: Collection[int] | None = None
    is_program: bool = False
    """The work is a whole program, which succeeds by exiting with 0."""
    life_record: str | None = None
    """A path that outlives this container and not its pod, by which the node knows how often it has died."""
    outlasts_setup_errors: bool = False
    """A node that cannot start stays in the job and tries again, instead of raising."""
    blob: BlobLocation | None = None
    keeps_last_step: bool = False
    """Checkpoints outlive the job, so the last one is stored however it ends."""
    uploads: UploadPolicy = field(default_factory=UploadPolicy)
    simulated: Sequence[Spec] = ()
    """The other nodes of a local run."""
    starts_etcd: bool = False
    own_folder: str | None = None
    """A simulated node works in it, and finds it empty at each start, as a new pod would."""


@dataclass(frozen=True)
class Work:
    prepare: Callable[[], Callable[[], object]]
    """Gives what each worker calls. It runs on a thread of its own, and may take long."""
    reducer: transport.Reducer | None = None
    locate: Callable[[], BlobLocation | None] = lambda: None
    """Where checkpoints go, if the spec could not say because that depends on the inputs. It follows `prepare`."""
    epilogue: Callable[[], Callable[[], object] | None] = lambda: None
    """In a round of several nodes, each runs this in one more process after its workers. It follows `prepare`."""

    def dump(self) -> int:
        return transport.dump_work(self.prepare(), self.reducer, self.epilogue())


class Result:
    """What one of this node's workers returned or raised, still pickled."""

    def __init__(self, fd: int) -> None:
        self._fd = os.dup(fd)
        self.close = weakref.finalize(self, os.close, self._fd)

    def load(self) -> Any:
        """Once only: a large result should not be in memory twice for longer than it must."""
        try:
            return transport.load_result(self._fd)
        finally:
            self.close()


@dataclass(frozen=True)
class Outcome:
    kind: ExitKind
    failure: Failure | None = None
    """The job's first cause."""
    why: str = ""
    """Why this node left a job that may go on."""
    result: Result | None = None
    """Rank 0's value or the first cause's exception, if that rank ran on this node."""


class Sink:
    """Where a job's story and its result go. This one keeps nothing.

    Every method runs on a thread of its own, so a slow one holds up nothing else.
    """

    def record(self, events: Sequence[Event]) -> None:
        """On every node, in the order in which they happened."""

    def publish(self) -> None:
        """Now and then, on the node that has rank 0, if events have been recorded since the last time."""

    def convert(self, outcome: Outcome) -> None:
        """On the writer: gets the job's outputs or its error ready, and stores nothing yet."""

    def store(self) -> None:
        """On the writer. It raises unless all is stored, and is then called again."""

    def is_stored(self) -> bool:
        """Whether any node has stored the job's result, whole."""
        return False

    def claim(self) -> bool:
        """Marks the job as started, and tells whether this node was the first to do so."""
        return True
