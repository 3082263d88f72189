"""All that a node's agent is told. It can be pickled, for a simulated node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..rendezvous.membership import JoinSpec
from .journal import Journal


class NodeService(Protocol):
    """Something that lives in the agent and outlasts workers, as checkpoint memory does."""

    def open(self, bind_host: str) -> Mapping[str, str]:
        """Gives the variables by which workers find it."""

    def offer(self) -> Any:
        """JSON for the other nodes of the next round. No worker is running."""

    def begin_round(self, number: int, node_rank: int, nodes: Sequence[tuple[str, int, Any]]) -> None:
        """Takes each node's host, number of workers and offer. Must not block."""

    def flush(self) -> None:
        """This node or the job is about to end without success."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class NodePlan:
    join: JoinSpec
    nproc: int
    env: Mapping[str, str]
    start_method: str = "warm"
    monitor_interval: float = 5
    hang_timeout: float | None = None
    log_ranks: Collection[int] | None = None
    is_program: bool = False
    """The work is a whole program, which succeeds by exiting with 0."""
    grace: float = 15
    """Seconds that workers get after SIGTERM. Kubernetes allows 30, and checkpoints are flushed afterwards."""
    services: Mapping[str, Callable[[Journal], NodeService]] = field(default_factory=dict)
    handler_creator: Callable[..., Any] | None = None
    """Of a backend that is not ours."""
