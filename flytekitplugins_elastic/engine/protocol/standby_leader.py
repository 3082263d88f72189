"""The leader's rules for standby workers: which round they prepare, and whether that round starts from them.

    plan -> (the first node gives its port) -> every node starts them -> promote them on all nodes, or on none

A plan never changes its nodes, since its workers have formed a process group. It is replaced by one with a new id.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from .blame import is_gpu_or_memory_fault
from .messages import Member, Offer, Phase, StandbyPlan, StandbyStatus, StandbyView
from .node_reports import NodeReports, in_rank_order

START_DELAY = 1.0
"""Standbys leave the steps after a restart alone. Each of their failures doubles this."""
MAX_FAILURES = 3
"""In a row, and in one round."""
STEADY_PLAN = 120.0
"""Standbys that have lasted this long end such a row. Some go stale now and then, as with each new folder of a run."""
PAUSE_PATIENCE = 5.0
"""Once a standby has paused, the others may be waiting for it in a collective, where they never pause."""
SET_UP_PATIENCE = 600.0
"""How long a node that joins waits for the standbys of the larger job."""


@dataclass(frozen=True)
class StandbyPlanner:
    """It is made anew for each question, and changes nothing."""

    nodes: NodeReports
    has_lasted: Callable[[str, float], bool]

    @property
    def standby(self) -> StandbyView:
        return self.nodes.view.standby or StandbyView()

    def review(self, new_id: str) -> StandbyView:
        """In every phase: gives up a plan that cannot serve. While the job trains, it makes the next."""
        standby, plan = self.standby, self.standby.plan
        if failed := self.failed_promotions():
            return replace(standby, plan=None, why=failed[0][1].why)
        if plan and (failed := self._failed(plan.id, plan.members)):
            standby = replace(standby, plan=None, why=failed[0][1].why, failures=standby.failures + 1)
        elif plan and (why := self._obstacle(plan)):
            standby = replace(standby, plan=None, why=why)
        elif plan and not plan.store_port and (first := self._status(plan.members[0])).plan_id == plan.id:
            standby = replace(standby, plan=plan.with_store_port(first.store_port))
        elif plan and standby.failures and self.has_lasted(f"steady {plan.id}", STEADY_PLAN):
            standby = replace(standby, failures=0)
        if self.nodes.view.phase is not Phase.RUNNING:
            return standby
        standby = self._with(standby)._plan_ahead(new_id)
        if (leaving := self.leaving()) and not self._with(standby).is_worth_waiting():
            return replace(standby, dismissed=leaving)
        return standby

    def leaving(self) -> tuple[str, ...]:
        """The members that have had SIGTERM, and train on."""
        return tuple(member.node.id for member in self.nodes.view.members if self._status(member).is_leaving)

    def delays_admission(self) -> bool:
        """Newcomers wait for their standbys, or for the round that an evicted member is about to end anyway."""
        return self.nodes.view.standby is not None and (bool(self.leaving()) or self.is_worth_waiting())

    def is_worth_waiting(self) -> bool:
        """Whether a change of nodes had better wait, since the standbys for it are still at their set-up."""
        plan, members = self.standby.plan, self._next_members()
        if not members or self.has_lasted("standbys' set-up", SET_UP_PATIENCE):
            return False
        if not plan or _ids(plan.members) != _ids(members):
            return True
        stages = [status.stage if status.plan_id == plan.id else "none" for status in map(self._status, members)]
        if "none" in stages or set(stages) == {"started"}:
            return True
        return set(stages) != {"paused"} and not self.has_lasted(f"pausing {plan.id}", PAUSE_PATIENCE)

    def begin_round(self, members: Sequence[Member]) -> StandbyView:
        """Promotes the standbys of all these nodes, or of none."""
        plan = self.standby.plan
        if plan is None:
            return StandbyView(fallback=self.standby.why or "none had been started yet")
        if _ids(plan.members) != _ids(members):
            return StandbyView(fallback="they were started for other nodes or ranks")
        for member in members:
            if (status := self._status(member)).plan_id != plan.id or not status.is_alive:
                return StandbyView(fallback=f"{member.node.name} has none")
        return StandbyView(promoted=plan.id)

    def failed_promotions(self) -> list[tuple[Member, StandbyStatus]]:
        """The members whose standbys turned out to be unfit only after the round had started from them."""
        return self._failed(self.standby.promoted, self.nodes.view.members) if self.standby.promoted else []

    def _with(self, standby: StandbyView) -> StandbyPlanner:
        nodes = self.nodes
        view = replace(nodes.view, standby=standby)
        return StandbyPlanner(NodeReports(nodes.rules, view, nodes.reports), self.has_lasted)

    def _plan_ahead(self, new_id: str) -> StandbyView:
        standby, view, members = self.standby, self.nodes.view, self._next_members()
        if _ids(members) == _ids(view.members) and view.restarts >= self.nodes.rules.max_restarts:
            return replace(standby, plan=None, why="no restart is left")
        if not members or (standby.plan and _ids(standby.plan.members) == _ids(members)):
            return standby
        delay = 0 if self.leaving() and not standby.failures else START_DELAY * 2**standby.failures
        if not self.has_lasted(f"standbys for {_ids(members)} after {standby.failures}", delay):
            return standby
        seats = tuple(Member(member.node, Offer("", member.offer.nproc)) for member in members)
        return replace(standby, plan=StandbyPlan(new_id, seats), why="")

    def _obstacle(self, plan: StandbyPlan) -> str:
        view = self.nodes.view
        if view.phase.is_ending:
            return "the job was about to end"
        if gone := [member.node.name for member in plan.members if member.node.id in view.dropped]:
            return f"{gone[0]} is gone"
        if view.phase is not Phase.RUNNING and view.cause and is_gpu_or_memory_fault(view.cause):
            return "the fault was a GPU error or a lack of memory"
        return ""

    def _next_members(self) -> list[Member]:
        """Those of a round that started now. Empty if standbys cannot be started for it."""
        nodes, view = self.nodes, self.nodes.view
        # A program that saves nothing would never pause, and one that has saved is through its own set-up.
        is_training = any(self._status(member).saved_in == view.round_id for member in view.members)
        is_whole = all(nodes.status(member) and not nodes.is_done(member) for member in view.members)
        if not (is_training and is_whole) or self.standby.failures >= MAX_FAILURES:
            return []
        present = {member.node.id: member for member in (*view.members, *nodes.newcomers())}
        staying = (present[node_id] for node_id in nodes.reports if node_id in present)
        fit = (m for m in staying if not self._status(m).is_leaving and not (view.uses_gpus and m.node.device == "cpu"))
        members = in_rank_order(fit)[: nodes.rules.max_nodes]
        return members if len(members) >= nodes.rules.min_nodes else []

    def _failed(self, plan_id: str, members: Sequence[Member]) -> list[tuple[Member, StandbyStatus]]:
        statuses = ((member, self._status(member)) for member in members)
        return [(member, own) for member, own in statuses if own.plan_id == plan_id and own.stage == "failed"]

    def _status(self, member: Member) -> StandbyStatus:
        return status.standby if (status := self.nodes.status(member)) else StandbyStatus()


def _ids(members: Sequence[Member]) -> list[str]:
    return [member.node.id for member in members]
