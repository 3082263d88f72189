"""One life of one pod. The node's rules are real, and this carries their actions out, each in its own time."""

from collections import deque

from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.links import probed_by
from flytekitplugins_elastic.engine.protocol.messages import (
    Failure,
    Links,
    Node,
    NodeStatus,
    Offer,
    Phase,
    Report,
    Stage,
    View,
)
from flytekitplugins_elastic.engine.protocol.node_state import NodeRules, NodeState
from flytekitplugins_elastic.engine.protocol.timers import Now

from .checkpoints import Memory
from .leadership import CLOSE_TIMEOUT
from .standbys import Standbys


class Pod:
    def __init__(self, job, number):
        self.job, self.number = job, number
        device = "cpu" if number in job.without_gpus else "gpu"
        self.node = Node(f"{number}.{len(job.pods_by_id)}", f"worker-{number}", number, device=device)
        self.is_alive, self.has_left, self.has_vanished, self.freezes = True, False, False, 0
        self.state, self.last_view, self.workers, self.memory = NodeState(), None, None, Memory()
        self.standbys = None
        self.began = job.clock.now
        self._boot, self._skew = job.chance.uniform(0, 1e6), job.chance.uniform(-100, 100)
        self._postponed, self._alarm, self._offers = deque(), None, 0
        self._leaves_at = self._result = None
        self._adrift_since, self._links, self._is_announcing = job.clock.now, Links(), False
        self.sticks_for, self.releases_for, self.holds_memory = 0, 0, False

    def start(self):
        job = self.job
        self.membership = job.membership(job, self)
        spares = self.membership.spares_workers
        defect = Failure("exit", "has died 3 times", 0) if job.deaths[self.number] >= 3 else None
        rules = job.leader_rules
        self._rules = NodeRules(
            self.node.id, rules.join_timeout, CLOSE_TIMEOUT, rules.grace, spares, defect, job.is_lasting
        )
        self.tell(io.Tick())

    @property
    def is_frozen(self):
        return self.freezes > 0

    @property
    def may_resign(self):
        since = self._adrift_since
        return since is None or self.job.clock.now - since < self.job.leader_rules.join_timeout

    def now(self):
        """No two pods agree on either clock."""
        return Now(self._boot + self.job.clock.now, self._skew + self.job.clock.now)

    def report(self):
        status = NodeStatus(Stage.EVICTED) if self._is_announcing else self.state.status
        return Report(self.node, status, self.state.counters, self._links)

    def do(self, function, *args):
        if self.is_frozen or self._postponed:
            self._postponed.append((function, args))
        elif self.is_alive:
            function(*args)

    def after(self, seconds, function, *args):
        self.job.clock.after(seconds, self.do, function, *args)

    def at(self, monotonic, function):
        self.after(monotonic - self.now().monotonic + 1e-6, function)

    def freeze(self, by):
        self.freezes += by
        self.job.network.changed()
        while self._postponed and not self.is_frozen and self.is_alive:
            function, args = self._postponed.popleft()
            function(*args)

    def end(self, status, vanishes=False):
        if self.is_alive:
            self.is_alive, self.has_vanished, self.freezes = False, vanishes, 0
            if self.workers:
                self.workers.end()
            self._close()
            self.job.pod_ended(self, status)

    def tell(self, event):
        if self.is_frozen:
            return self.do(self.tell, event)
        job = self.job
        if not self.is_alive:
            return
        if isinstance(event, View):
            self._see(event)
        self.state, actions = job.node.step(self._rules, self.state, event, self.now())
        job.trace(self, "hears", event, "and does", actions)
        job.checks.stepped(self, event, actions)
        for action in actions:
            self._perform(action)
        if self.state.wake_at not in (None, self._alarm):
            alarm = self._alarm = self.state.wake_at
            self.at(alarm, lambda: self._alarm == alarm and self.tell(io.Tick()))

    def _see(self, view):
        before, self.last_view = self.last_view or View(), view
        self._adrift_since = None if view.phase is Phase.RUNNING else self._adrift_since or self.job.clock.now
        if view.probe.id != before.probe.id and (nodes := probed_by(view.probe, self.node.id)) is not None:
            self.after(self.job.network.latency(), self._probe, view.probe.id, nodes)
        if self._is_announcing and self.node.id in view.dropped:
            self._leave()

    def _probe(self, probe_id, nodes):
        def is_cut_off(other):
            is_answering = self.job.network.connects(self.number, other.number) and not other.is_frozen
            return other.node.id not in self.last_view.dropped and (other.has_left or not is_answering)

        def answer(cut_off):
            if self.last_view.probe.id == probe_id and self._leaves_at is None:
                if (links := Links(probe_id, tuple(node.id for node in cut_off))) != self._links:
                    self._links = links
                    self.membership.send()
                if cut_off:
                    self.after(2, self._probe, probe_id, cut_off)

        cut_off = [node for node in nodes if is_cut_off(self.job.pods_by_id[node.id])]
        self.after(2 if cut_off else 0, answer, cut_off)

    def _leave(self):
        if self._leaves_at is None:
            self._leaves_at = self.job.clock.now + (seconds := self.membership.leave())
            self.after(seconds, self._close)

    def _exit(self, status):
        if self._leaves_at is None:
            return self.after(0.5, self._exit, status)
        self.after(self._leaves_at - self.job.clock.now + 1e-3, self.end, status)

    def _perform(self, action):
        job, chance = self.job, self.job.chance
        match action:
            case io.Post():
                self.membership.send()
            case io.Prepare():
                failure = Failure("exception", "bad input", self.now().wall) if job.unfit[self.number] else None
                self.after(chance.uniform(0.1, 5), self.tell, io.Prepared(failure))
            case io.MakeOffer():
                self._offers += 1
                offer = Offer(f"{self.node.id}/{self._offers}", step=self.memory.newest_step)
                self.after(job.network.latency(), self._offer, offer)
            case io.StartWorkers(view, offer):
                self.workers = job.round_of(view).join(self, view.rank_of(offer))
                job.checks.standbys.enters(self, view, self.standbys if view.promoted_plan else None)
                if view.promoted_plan:
                    self.standbys.promote(self.workers)
            case io.StartStandbys(view):
                self.standbys = Standbys(self, view)
            case io.DiscardStandbys():
                self.standbys.discard()
            case io.StopWorkers(grace):
                self.workers.stop(grace * chance.random())
            case io.HaltWorkers():
                self.workers.halt()
            case io.SaveLastStep():
                self.workers.round.last_save.ask(self)
            case io.HandOver():
                self.after(chance.choice((0.001, 0.001, 1, 60)), self._hand_over)
            case io.Flush():
                self.after(chance.uniform(0, 3), self._flush)
            case io.Convert(failure):
                self._result = failure or self.workers.result
                self.after(chance.choice((0.01, 0.01, 3, 20)), self.tell, io.Converted())
            case io.Store():
                self.after(0.05, self._begin_storing)
            case io.CheckForResult():
                self.after(0.05, lambda: self.tell(io.ResultChecked(self._reaches_sink() and bool(job.results))))
            case io.MarkStarted():
                self.after(0.05, self._mark_started)
            case io.Leave(is_evicted=True):
                self._is_announcing = True
                self.membership.send()
                self.after(2, self._leave)
            case io.Leave():
                self._leave()
            case io.Exit(kind):
                self._exit(int(kind in ("evicted", "left")))

    def _offer(self, offer):
        if self.standbys:
            self.standbys.check()
        self.tell(io.Offered(offer))

    def _close(self):
        if not self.has_left:
            self.has_left = True
            self.membership.close()
        self.job.network.changed()

    def _reaches_sink(self):
        return self.job.network.connects(self.number, "sink")

    def _hand_over(self):
        if self.workers:
            self.workers.round.checkpoints.hand_over(self)
        self.tell(io.HandedOver())

    def _flush(self):
        failure = None
        if self.workers and self._reaches_sink() and not self.job.is_sink_full:
            self.workers.round.checkpoints.flush(self)
        elif self.workers and self.job.is_sink_full:
            failure = Failure("setup", "the last step is not stored", self.now().wall, recoverable=True)
        self.tell(io.Flushed(failure))

    def _mark_started(self):
        job, is_first = self.job, None
        if self._reaches_sink():
            is_first, job.is_claimed = not job.is_claimed, True
        self.tell(io.MarkedStarted(is_first))

    def _begin_storing(self):
        if self._reaches_sink() and self.job.results:
            return self.tell(io.Stored())
        self.after(self.job.chance.choice((0.05, 2)), self._finish_storing, self.job.clock.now)

    def _finish_storing(self, began):
        job = self.job
        if job.is_sink_full or not self._reaches_sink():
            return self.tell(io.StoreFailed("no space left"))
        job.checks.stores(self, self._result, began)
        job.results.append(self._result)
        self.after(0.05, self.tell, io.Stored())
