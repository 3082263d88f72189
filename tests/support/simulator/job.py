"""A job: its pods, the operator that restarts them, and the sink."""

from collections import Counter

from flytekitplugins_elastic.engine.protocol.leader_io import LeaderRules

from .c10d import C10dMembership
from .checks import Checks
from .etcd import Etcd, EtcdMembership
from .last_save import PROGRAMS
from .network import SILENCE, Clock, Network
from .pod import Pod
from .workers import Round

JOIN_TIMEOUT = 200


class Job:
    def __init__(self, chance, node, leader, election, placement, verbose, standby):
        self.chance, self.node, self.leader, self.election, self._verbose = chance, node, leader, election, verbose
        self.clock = Clock()
        self.network, self.etcd, self.checks = Network(self.clock, chance), Etcd(self), Checks(self)
        self.membership = chance.choice((C10dMembership, EtcdMembership))
        most = chance.randint(1, 4)
        self.replicas = most + (chance.random() < 0.2)
        self.leader_rules = LeaderRules(
            min_nodes=chance.randint(1, most),
            max_nodes=most,
            expected_nodes=most,
            max_restarts=chance.randint(0, 3),
            join_timeout=JOIN_TIMEOUT,
            last_call=chance.choice((0, 30)),
            silence=SILENCE,
            grace=15,
            standby=standby,
        )
        self.placement, self.has_shards, self.is_lasting = placement, chance.random() < 0.5, chance.random() < 0.3
        self.steps = chance.randint(2, 10) + 4 * standby
        self.program = chance.choice(PROGRAMS)
        self.collectives_fail = chance.random() < 0.7
        """As gloo's do when a peer dies. NCCL's may only wait."""
        self.pods, self.pods_by_id, self.rounds = {}, {}, {}
        self.unfit, self.gone_for_good = Counter(), set()
        self.cut_off_for_good, self.lasting_trouble, self.deaths = set(), {}, Counter()
        self.without_gpus = set()
        self.standby_groups, self.broken_standbys = {}, set()
        self.ledger = []
        self.results, self.is_sink_full, self.is_claimed, self.stored = [], 0, False, None
        self.has_verdict, self._pending = False, 0
        self.trace(self.membership.__name__, self.leader_rules, f"{self.replicas} pods")

    @property
    def is_over(self):
        return not self._pending and not any(pod.is_alive for pod in self.pods.values())

    @property
    def ending(self):
        result = self.results[0] if self.results else None
        return "outputs" if isinstance(result, Round) else result.kind if result else "no pod is left"

    def trace(self, subject, *words):
        if self._verbose:
            print(f"{self.clock.now:9.3f}", subject.node.id if isinstance(subject, Pod) else subject, *words)

    def schedule_pod(self, number, seconds):
        self._pending += 1
        self.clock.after(seconds, self._start_pod, number)

    def pod_ended(self, pod, status):
        self.trace(pod, "ends with", status)
        self.checks.ended(pod, status)
        self.has_verdict |= status == 0
        # Kubernetes gives up at the backoff limit.
        if (
            not self.has_verdict
            and pod.number not in self.gone_for_good
            and len(self.pods_by_id) < 8 * self.replicas + 8
        ):
            self.schedule_pod(pod.number, self.chance.choice((0.1, 2, 20)))

    def round_of(self, view):
        if view.round_id not in self.rounds:
            self.rounds[view.round_id] = Round(self, view)
        return self.rounds[view.round_id]

    def _start_pod(self, number):
        self._pending -= 1
        if number not in self.gone_for_good:
            pod = self.pods[number] = Pod(self, number)
            self.pods_by_id[pod.node.id] = pod
            pod.start()
            self.network.changed()
