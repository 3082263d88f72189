"""etcd and its election, as far as the rules can tell."""

from flytekitplugins_elastic.engine.protocol.leader_io import Publish
from flytekitplugins_elastic.engine.protocol.messages import Outage, Phase
from flytekitplugins_elastic.engine.protocol.roll_call import Suspected

from .leadership import CLOSE_TIMEOUT, Leader
from .network import SILENCE, Pipe, Watch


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
        self.has_lease = self._abstains = False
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
        if self.pod.state.view.phase is not Phase.CLOSED and not self._abstains:
            self._request(self._etcd.campaign, self, against)

    def _decide(self, action):
        if not isinstance(action, Publish):
            self._step_down()
            self._abstains = True
            self._request(self._etcd.expire, self)
            self.pod.after(1, self.review)
            self.pod.after(SILENCE, self._stand_again)
        elif action.view != self._decided:
            self._decided = action.view
            self._publish_newest()

    def _stand_again(self):
        self._abstains = False
        self._request(lambda: self.notify(self.on_leader, self._etcd.leader, dict(self._etcd.reports)))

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
