"""One life of one pod. The node's rules are real, and this carries their actions out, each in its own time."""

from collections import deque

from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.messages import Failure, Node, Offer, Report, View
from flytekitplugins_elastic.engine.protocol.timers import Now

from .rendezvous import CLOSE_TIMEOUT
from .workers import Memory


class Pod:
    def __init__(self, job, number):
        self.job, self.number = job, number
        self.node = Node(f"{number}.{len(job.pods_by_id)}", f"worker-{number}", number)
        self.is_alive, self.has_left, self.has_vanished, self.freezes = True, False, False, 0
        self.state, self.last_view, self.workers, self.memory = job.node.NodeState(), None, None, Memory()
        self.began = job.clock.now
        self._boot, self._skew = job.chance.uniform(0, 1e6), job.chance.uniform(-100, 100)
        self._postponed, self._alarm, self._offers = deque(), None, 0
        self._leaves_at = self._result = None

    def start(self):
        job = self.job
        self.membership = job.membership(job, self)
        spares = self.membership.spares_workers
        self._rules = job.node.NodeRules(self.node.id, job.leader_rules.join_timeout, CLOSE_TIMEOUT, 15, spares)
        self.tell(io.Tick())

    @property
    def is_frozen(self):
        return self.freezes > 0

    def now(self):
        """No two pods agree on either clock."""
        return Now(self._boot + self.job.clock.now, self._skew + self.job.clock.now)

    def report(self):
        return Report(self.node, self.state.status, self.state.counters)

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
            self.last_view = event
        self.state, actions = job.node.step(self._rules, self.state, event, self.now())
        job.trace(self, "hears", event, "and does", actions)
        job.checks.stepped(self, event, actions)
        for action in actions:
            self._perform(action)
        if self.state.wake_at not in (None, self._alarm):
            alarm = self._alarm = self.state.wake_at
            self.at(alarm, lambda: self._alarm == alarm and self.tell(io.Tick()))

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
                offer = Offer(f"{self.node.id}/{self._offers}", checkpoints=self.memory.inventory())
                self.after(job.network.latency(), self.tell, io.Offered(offer))
            case io.StartWorkers(view, offer):
                self.workers = job.round_of(view).join(self, view.rank_of(offer))
            case io.StopWorkers(grace):
                self.workers.stop(grace * chance.random())
            case io.HaltWorkers():
                self.workers.halt()
            case io.Flush():
                self.after(chance.uniform(0, 3), self._flush)
            case io.Convert(failure):
                self._result = failure or self.workers.result
                self.after(chance.choice((0.01, 0.01, 3, 20)), self.tell, io.Converted())
            case io.Store():
                self.after(0.05, self._begin_storing)
            case io.Look():
                self.after(0.05, lambda: self.tell(io.Looked(self._reaches_sink() and bool(job.results))))
            case io.Claim():
                self.after(0.05, self._claim)
            case io.Leave():
                self._leaves_at = job.clock.now + (seconds := self.membership.leave())
                self.after(seconds, self._close)
            case io.Exit(kind):
                self.after(self._leaves_at - job.clock.now + 1e-3, self.end, int(kind in ("evicted", "left")))

    def _close(self):
        if not self.has_left:
            self.has_left = True
            self.membership.close()
        self.job.network.changed()

    def _reaches_sink(self):
        return self.job.network.connects(self.number, "sink")

    def _flush(self):
        if self._reaches_sink() and not self.job.is_sink_full:
            self.job.blob_step = max(self.job.blob_step, self.memory.newest_step)
        self.tell(io.Flushed())

    def _claim(self):
        job, is_first = self.job, None
        if self._reaches_sink():
            is_first, job.is_claimed = not job.is_claimed, True
        self.tell(io.Claimed(is_first))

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
