"""A node's rules for its standby workers. The leader's are in `standby_leader`.

start -> pause -> check, once the last round's workers are gone -> promote
  +--------+--------+---> discard
"""

from __future__ import annotations

from msgspec.structs import replace

from . import node_io as io
from .messages import Phase, StandbyPlan, StandbyStage
from .node_state import ActionStatus, NodeState, WorkersPhase

TRAINING_SHARE = 2 / 3
"""Of its grace period, an evicted node trains on for this much at most. It then has to hand its checkpoint over."""
REMEMBERED_PLANS = 16


class NodeStandbys:
    """It works on a step's copy of the node's state, and adds to that step's actions."""

    def __init__(self, node_id: str, state: NodeState, actions: list[io.NodeAction]) -> None:
        self._node_id, self._state, self._actions = node_id, state, actions

    def learn(self, event: io.StandbyEvent) -> None:
        state, own = self._state, self._state.standby
        match event:
            case io.StepSaved() if state.seat and state.seat.round_id:
                state.standby = replace(own, saved_in=state.seat.round_id)
            case io.StandbysStarted(own.plan_id, store_port) if own.is_alive:
                state.standby = replace(own, store_port=store_port)
            case io.StandbysPaused(own.plan_id, are_all) if own.is_alive:
                state.standby = replace(own, stage="paused" if are_all else "partly paused")
            case io.StandbysFailed(plan_id, why) if plan_id in (own.plan_id, state.view.promoted_plan):
                self._become(plan_id, "failed", why)

    def follow_the_plan(self) -> None:
        state, view, own = self._state, self._state.view, self._state.standby
        is_staying = state.exit is None and not view.phase.is_ending
        plan = self._own_plan() if is_staying else None
        is_due = is_staying and own.plan_id == view.promoted_plan and state.seat and state.seat.is_invited(view)
        if own.is_alive and not (plan and plan.id == own.plan_id) and not is_due:
            self._give_up(own.plan_id)
        if plan is None or plan.id == own.plan_id or (own.plan_id, own.stage) == (view.promoted_plan, "failed"):
            return
        if plan.id in state.standby_plans:  # A new leader has an older view, and that process group has had members.
            self._give_up(plan.id)
        elif view.phase is Phase.RUNNING and (plan.store_port or plan.members[0].node.id == self._node_id):
            self._become(plan.id, "started")
            self._actions.append(io.StartStandbys(view))

    def enter_round(self) -> bool:
        """Tells whether the node can. New workers must not join a process group of standbys."""
        own, promoted = self._state.standby, self._state.view.promoted_plan
        if promoted and own.plan_id == promoted and own.is_alive:
            self._state.standby = replace(own, stage="promoted")
            return True
        if promoted and (own.plan_id, own.stage) != (promoted, "failed"):
            self._give_up(promoted)
        return not promoted

    def trains_on(self) -> bool:
        """For an evicted node: whether the leader wants it in the round until the smaller job is ready."""
        state, view = self._state, self._state.view
        is_training = state.workers is WorkersPhase.RUNNING and state.seat and not state.seat.is_spent(view)
        is_heard = view.phase is Phase.RUNNING and state.outage is None and self._node_id not in view.dropped
        has_begun_to_go = {state.last_save, state.handing_over} != {ActionStatus.NOT_BEGUN}
        if not (view.standby and is_training and is_heard) or has_begun_to_go:
            return False
        state.standby = replace(state.standby, is_leaving=True)
        return self._node_id not in view.standby.dismissed

    def _own_plan(self) -> StandbyPlan | None:
        plan = standby.plan if (standby := self._state.view.standby) else None
        return plan if plan and any(member.node.id == self._node_id for member in plan.members) else None

    def _give_up(self, plan_id: str) -> None:
        self._become(plan_id, "failed", "a node had discarded its own")

    def _become(self, plan_id: str, stage: StandbyStage, why: str = "") -> None:
        state = self._state
        if state.standby.is_alive:
            self._actions.append(io.DiscardStandbys())
        state.standby = replace(state.standby, plan_id=plan_id, stage=stage, store_port=0, why=why)
        if plan_id not in state.standby_plans:
            state.standby_plans = (*state.standby_plans[-REMEMBERED_PLANS:], plan_id)
