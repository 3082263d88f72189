"""A node's rules: a pure function from a state and an event to a state and actions.

    prepare -> offer -> run workers -> stop them -> offer ...     while the job goes on
    stop workers -> flush -> convert -> ask -> store -> exit      when it ends; only the writer does all of it
    save -> hand over -> leave -> stop workers -> flush -> exit   when this node is evicted

An event only changes what the node knows. What it does next follows from the state alone, so events may come in any
order. Each action that takes time is answered by an event, and nothing here waits.
"""

from __future__ import annotations

import copy

from msgspec.structs import replace

from . import node_io as io
from .messages import Failure, NodeStatus, Outage, Phase, Stage, View
from .node_reminders import reminders
from .node_state import ActionStatus, NodeRules, NodeState, WorkersPhase, Writing
from .seat import Seat
from .standby_node import TRAINING_SHARE, NodeStandbys
from .timers import Now, Timers

RESTART_GRACE = 0.25
"""Between SIGTERM and SIGKILL for a worker with no handler of its own. Every other node is waiting."""
LAST_SAVE_SHARE = 2 / 3
"""Of the grace period, what workers get for a last save. An evicted node needs the rest to hand that step over."""
PREPARE_INTERVAL = 15.0
"""How often a node that could not start tries again."""
SINK_INTERVAL = 5.0
"""How often a node that hears nothing asks the sink whether the job has ended without it."""
KNOCK_INTERVAL = 5.0
"""How often a node that counts as gone says that it is not."""
SINK_TIMEOUT = 60.0
"""How long a node that gives up waits for the sink's answers."""
STORE_PAUSES = (1.0, 2.0, 4.0, 8.0)
"""Between the attempts at storing the result."""
_STUCK = "has a worker that SIGKILL does not end: a driver or a disk may be stuck"


def step(rules: NodeRules, state: NodeState, event: io.NodeEvent, now: Now) -> tuple[NodeState, list[io.NodeAction]]:
    turn = _Turn(rules, copy.copy(state), now)
    turn.learn(event)
    turn.act()
    turn.state.deadlines, turn.state.wake_at = turn.timers.deadlines, turn.timers.wake_at
    return turn.state, turn.actions


class _Turn:
    """The working copy of the state during one step."""

    def __init__(self, rules: NodeRules, state: NodeState, now: Now) -> None:
        self.rules, self.state, self.now = rules, state, now
        self.timers = Timers(state.deadlines, now)
        self.actions: list[io.NodeAction] = []
        self.standbys = NodeStandbys(rules.node_id, state, self.actions)

    def learn(self, event: io.NodeEvent) -> None:
        state = self.state
        match event:
            case View():
                state.was_away |= state.outage is not None
                state.view, state.outage, state.counters = event, None, state.counters.after(event)
                if self.rules.node_id in event.dropped:
                    self._post(state.status)
            case Outage():
                state.outage = event
            case io.Prepared(failure):
                state.preparing = ActionStatus.DUE if failure else ActionStatus.DONE
                if failure and state.writing is Writing.NOT_BEGUN:
                    self._post(NodeStatus(Stage.UNFIT, failure=failure))
            case io.Offered(offer):
                state.seat, state.is_offering = Seat(offer), False
                if state.writing is Writing.NOT_BEGUN:
                    self._post(NodeStatus(Stage.READY, offer, state.failure, state.stacks))
                state.failure, state.stacks = None, ()
            case io.WorkersEnded(failure) if state.workers is WorkersPhase.RUNNING:
                self._post(NodeStatus(Stage.FAILED if failure else Stage.DONE, state.status.offer, failure))
            case io.NewRoundWanted() if state.workers is WorkersPhase.RUNNING and state.status.stage is Stage.RUNNING:
                self._post(NodeStatus(Stage.HALTED, state.status.offer))
            case io.WorkersStopped(failure, stacks, halted, stuck, releasing):
                state.workers = WorkersPhase.STUCK if stuck else WorkersPhase.HALTED if halted else WorkersPhase.NONE
                if releasing:
                    state.workers = WorkersPhase.RELEASING
                if state.seat and state.seat.round_id:
                    state.failure, state.stacks = failure, stacks or state.stacks
            case io.LastStepSaved() if state.last_save is ActionStatus.UNDER_WAY:
                state.last_save = ActionStatus.DONE
            case io.HandedOver():
                state.handing_over = ActionStatus.DONE
            case io.Flushed(failure):
                state.flushing, state.flush_failure = ActionStatus.DONE, failure
            case io.Converted():
                state.writing = Writing.ASKING
                self._post(NodeStatus(Stage.STORING, state.status.offer))
            case io.Stored():
                state.writing = Writing.STORED
                self._post(NodeStatus(Stage.STORED, state.status.offer))
            case io.StoreFailed(why):
                state.writing, state.store_trouble = Writing.PAUSED, why
                state.store_failures += 1
            case io.ResultChecked(is_stored):
                state.result_check = ActionStatus.DONE
                if is_stored and state.writing not in (Writing.STORING, Writing.STORED):
                    self._leave(io.Exit("over"))
            case io.MarkedStarted(is_first):
                state.start_mark = ActionStatus.DUE if is_first is None else ActionStatus.DONE
                if state.giving_up and is_first and not state.counters.round:
                    self._convert(Failure("timeout", state.giving_up, self.now.wall, recoverable=True))
            case io.Evicted():
                state.is_evicted = True
            case io.Interrupted() if state.exit is None:
                self._leave(io.Exit("interrupted"), flush=self.rules.keeps_last_step)
            case io.Interrupted():
                self._abandon(io.Exit("interrupted"))
            case io.Crashed():
                self._abandon(io.Exit("left"))
            case io.StepSaved() | io.StandbysStarted() | io.StandbysPaused() | io.StandbysFailed():
                self.standbys.learn(event)

    def act(self) -> None:
        state = self.state
        is_going = state.is_evicted and state.exit is None and not self._is_nearly_over() and not self._trains_on()
        if is_going and self._has_handed_over():
            self._leave(io.Exit("evicted"), flush=True)
        if state.exit is None and state.writing is not Writing.NOT_BEGUN:
            self._write()
        if state.exit is None and state.writing is Writing.NOT_BEGUN:
            self._mind_outage()
            if state.giving_up:
                self._give_up()
            elif state.view.phase.is_ending:
                self._end()
            else:
                self._work()
        self.standbys.follow_the_plan()
        if state.standby != state.status.standby and not state.view.phase.is_ending:
            self._post(state.status)
        if state.exit is None:
            self._knock()
            self._remind()
        elif self._has_wound_down(self.rules.grace if state.exit.kind == "evicted" else RESTART_GRACE):
            self.actions.append(state.exit)

    def _work(self) -> None:
        state, view = self.state, self.state.view
        self._consult_sink()
        if self.rules.defect or state.workers is WorkersPhase.STUCK:
            if state.status.stage is not Stage.BROKEN:
                defect = self.rules.defect or Failure("exit", _STUCK, self.now.wall, recoverable=True)
                self._post(NodeStatus(Stage.BROKEN, None, state.failure, state.stacks, defect))
        elif state.preparing is not ActionStatus.DONE:
            is_due = state.preparing is ActionStatus.DUE and self.timers.is_due("unfit", PREPARE_INTERVAL)
            if state.preparing is ActionStatus.NOT_BEGUN or is_due:
                state.preparing = ActionStatus.UNDER_WAY
                self.actions.append(io.Prepare())
        elif state.workers is WorkersPhase.RELEASING:
            if state.seat and state.seat.is_spent(view) and state.status.stage is not Stage.RELEASING:
                self._post(NodeStatus(Stage.RELEASING, None, state.failure, state.stacks))
        elif state.is_offering or state.workers is WorkersPhase.STOPPING or state.flushing is ActionStatus.UNDER_WAY:
            return
        elif state.seat is None or state.seat.is_spent(view):
            if state.workers is WorkersPhase.NONE and state.standby.is_leaving:
                return  # The leader waits for it to go, so the next round finds what it has handed over.
            elif state.workers is WorkersPhase.NONE:
                state.is_offering = True
                self.actions.append(io.MakeOffer())
            elif self._awaits_last_save():
                return
            elif not view.is_halting:
                # Pods are often evicted together, so this one's signal may be on its way.
                self._stop_workers(io.StopWorkers(self.rules.grace if view.is_eviction else RESTART_GRACE))
            elif state.workers is WorkersPhase.RUNNING:
                self._stop_workers(io.HaltWorkers())
            elif state.status.stage is not Stage.HALTED:
                self._post(NodeStatus(Stage.HALTED, state.status.offer))
        elif state.seat.is_invited(view) and self.standbys.enter_round():
            state.seat, state.workers = Seat(state.seat.offer, view.round_id), WorkersPhase.RUNNING
            state.last_save = ActionStatus.NOT_BEGUN
            # The job may have been about to end, and have lost its writer.
            state.flushing, state.flush_failure = ActionStatus.NOT_BEGUN, None
            self.actions.append(io.StartWorkers(view, state.seat.offer))
            self._post(NodeStatus(Stage.RUNNING, state.seat.offer))
            self._consult_sink()

    def _end(self) -> None:
        state, view = self.state, self.state.view
        self._consult_sink()
        if (view.cause or self.rules.keeps_last_step) and state.flushing is ActionStatus.NOT_BEGUN:
            state.flushing = ActionStatus.DUE
        if not self._has_wound_down(RESTART_GRACE):
            return
        if view.phase is Phase.CLOSED:
            self._leave(io.Exit("failed" if view.cause else "succeeded", view.cause))
        elif view.writer == self.rules.node_id and (view.cause or not state.flush_failure):
            self._convert(view.cause)
        elif view.writer == self.rules.node_id and state.status.stage is not Stage.FAILED:
            self._post(NodeStatus(Stage.FAILED, state.status.offer, state.flush_failure))

    def _convert(self, verdict: Failure | None) -> None:
        if self.state.exit is None:
            self.state.writing, self.state.verdict = Writing.CONVERTING, verdict
            self.actions.append(io.Convert(verdict))

    def _write(self) -> None:
        state, view = self.state, self.state.view
        if state.writing is Writing.STORED:
            if view.phase is Phase.CLOSED or self.timers.has_lasted("closing", self.rules.close_timeout):
                self._leave(io.Exit("failed" if state.verdict else "succeeded", state.verdict))
        elif state.writing is Writing.STORING:
            return  # It cannot be taken back, and the leader starts no round meanwhile.
        elif not state.giving_up and view.phase is Phase.CLOSED:
            self._leave(io.Exit("over", view.cause))
        elif not state.giving_up and not (view.phase.is_ending and view.writer == self.rules.node_id):
            self._leave(
                io.Exit("left", why="this node was replaced before it could store the job's result"), flush=True
            )
        elif state.store_failures > len(STORE_PAUSES):
            self._leave(io.Exit("left", why=f"cannot store the job's result: {state.store_trouble}"), flush=True)
        elif not state.giving_up and (why := self._hopeless_outage()):
            self._leave(io.Exit("left", why=why), flush=True)
        elif self._may_store():
            state.writing = Writing.STORING
            self.actions.append(io.Store())

    def _may_store(self) -> bool:
        state = self.state
        if state.writing is Writing.PAUSED:
            return self.timers.is_due("pause", STORE_PAUSES[state.store_failures - 1])
        return state.writing is Writing.ASKING and (bool(state.giving_up) or state.view.phase is Phase.STORING)

    def _consult_sink(self) -> None:
        """Covers what the rendezvous cannot tell: after the end it is gone, and before the start it may never be."""
        state = self.state
        is_adrift = self._outage() is not None or state.view.phase is Phase.GATHERING
        is_due = (
            is_adrift and state.result_check is ActionStatus.DONE and self.timers.is_due("result check", SINK_INTERVAL)
        )
        if (
            state.result_check is ActionStatus.NOT_BEGUN
            or is_due
            or (state.was_away and state.result_check is ActionStatus.DONE)
        ):
            state.result_check, state.was_away = ActionStatus.UNDER_WAY, False
            self.actions.append(io.CheckForResult())
        is_due = state.start_mark is ActionStatus.DUE and self.timers.is_due("start mark", SINK_INTERVAL)
        if (state.start_mark is ActionStatus.NOT_BEGUN and state.has_rank_zero) or is_due:
            state.start_mark = ActionStatus.UNDER_WAY
            self.actions.append(io.MarkStarted())

    def _mind_outage(self) -> None:
        state = self.state
        trains_on = self.rules.outage_spares_workers and state.is_working
        why = None if state.giving_up or state.view.phase is Phase.CLOSED else self._hopeless_outage()
        if why and not trains_on:
            state.giving_up, state.result_check = why, ActionStatus.NOT_BEGUN

    def _outage(self) -> Outage | None:
        is_dropped = self.rules.node_id in self.state.view.dropped
        dropped = Outage("the job's leader cannot reach this node", job_goes_on=True)
        return self.state.outage or (dropped if is_dropped else None)

    def _hopeless_outage(self) -> str | None:
        outage, limit = self._outage(), self.rules.join_timeout
        if outage and outage.hopeless:
            return outage.why
        if outage and not outage.job_goes_on and self.timers.has_lasted("outage", limit):
            return f"Gave up after join_timeout={limit:g} s: {outage.why}"
        return None

    def _give_up(self) -> None:
        """Cut off from a job that has run, this node may be the only one in trouble. Otherwise one node says why."""
        state = self.state
        is_late = self.timers.has_lasted("giving up", SINK_TIMEOUT)
        if state.result_check is ActionStatus.NOT_BEGUN:
            state.result_check = ActionStatus.UNDER_WAY
            self.actions.append(io.CheckForResult())
        elif ActionStatus.UNDER_WAY in (state.result_check, state.start_mark) and not is_late:
            return
        elif state.start_mark is ActionStatus.NOT_BEGUN and not state.counters.round and not is_late:
            state.start_mark = ActionStatus.UNDER_WAY
            self.actions.append(io.MarkStarted())
        else:
            self._leave(io.Exit("left", why=state.giving_up), flush=True)

    def _is_nearly_over(self) -> bool:
        """An evicted node that left now would throw away a result that is stored, or about to be."""
        state = self.state
        is_stored = state.view.phase is Phase.CLOSED or state.writing in (Writing.STORING, Writing.STORED)
        return is_stored and not self.timers.has_lasted("eviction", self.rules.grace)

    def _trains_on(self) -> bool:
        limit = TRAINING_SHARE * self.rules.grace
        return self.standbys.trains_on() and not self.timers.has_lasted("training on", limit)

    def _has_handed_over(self) -> bool:
        """The job's round goes on meanwhile. It gets as long as the workers get afterwards."""
        state = self.state
        is_late = self.timers.has_lasted("handing over", self.rules.grace)
        if state.handing_over is ActionStatus.NOT_BEGUN and not self._awaits_last_save():
            state.handing_over = ActionStatus.UNDER_WAY
            self.actions.append(io.HandOver())
        return state.handing_over is ActionStatus.DONE or is_late

    def _awaits_last_save(self) -> bool:
        """Before a stop that is known ahead. It takes every rank, so not in a round that has lost one."""
        state, view = self.state, self.state.view
        is_join = view.phase is Phase.STOPPING and view.stop is not None and view.stop.kind == "joined"
        is_whole = state.seat and state.seat.round_id == view.round_id and (view.phase is Phase.RUNNING or is_join)
        if not (is_whole and state.workers is WorkersPhase.RUNNING and state.status.stage is Stage.RUNNING):
            return False
        if state.last_save is ActionStatus.NOT_BEGUN:
            state.last_save = ActionStatus.UNDER_WAY
            self.actions.append(io.SaveLastStep())
        patience = LAST_SAVE_SHARE * self.rules.grace
        return state.last_save is ActionStatus.UNDER_WAY and not self.timers.has_lasted("last save", patience)

    def _leave(self, ending: io.Exit, flush: bool = False) -> None:
        """The others hear first, so that they need not wait out this node's grace period."""
        state = self.state
        if state.exit is None:
            state.exit = ending
            self.actions.append(io.Leave(is_evicted=ending.kind == "evicted"))
            if flush and state.flushing is not ActionStatus.UNDER_WAY:
                state.flushing = ActionStatus.DUE

    def _abandon(self, ending: io.Exit) -> None:
        """Waits for nothing more. Whatever is left is killed as the agent closes."""
        if self.state.exit is None or ending.kind == "interrupted":
            self._leave(ending)
            self.state.exit = ending
        self.state.workers, self.state.flushing = WorkersPhase.NONE, ActionStatus.DONE

    def _has_wound_down(self, grace: float) -> bool:
        """Stops the workers, and then makes any flush that is owed."""
        state = self.state
        if state.workers in (WorkersPhase.RUNNING, WorkersPhase.HALTED):
            self._stop_workers(io.StopWorkers(grace))
        is_down = state.workers in (WorkersPhase.NONE, WorkersPhase.RELEASING, WorkersPhase.STUCK)
        if is_down and state.flushing is ActionStatus.DUE:
            state.flushing = ActionStatus.UNDER_WAY
            self.actions.append(io.Flush())
        return is_down and state.flushing is not ActionStatus.UNDER_WAY

    def _stop_workers(self, action: io.StopWorkers | io.HaltWorkers) -> None:
        self.state.workers = WorkersPhase.STOPPING
        self.actions.append(action)

    def _post(self, status: NodeStatus) -> None:
        if self.state.exit is None:
            status = self.state.status = replace(status, standby=self.state.standby)
            self.actions.append(io.Post(status, self.state.counters))

    def _knock(self) -> None:
        """The leader forgets a report from a node that it cannot reach, and the link may be back by now."""
        if self.rules.node_id in self.state.view.dropped and self.timers.has_lasted("dropped", KNOCK_INTERVAL):
            self.timers.restart("dropped", KNOCK_INTERVAL)
            self._post(self.state.status)

    def _remind(self) -> None:
        self.actions += reminders(self.rules.node_id, self.state, self._outage(), self.timers)
