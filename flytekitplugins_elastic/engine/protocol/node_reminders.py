"""What a node says when it has waited for long."""

from __future__ import annotations

from .messages import Outage, Phase, Stage
from .node_io import SayWaiting
from .node_state import ActionStatus, NodeState, WorkersPhase, Writing
from .timers import Timers

FIRST_REMINDER, REMINDER_INTERVAL = 2.0, 60.0
_PREPARING = "this node is still loading its inputs and libraries"
_GATHERING = "the job's leader has yet to start a round"
_PATIENCE = {_PREPARING: 30.0, _GATHERING: 10.0}
"""Most such waits are over by then, or the leader has said more."""
LONGEST_SILENCE = 15.0
"""Of a wait whose reason changes before any one of them has lasted."""


def reminders(node_id: str, state: NodeState, outage: Outage | None, timers: Timers) -> list[SayWaiting]:
    why = _waiting_for(node_id, state, outage)
    topic = "waiting for the job" if outage else f"waiting: {why}"  # An outage's text keeps changing.
    is_overdue = why not in ("", _PREPARING) and timers.has_lasted("waiting", LONGEST_SILENCE)
    if not (why and (timers.has_lasted(topic, _PATIENCE.get(why, FIRST_REMINDER)) or is_overdue)):
        return []
    timers.restart("waiting", REMINDER_INTERVAL)
    timers.restart(topic, REMINDER_INTERVAL)
    return [SayWaiting(why)]


def _waiting_for(node_id: str, state: NodeState, outage: Outage | None) -> str:
    view = state.view
    if state.writing is not Writing.NOT_BEGUN and state.writing is not Writing.ASKING:
        return "this node is storing the job's result"
    if outage:
        return outage.why
    if state.preparing is ActionStatus.UNDER_WAY and not view.phase.is_ending:
        return _PREPARING
    if state.workers is WorkersPhase.RELEASING and not view.phase.is_ending:
        return "this node's last workers have yet to free their GPU memory"
    if state.workers is WorkersPhase.RUNNING and state.last_save is ActionStatus.UNDER_WAY:
        return "the workers are to finish their step and save it"
    if view.phase is Phase.RUNNING and not state.is_working:
        is_spare = state.workers is not WorkersPhase.RUNNING
        return "standing by for a place in the job" if is_spare else "other nodes are still working"
    if view.phase is Phase.GATHERING and not view.notice and state.status.stage is Stage.READY:
        return _GATHERING
    if view.phase is Phase.STOPPING:
        return "the last round's workers are being stopped"
    if view.phase.is_ending and view.writer != node_id:
        return "another node is storing the job's result"
    return ""
