"""The c10d store and its ledger, as far as the rules can tell. The election is the real one."""

from msgspec.structs import replace

from flytekitplugins_elastic.engine.protocol.leader_io import Confirmed, Publish, Reconnected
from flytekitplugins_elastic.engine.protocol.messages import NodeStatus, Outage, Phase, Report, Stage
from flytekitplugins_elastic.engine.protocol.node_io import Tick
from flytekitplugins_elastic.engine.protocol.roll_call import Lost

from .leadership import CLOSE_TIMEOUT, Leader
from .network import SILENCE, Pipe, Watch

READ_TIMEOUT = 10


class Store:
    """One term of one host."""

    def __init__(self, job, pod, lead, on_doubt):
        self.pod, self._on_doubt, self._clients = pod, on_doubt, {}
        inherited = lead.replaces and job.leader.inheritance(pod.last_view, lead.replaces.term)
        self.leader = Leader(job, pod, self._perform, inherited, term=lead.term, arbiter="ledger")
        if lead.replaces and lead.replaces.host.id != pod.node.id:
            self.leader.tell(Lost(lead.replaces.host.id))

    def hear(self, report, link):
        if self._clients.get(report.node.id, link) is not link:
            self.leader.tell(Reconnected(report.node.id))
        self._clients[report.node.id] = link
        self.leader.tell(report)

    def close(self):
        self.leader.close()
        for link in self._clients.values():
            link.down.send(link.pod.after, 0.6, link.end)

    def _perform(self, action):
        if not isinstance(action, Publish):
            return self.pod.after(0, self._on_doubt, action)
        for node_id in sorted(action.audience):
            link = self._clients[node_id]
            link.down.send(link.pod.do, link.receive, action.view)


class StoreConnection:
    def __init__(self, job, pod, store, on_contact, on_end):
        self.pod, self._store, self._on_end, self._has_view = pod, store, on_end, False
        network, host, contact = job.network, store.pod, job.election.Contact
        self.up, self.down = Pipe(network, pod.number, host.number), Pipe(network, host.number, pod.number)

        def on_lost(has_died):
            pod.after(0.25, self.end, contact.GONE if has_died else contact.UNHEARD)

        heard, quiet = (lambda: on_contact(contact.HEARD)), (lambda: on_contact(contact.UNHEARD))
        self._watch = Watch(network, pod, host, on_lost, heard, on_quiet=quiet)
        pod.after(READ_TIMEOUT, lambda: self._has_view or self.end())

    def send(self, report):
        self.up.send(self._store.pod.do, self._store.hear, report, self)

    def receive(self, view):
        if self.down.is_open:
            self._has_view = True
            self.pod.tell(view)

    def end(self, contact=None):
        if self.down.is_open:
            self.hang_up()
            self._on_end(contact)

    def hang_up(self):
        self.up.is_open = self.down.is_open = self._watch.is_open = False


class C10dMembership:
    spares_workers = False

    def __init__(self, job, pod):
        self._job, self._pod, self._rules, self.is_open = job, pod, job.election, True
        self._state, self._alarm = job.election.ElectionState(), None
        self.store = self._link = self._target = None
        job.network.observe(self)
        pod.after(0, self._tell, Tick())

    def review(self):
        if self.is_open and not self._link:
            self._pod.after(self._job.chance.random() / 2, self._connect)

    def send(self):
        if self._link:
            self._link.send(self._pod.report())

    def leave(self):
        self.is_open = False
        if self._link:
            self._link.send(Report(self._pod.node, NodeStatus(Stage.LEFT)))
        is_last = self.store and self._pod.state.view.phase is Phase.CLOSED
        return CLOSE_TIMEOUT if is_last else 0.5 if self._link else 0

    def close(self):
        self.is_open = False
        if self.store:
            self.store.leader.close()

    def _tell(self, event):
        pod, rules, view = self._pod, self._rules, self._pod.last_view
        if not self.is_open:
            return
        holds_on = bool(self.store and self.store.leader.holds_on)
        own = rules.Candidate(pod.node, SILENCE, pod.number == 0, view and view.term, holds_on)
        was_outvoted = self._state.is_outvoted
        self._state, actions = rules.step(own, self._state, event, pod.now())
        for action in actions:
            self._perform(action)
        if not self._link and (was_outvoted != self._state.is_outvoted or not pod.state.outage):
            self._complain()
        if self._state.wake_at not in (None, self._alarm):
            alarm = self._alarm = self._state.wake_at
            pod.at(alarm, lambda: self._alarm == alarm and self._tell(Tick()))

    def _perform(self, action):
        job, pod, rules = self._job, self._pod, self._rules
        if isinstance(action, rules.Read):
            if pod.state.view.phase is not Phase.CLOSED:
                pod.after(job.network.latency(), self._read, action.proposal)
        elif isinstance(action, Confirmed):
            self.store.leader.tell(action)
        else:
            job.trace(pod, action)
            self._let_go()
            if isinstance(action, rules.Lead):
                self.store = Store(job, pod, action, self._tell)
            self._target = action.term, pod.node if self.store else action.host
            pod.after(job.network.latency(), self._connect)

    def _read(self, proposal):
        job, pod = self._job, self._pod
        if not job.network.connects(pod.number, "sink") or (proposal and job.is_sink_full):
            return pod.after(job.chance.choice((0.1, 2, READ_TIMEOUT)), self._tell, self._rules.ReadFailed("away"))
        if proposal and proposal.index == len(job.ledger):
            job.trace(pod, "enters", proposal)
            job.ledger.append(proposal)
        pod.after(job.network.latency(), self._tell, self._rules.Newest(job.ledger[-1] if job.ledger else None))

    def _let_go(self):
        if self._link:
            self._link.hang_up()
        if self.store:
            self.store.close()
            self._pod.node = replace(self._pod.node, store_port=self._pod.node.store_port + 1)
        self.store = self._link = None

    def _connect(self):
        if self._link or not self.is_open or not self._target:
            return
        job, pod, (term, node), contact = self._job, self._pod, self._target, self._rules.Contact
        host = job.pods_by_id[node.id] if node else job.pods.get(0)

        def on_contact(news):
            pod.do(self._tell, self._rules.Contacted(term, news))

        def on_end(news):
            self._link = None
            on_contact(news or contact.UNHEARD)
            self.review()

        if not host or host.has_vanished or not job.network.connects(pod.number, host.number):
            return
        if host.has_left or host.node.store_port != (node.store_port if node else 0):
            on_contact(contact.GONE)
        elif host.is_frozen or not host.membership.store:
            pod.after(1, self._connect)
        else:
            self._link = StoreConnection(job, pod, host.membership.store, on_contact, on_end)
            self.send()

    def _complain(self):
        self._pod.tell(Outage("cannot reach the store", job_goes_on=self._state.is_outvoted))
