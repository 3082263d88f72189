"""The two stores, as far as the rules can tell them apart. The leader in each is the real one."""

from flytekitplugins_elastic.engine.protocol.messages import NodeStatus, Outage, Phase, Report, Stage
from flytekitplugins_elastic.engine.protocol.roll_call import Answered, Lost, Suspected, Unwatch

from .network import SILENCE, Pipe, Watch

READ_TIMEOUT, CLOSE_TIMEOUT = 10, 5


class Leader:
    def __init__(self, job, pod, publish, inherited=None, reports=()):
        self._job, self._pod, self._publish = job, pod, publish
        self.state = job.leader.begin(job.leader_rules, pod.node.id, inherited)
        self._events, self._watches, self._alarm, self.is_open = [], {}, None, True
        self.tell(job.leader.Elected(tuple(reports)))

    def tell(self, event):
        if not self._events:
            self._job.clock.after(self._job.network.latency() / 10, self._pod.do, self.step)
        self._events.append(event)

    def step(self):
        job, events, self._events = self._job, self._events, []
        if not self.is_open:
            return
        self.state, actions = job.leader.step(job.leader_rules, self.state, events, self._pod.now())
        for action in actions:
            if isinstance(action, job.leader.Publish):
                job.trace(self._pod, "publishes", action.view)
                self._publish(action)
            else:
                self._watch(action)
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
            callbacks = lambda _: self.tell(Lost(node_id)), lambda: self.tell(Answered(node_id))
            target = self._job.pods_by_id[node_id]
            self._watches[node_id] = Watch(self._job.network, self._pod, target, *callbacks, suspect=action.suspect)


class C10dMembership:
    """Worker-0 hosts the store, which starts empty with each of its lives."""

    spares_workers = False

    def __init__(self, job, pod):
        self._job, self._pod, self.is_open = job, pod, True
        self._host = self._up = self.down = self._watch = None
        self._has_view = self._has_complained = False
        if pod.number == 0:
            self.clients, self.leader = {}, Leader(job, pod, self._publish)
        job.network.observe(self)

    def review(self):
        job, pod = self._job, self._pod
        self.is_open = not pod.has_left
        if self._up is None and self.is_open:
            job.clock.after(job.chance.random() / 2, pod.do, self._connect)

    def send(self):
        if self._up:
            self._up.send(self._host.do, self._host.membership.hear, self._pod.report(), self, self.down)

    def leave(self):
        pod = self._pod
        if self._up:
            self._up.send(
                self._host.do, self._host.membership.hear, Report(pod.node, NodeStatus(Stage.LEFT)), self, self.down
            )
        is_last = pod.number == 0 and pod.state.view.phase is Phase.CLOSED
        return CLOSE_TIMEOUT if is_last else 0.5 if self._up else 0

    def close(self):
        if self._pod.number == 0:
            self.leader.close()

    def hear(self, report, client, down):
        if self.clients.get(report.node.id, (None, down))[1] is not down:
            self.leader.tell(self._job.leader.Reconnected(report.node.id))
        self.clients[report.node.id] = client, down
        self.leader.tell(report)

    def _publish(self, publish):
        for node_id in sorted(publish.audience):
            client, down = self.clients[node_id]
            down.send(client._pod.do, client.receive, publish.view, down)

    def receive(self, view, down):
        if down.is_open:
            self._has_view, self._has_complained = True, False
            self._pod.tell(view)

    def _connect(self):
        network, pod, host = self._job.network, self._pod, self._job.pods.get(0)
        if self._up or pod.has_left:
            return
        if not host or host.has_left or host.is_frozen or not network.connects(pod.number, 0):
            return self._complain()
        self._host, self._has_view = host, False
        up = self._up = Pipe(network, pod.number, 0)
        self.down = Pipe(network, 0, pod.number)
        self._watch = Watch(network, pod, host, lambda _: self._job.clock.after(0.25, pod.do, self._break, up))
        self._job.clock.after(READ_TIMEOUT, pod.do, lambda: self._has_view or self._break(up))
        self.send()

    def _break(self, up):
        if up is self._up:
            self._up.is_open = self.down.is_open = self._watch.is_open = False
            self._up = None
            self._complain()
            self.review()

    def _complain(self):
        if not self._has_complained:
            self._has_complained = True
            self._pod.tell(Outage("cannot reach the store"))


class Etcd:
    def __init__(self, job):
        self._job, self.sessions = job, []
        self.reports, self.leader, self.view, self._view_owner = {}, None, None, None

    def put_report(self, report):
        self.reports[report.node.id] = report
        self._tell_leader(report)

    def put_view(self, session, view):
        if self.leader is session:
            self.view, self._view_owner = view, session
            for each in self.sessions:
                each.notify(each.pod.tell, view)

    def campaign(self, session, against):
        if self.leader is against and session.has_lease:
            self._set_leader(session)

    def expire(self, session, with_view=False):
        session.has_lease = False
        if self.reports.pop(session.pod.node.id, None):
            self._tell_leader(Suspected(session.pod.node.id))
        if self.leader is session:
            self._set_leader(None)
            self._job.clock.after(0 if with_view else 2 * SILENCE, self._expire_view, session, self.view)

    def _expire_view(self, owner, view):
        if self._view_owner is owner and self.view is view and self.leader is not owner:
            self.view = None

    def _set_leader(self, session):
        self.leader = session
        for each in self.sessions:
            each.notify(each.on_leader, session, dict(self.reports))

    def _tell_leader(self, event):
        if self.leader:
            self.leader.notify(self.leader.tell_leader, event)


class EtcdMembership:
    spares_workers = True

    def __init__(self, job, pod):
        self._job, self.pod, self._etcd, self.is_open = job, pod, job.etcd, True
        self._up = self._down = self._leader = self._watch = self._lapse = self._decided = None
        self.has_lease = False
        self._etcd.sessions.append(self)
        job.network.observe(self)

    def review(self):
        job, pod = self._job, self.pod
        is_in_touch = job.network.connects(pod.number, "etcd") and not pod.is_frozen and not pod.has_left
        if is_in_touch:
            self._lapse = None
            if not self._up or not self.has_lease:
                job.clock.after(job.network.latency(), pod.do, self._connect)
        elif self._lapse is None:
            lapse = self._lapse = object()
            job.clock.after(2 + 2 * job.chance.random(), lambda: self._lapse is lapse and pod.do(self._break))
            job.clock.after(SILENCE - 2 * job.chance.random(), lambda: self._lapse is lapse and self._etcd.expire(self))
        self.is_open = not pod.has_left

    def send(self):
        self._request(self._etcd.put_report, self.pod.report())

    def leave(self):
        if self._leader and self.pod.state.view.phase is Phase.CLOSED:
            return CLOSE_TIMEOUT
        return 0

    def close(self):
        self._step_down()
        if self.pod.is_alive:
            self._request(self._etcd.expire, self, self.pod.state.view.phase is Phase.CLOSED)

    def notify(self, function, *args):
        if self._down:
            self._down.send(self.pod.do, function, *args)

    def tell_leader(self, event):
        if self._leader:
            self._leader.tell(event)

    def on_leader(self, leader, reports):
        job, pod = self._job, self.pod
        if self._watch:
            self._watch.is_open = False
        if pod.has_left:
            return
        if leader is not self:
            self._step_down()
        if leader is None:
            self._campaign(None)
        elif leader is not self:
            self._watch = Watch(job.network, pod, leader.pod, lambda has_died: has_died and self._campaign(leader))
        elif self._leader:
            for report in reports.values():
                self._leader.tell(report)
            self._publish_newest()
        else:
            self._decided = None
            self._leader = Leader(job, pod, self._decide, pod.last_view, reports.values())

    def _campaign(self, against):
        if self.pod.state.view.phase is not Phase.CLOSED:
            self._request(self._etcd.campaign, self, against)

    def _decide(self, publish):
        if publish.view != self._decided:
            self._decided = publish.view
            self._publish_newest()

    def _publish_newest(self):
        if self._decided:
            self._request(self._etcd.put_view, self, self._decided)

    def _step_down(self):
        if self._leader:
            self._leader.close()
        self._leader = None

    def _request(self, function, *args):
        if self._up:
            self._up.send(function, *args)

    def _connect(self):
        network, pod, etcd = self._job.network, self.pod, self._etcd
        if self._lapse or (self._up and self.has_lease):
            return
        self._hang_up()
        self._up, self._down = Pipe(network, pod.number, "etcd"), Pipe(network, "etcd", pod.number)
        self.has_lease = True
        if etcd.view:
            self.notify(pod.tell, etcd.view)
        self.notify(self.on_leader, etcd.leader, dict(etcd.reports))
        self.send()

    def _break(self):
        if self._lapse and not self.pod.has_left:
            self._hang_up()
            self.pod.tell(Outage("cannot reach etcd"))

    def _hang_up(self):
        if self._up:
            self._up.is_open = self._down.is_open = False
        self._up = self._down = None
