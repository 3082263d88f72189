"""One call of an Elastic task, from its placement to rank 0's value or the job's error."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from flytekit.core.context_manager import FlyteContext, FlyteContextManager

from ..config import BUILT_IN_BACKENDS, Elastic
from ..engine.agent.local_etcd import LocalEtcd
from ..engine.agent.plan import NodePlan
from ..engine.agent.signals import Terminated, raising_signals
from ..engine.agent.start_methods import start_method_for
from ..engine.protocol.messages import Failure
from ..engine.worker import transport
from ..engine.worker.failures import SetupError, unwrap
from ..log import logger
from .call import Call, Returned
from .context import share_downloads
from .errors import WorkerFailedError, error_for
from .placement import join_command, place
from .reporter import Reporter
from .storage import blob_location

if TYPE_CHECKING:
    from ..engine.agent.simulated_nodes import SimulatedNode

T = TypeVar("T")

WORKER_LIBRARIES = (
    "flytekitplugins_elastic.flyte1.script",
    "flytekitplugins_elastic.flyte1.warm_up",
    "flytekitplugins_elastic.checkpoint.client.session",
)


@dataclass(frozen=True)
class TaskFacts:
    name: str
    config: Elastic
    wants_gpus: bool
    is_program: bool
    with_deck: bool


class Run:
    """As a context manager it joins the job, and leaves nothing behind."""

    def __init__(self, task: TaskFacts, ctx: FlyteContext) -> None:
        self._task, self._ctx = task, ctx
        self._placement = place(task.config, task.name, task.wants_gpus, ctx)
        self._cleanup = contextlib.ExitStack()
        self._simulated: list[SimulatedNode] = []
        self._reporter = Reporter(ctx, task.with_deck)

    def __enter__(self) -> Run:
        with contextlib.ExitStack() as cleanup:
            self._cleanup = cleanup
            cleanup.enter_context(raising_signals())
            self._join()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with self._cleanup:
            if isinstance(error, (Terminated, KeyboardInterrupt)):
                for node in self._simulated:
                    node.send_signal(signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
            if isinstance(error, Terminated):
                logger.warning("got SIGTERM: leaving the job")
                self._agent.evict()
                for node in self._simulated:
                    node.wait(self._placement.own.grace)

    def dispatch(self, attempt: Callable[[], T]) -> T:
        """Runs `attempt`, which converts inputs, calls `train` and converts outputs."""
        return attempt()

    def train(self, call: Call) -> Any:
        if self._placement.problem:
            raise SetupError(self._placement.problem)
        self._agent.work = work = transport.dump_work(call, share_downloads)
        self._cleanup.callback(os.close, work)
        self._simulate(work)
        self._agent.run()
        return self._conclude()

    def _join(self) -> None:
        own, config = self._placement.own, self._task.config
        self._starter = start_method_for(own.start_method, WORKER_LIBRARIES, config.preload, own.env)
        # Only now, so that torch loads here and in the warm process at the same time.
        from ..engine.agent.agent import Agent

        if self._placement.is_local and own.join.backend == "etcd-v3":
            self._cleanup.callback(LocalEtcd(own.join.endpoint, self._starter, own.env).close)
        self._plans = [self._complete(plan) for plan in (own, *self._placement.simulated)]
        self._agent = self._cleanup.enter_context(
            contextlib.closing(Agent(self._plans[0], self._starter, self._reporter.journal))
        )
        self._reporter.publish_while(lambda: self._agent.speaks_for_the_job)
        self._cleanup.callback(self._reporter.close)
        join = self._plans[0].join
        if self._placement.is_local and join.nodes.max > 1 and join.backend != "static":
            logger.info("to add a node, run: %s", join_command(join))

    def _complete(self, plan: NodePlan) -> NodePlan:
        from ..checkpoint.server.server import CheckpointServer
        from ..engine.rendezvous.torch_adapter import find_creator

        creator = None if plan.join.backend in BUILT_IN_BACKENDS else find_creator(plan.join.backend)
        services = {"checkpoint": partial(CheckpointServer, blob=blob_location(self._ctx))}
        return replace(plan, is_program=self._task.is_program, handler_creator=creator, services=services)

    def _simulate(self, work: int) -> None:
        from ..engine.agent.simulated_nodes import SimulatedNode

        for plan in self._plans[1:]:
            self._simulated.append(node := SimulatedNode(plan, self._starter, work))
            self._cleanup.callback(node.close)

    def _conclude(self) -> Any:
        agent = self._agent
        if agent.is_writer and agent.may_store():
            agent.announce_stored()
        self._reporter.finish()
        if agent.view.cause:
            raise self._error(agent.view.cause)
        if not agent.holds_rank_zero:
            logger.info("the job has finished, and rank 0's node has its result")
            raise SystemExit(0)
        return self._result()

    def _result(self) -> Any:
        if self._task.is_program:
            return None
        result = self._agent.result_file(0)
        assert result is not None, "rank 0 ran here"
        returned: Returned = transport.load_result(result)
        return returned.deliver(FlyteContextManager.current_context())

    def _error(self, failure: Failure) -> WorkerFailedError:
        original = None
        if failure.kind == "exception" and (file := self._agent.result_file(failure.rank)) is not None:
            with contextlib.suppress(Exception):  # Many exceptions cannot be unpickled.
                original = unwrap(transport.load_result(file))
        return error_for(failure, original if isinstance(original, Exception) else None)
