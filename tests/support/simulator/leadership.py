"""Runs the real leader's rules on a pod."""

from msgspec.structs import replace

from flytekitplugins_elastic.engine.protocol.leader_io import Elected, Publish
from flytekitplugins_elastic.engine.protocol.roll_call import Answered, Lost, Unwatch
from flytekitplugins_elastic.engine.protocol.roll_call import Watch as StartWatch

from .network import Watch

CLOSE_TIMEOUT = 5


class Leader:
    def __init__(self, job, pod, perform, inherited=None, reports=(), term=0, arbiter="store"):
        self._job, self._pod, self._perform = job, pod, perform
        self._rules = replace(job.leader_rules, arbiter=arbiter, may_resign=pod.may_resign)
        self.state = job.leader.begin(self._rules, pod.node.id, inherited, term)
        self._events, self._watches, self._alarm, self.is_open = [], {}, None, True
        self.tell(Elected(tuple(reports)))

    @property
    def holds_on(self):
        return self._job.leader.holds_on(self._rules, self.state)

    def tell(self, event):
        if not self._events:
            self._job.clock.after(self._job.network.latency() / 10, self._pod.do, self.step)
        self._events.append(event)

    def step(self):
        job, events, self._events = self._job, self._events, []
        if not self.is_open:
            return
        self.state, actions = job.leader.step(self._rules, self.state, events, self._pod.now())
        for action in actions:
            if isinstance(action, StartWatch | Unwatch):
                self._watch(action)
                continue
            job.trace(self._pod, "leads with", action)
            if isinstance(action, Publish):
                job.checks.published(self._pod, action.view)
            self._perform(action)
        if self.state.wake_at not in (None, self._alarm):
            alarm = self._alarm = self.state.wake_at
            self._pod.at(alarm, lambda: self._alarm == alarm and self.step())

    def close(self):
        self.is_open = False
        for watch in self._watches.values():
            watch.is_open = False

    def _watch(self, action):
        node_id = action.node_id if isinstance(action, Unwatch) else action.node.id
        if old := self._watches.pop(node_id, None):
            old.is_open = False
        if not isinstance(action, Unwatch):
            callbacks = lambda has_died: self.tell(Lost(node_id, not has_died)), lambda: self.tell(Answered(node_id))
            target = self._job.pods_by_id[node_id]
            self._watches[node_id] = Watch(self._job.network, self._pod, target, *callbacks, suspect=action.suspect)
