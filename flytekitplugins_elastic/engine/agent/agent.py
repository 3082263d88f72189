"""One node's agent. It starts and stops workers as the job's view says, and reports on them."""

from __future__ import annotations

import contextlib
import math
import queue
import time
from collections.abc import Callable
from typing import Any, cast

from torch.distributed.elastic.agent.server import ElasticAgent, RunResult, WorkerGroup, WorkerSpec, WorkerState

from ..protocol.messages import Failure, Phase, Stack, Status, View
from ..rendezvous.backends import open_membership
from ..rendezvous.handler import Rendezvous
from ..rendezvous.membership import Outage
from .environment import worker_environment
from .group import Group
from .journal import Journal
from .plan import NodePlan
from .process import ProcessSpec
from .start_methods import StartMethod

ROLE = "default"
RESTART_GRACE = 0.25
"""Between SIGTERM and SIGKILL when a round is over. Every other node is waiting."""
REMINDER_INTERVAL = 60.0


class Unreachable(Exception):  # noqa: N818
    """This node cannot reach the job, and cannot tell whether the job is well without it."""


class Agent(ElasticAgent):
    """Joins the job when it is made. `run` returns when the job has ended, or this node must end it."""

    def __init__(self, plan: NodePlan, starter: StartMethod, journal: Journal) -> None:
        self.view = View()
        self.work: int | None = None
        """From `transport.dump_work`. To be set before `run`."""
        self._plan, self._starter, self._journal = plan, starter, journal
        self._inbox: queue.SimpleQueue[View | Outage | None] = queue.SimpleQueue()
        self._group: Group | None = None
        self._reported: tuple[Status, Failure | None] | None = None
        self._outage: Outage | None = None
        self._reminded: tuple[str, float] = ("", 0.0)
        self._dismissed = self._flushed = False
        self.has_offered = False
        membership = open_membership(plan.join, plan.handler_creator)
        self._services = {name: create(journal) for name, create in plan.services.items()}
        self._env = dict(plan.env)
        for service in self._services.values():
            self._env.update(service.open(membership.bind_host))
        self._rendezvous = Rendezvous(membership, self._inbox.put)
        self._workers = WorkerGroup(
            WorkerSpec(ROLE, plan.nproc, self._rendezvous, entrypoint="task", max_restarts=plan.join.max_restarts)
        )

    @property
    def is_writer(self) -> bool:
        """Whether it falls to this node to store the job's outputs or its error."""
        ending = self.view.phase in (Phase.CLOSING, Phase.STORING)
        return ending and self.view.writer == self._rendezvous.membership.node.id and not self._dismissed

    @property
    def _is_working(self) -> bool:
        return self._group is not None and not self._group.is_stopped and not self._group.is_done

    @property
    def is_adrift(self) -> bool:
        """Whether the job could have ended without this node being told."""
        return self._outage is not None or self.view.phase is Phase.GATHERING

    @property
    def holds_rank_zero(self) -> bool:
        return self._workers.group_rank == 0 and self._group is not None

    @property
    def speaks_for_the_job(self) -> bool:
        """True of one node at a time, as long as this one hears from the job."""
        return (
            self.holds_rank_zero
            and self._outage is None
            and self._rendezvous.membership.node.id not in self.view.dropped
        )

    def get_worker_group(self, role: str = ROLE) -> WorkerGroup:
        return self._workers

    def run(self, role: str = ROLE) -> RunResult:
        self._starter.wait_until_ready()  # A node that joined sooner would keep all the others waiting.
        self.has_offered = True
        self._offer()
        self._serve(until=self._has_verdict)
        self._workers.state = WorkerState.FAILED if self.view.cause else WorkerState.SUCCEEDED
        return RunResult(self._workers.state)

    def sit_out(self, why: Failure, seconds: float) -> bool:
        """Stays in the job as a node that cannot work. Tells whether the job came to its end meanwhile."""
        self._rendezvous.report(Status.UNFIT, why)
        self._serve(until=self._has_verdict, timeout=seconds)
        return self._has_verdict()

    def result_file(self, rank: int | None) -> int | None:
        return self._group.result_file(rank) if self._group else None

    def may_store(self) -> bool:
        """Asks the leader once more: this node may have been replaced while it prepared the outputs."""
        self._rendezvous.report(Status.STORING)
        self._serve(until=lambda: self.view.phase is Phase.STORING or not self.is_writer)
        return self.is_writer

    def announce_stored(self) -> None:
        self._rendezvous.set_closed()

    def dismiss(self) -> None:
        """From any thread: the job is known to have ended."""
        self._dismissed = True
        self._inbox.put(None)

    def evict(self) -> None:
        """On SIGTERM. The others hear first, so that they need not wait out this node's grace period."""
        self._rendezvous.leave()
        if self._group:
            self._group.stop(self._plan.grace)
        self._flush()

    def close(self) -> None:
        with contextlib.ExitStack() as steps:  # Last in, first out, and each runs whatever the others raise.
            for service in self._services.values():
                steps.callback(service.close)
            steps.callback(self._rendezvous.close)
            if self._group:
                steps.callback(self._group.close)
                steps.callback(self._group.stop, RESTART_GRACE)

    def _has_verdict(self) -> bool:
        return self._dismissed or self.is_writer or self.view.phase is Phase.CLOSED

    def _serve(self, until: Callable[[], bool], timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        while not until() and time.monotonic() < deadline:
            patience = min(self._plan.monitor_interval, self._watch_workers(), self._mind_waiting())
            with contextlib.suppress(queue.Empty):
                update = self._inbox.get(timeout=max(0, min(patience, deadline - time.monotonic())))
                if isinstance(update, View):
                    self._outage = None
                    self._follow(update)
                elif update:
                    self._outage = update

    def _follow(self, view: View) -> None:
        self.view = view
        self._journal.saw(view)
        if view.phase.is_ending:
            if self._group:
                self._group.stop(RESTART_GRACE)
            if view.cause:
                self._flush()
        elif self._rendezvous.is_invited(view):
            self._start_workers(view)
        elif self._rendezvous.is_spent(view):
            self._offer()

    def _offer(self) -> None:
        """Stops any workers, says how they fared, and asks for the next round."""
        group = self._group if self._group and not self._group.is_stopped else None
        stacks: tuple[Stack, ...] = ()
        if group and self.view.cause and self.view.cause.kind == "hang":
            stacks = group.halt()  # Their end would fail the other nodes' workers before those are looked at.
        elif group:
            group.stop(RESTART_GRACE)
        offers = {name: service.offer() for name, service in self._services.items()}
        self._rendezvous.offer(self._plan.nproc, offers, group.failure if group else None, stacks)

    def _start_workers(self, view: View) -> None:
        assert self.work is not None, "a node offers itself only once it has its work"
        plan, workers = self._plan, cast(Any, self._workers)  # torch types its fields as None.
        if self._group:
            self._group.stop(RESTART_GRACE)  # After a hang, they are still there.
        node_rank, store = self._rendezvous.enter(view)
        for name, service in self._services.items():
            nodes = [(m.node.host, m.offer.nproc, m.offer.services[name]) for m in view.members]
            service.begin_round(view.round, node_rank, nodes)
        workers.group_rank, workers.group_world_size = node_rank, len(view.members)
        workers.master_addr, workers.master_port = store.master_addr, store.master_port
        workers.state = WorkerState.HEALTHY
        first_rank = sum(member.offer.nproc for member in view.members[:node_rank])
        for worker in workers.workers:
            worker.global_rank = worker.role_rank = first_rank + worker.local_rank
            worker.world_size = worker.role_world_size = view.world_size
        specs = [
            ProcessSpec(
                work=self.work,
                env=worker_environment(self._env, workers, worker, view.restarts),
                host=plan.join.name,
                rank=worker.global_rank,
                prefix=f"[rank {worker.global_rank}] " if view.world_size > 1 else None,
                shown=plan.log_ranks is None or worker.global_rank in plan.log_ranks,
                reads_stdin=worker.global_rank == 0,
                is_program=plan.is_program,
            )
            for worker in workers.workers
        ]
        if self._group:
            self._group.close()
        self._group, self._reported = Group(plan.hang_timeout, lambda: self._inbox.put(None)), None
        self._group.start(self._starter, specs)

    def _watch_workers(self) -> float:
        """Reports any change in the workers, and gives the seconds until they need another look."""
        group = self._group
        if group is None or group.is_stopped:
            return math.inf
        seconds = group.update()
        if group.has_progressed:
            self._journal.training()
        news = (Status.FAILED, group.failure) if group.failure else (Status.DONE, None) if group.is_done else None
        if news and news != self._reported:
            self._reported = news
            self._rendezvous.report(*news)
        return math.inf if seconds is None else seconds

    def _mind_waiting(self) -> float:
        """Says what a long wait is for, and ends one that is hopeless."""
        training_on = self._is_working and self._rendezvous.membership.outage_spares_workers
        if self._outage and not training_on and (why := self._rendezvous.hopeless_outage()):
            raise Unreachable(why)
        why = self._waiting_for()
        last, due = self._reminded
        if why != last:
            self._reminded = why, time.monotonic() + 2  # Most waits are over by then.
        elif why and time.monotonic() >= due:
            self._journal.waiting(why)
            self._reminded = why, time.monotonic() + REMINDER_INTERVAL
        return 1 if why else math.inf

    def _waiting_for(self) -> str:
        if self._outage:
            return self._outage.why
        if self.view.phase is Phase.RUNNING and not self._is_working:
            spare = self._group is None or self._group.is_stopped
            return "standing by for a place in the job" if spare else "other nodes are still working"
        if self.view.phase.is_ending and not self.is_writer:
            return "another node is storing the job's result"
        return ""

    def _flush(self) -> None:
        if not self._flushed:
            self._flushed = True
            for service in self._services.values():
                service.flush()
