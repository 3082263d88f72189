"""What a front end hands to `engine.run`, and what it gets back."""

from __future__ import annotations

import contextlib
import os
import signal
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..checkpoint.format.location import BlobLocation, UploadPolicy
from ..cluster.etcd_credentials import EtcdCredentials
from ..config import BUILT_IN_BACKENDS, NodeRange, Timeouts
from ..system.log import logger
from .output import Output
from .protocol.events import Event, Readings
from .protocol.messages import Device, Failure
from .protocol.node_io import ExitKind
from .secret import SecretFile
from .worker import transport
from .worker.failures import SetupError, unwrap

OWN_FOLDER = "FLYTE_ELASTIC_NODE_FOLDER"
"""The variable that gives workers their node's `own_folder`."""


class NodeSetupError(SetupError):
    """This node cannot start now, through no fault of the task. Another node, or a later start, may."""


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
    """Seconds after which an evicted pod uploads its checkpoint, whatever its workers do. Kubernetes allows 30."""
    shutdown_timeout: float = 30
    """Seconds that a worker gets for its SIGTERM handler, as under torchrun, or to clean up after a failure."""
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
    awaits_every_number: bool = False
    """After a success, the leader stays for nodes that have yet to come, since nothing else would tell them."""
    device: Device | None = None
    secret: str | SecretFile = field(default="", repr=False, compare=False)
    """Empty where the nodes have no way to share one."""
    command: str = ""
    """A digest of what this node runs, for a job that was given no name. Nodes that differ in it do not meet."""
    standby: bool = False

    def with_grace(self, seconds: float) -> JoinSpec:
        """One number from the user sets both times."""
        return replace(self, grace=seconds, shutdown_timeout=seconds)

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
    output: Output = field(default_factory=Output)
    role: str = "default"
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
    extra_buffers: int = 0
    """How many more copies of its checkpoint a node may hold than it needs."""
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
    """Unless `nnodes` is 1, each node runs this in one more process after its workers. It follows `prepare`."""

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

    def exit_if_cut_short(self) -> None:
        """Both pass through Flyte's runtimes, which then write nothing."""
        if self.kind == "interrupted":
            raise KeyboardInterrupt
        if self.kind in ("evicted", "left"):
            raise SystemExit(128 + signal.SIGTERM if self.kind == "evicted" else 1)

    def require_result(self, is_local: bool) -> Result:
        """After a success. A node that was started by hand, and has not had rank 0, exits here."""
        if self.result is None and is_local:
            raise RuntimeError(
                "The job finished without this node, and only this one can return its result: see the log."
            )
        if self.result is None:
            logger.info("the job has finished, and rank 0's node has its result")
            raise SystemExit(0)
        return self.result

    def original_error(self) -> Exception | None:
        with contextlib.suppress(Exception):  # Many exceptions cannot be unpickled.
            if self.result and isinstance(error := unwrap(self.result.load()), Exception):
                return error
        return None


class Sink:
    """Where a job's story and its result go. This one keeps nothing.

    Every method runs on a thread of its own, so a slow one holds up nothing else.
    """

    def record(self, events: Sequence[Event]) -> None:
        """On every node, in the order in which they happened."""

    def measure(self, readings: Readings) -> None:
        """On the node that has rank 0, about once a second."""

    def publish(self) -> None:
        """Now and then, on the node that has rank 0, if anything has been recorded since the last time."""

    def convert(self, outcome: Outcome) -> None:
        """On the writer: gets the job's outputs or its error ready, and stores nothing yet."""

    def store(self) -> None:
        """On the writer. It raises unless all is stored, and is then called again."""

    def is_stored(self) -> bool:
        """Whether any node has stored the job's result, whole."""
        return False

    def mark_started(self) -> bool:
        """Marks the job as started, and tells whether this node was the first to do so."""
        return True
