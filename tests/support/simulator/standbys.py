"""One pod's standby workers, and what is promised about them."""

from collections import Counter

from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.messages import Phase

GPU_ERROR = "CUDA error: an illegal memory access"
STANDBY_FAULTS = {"standby_dies", "standby_goes_stale", "break_the_standbys"}


class Standbys:
    def __init__(self, pod, view):
        job, plan = pod.job, view.standby.plan
        self.pod, self.id, self.round_id = pod, plan.id, view.round_id
        self.nodes = [member.node.id for member in plan.members]
        self.state, self.is_stale, self.paused_at = "setting up", False, None
        self.spoils_late = False
        """Between its check and its promotion."""
        self.group = job.standby_groups.setdefault(plan.id, [])
        job.checks.standbys.starts(self)
        self.group.append(self)
        self._tell(io.StandbysStarted(plan.id, 1 + len(job.standby_groups)))
        pod.after(job.chance.choice((0.5, 2, 2, 15)), self._pause)
        if pod.number in job.broken_standbys:
            pod.after(0.2, self.die)

    @property
    def is_alive(self):
        return self.state in ("setting up", "paused")

    def die(self):
        """Its agent may hear of that only after it has promoted it."""
        if self.is_alive:
            self.state = "dead"
            self.pod.job.checks.standbys.fails(self)
            self._tell(io.StandbysFailed(self.id, "it died"), after=self.pod.job.chance.choice((0, 0, 0.5)))

    def check(self):
        if self.is_alive and self.is_stale:
            self.state = "dead"
            self.pod.tell(io.StandbysFailed(self.id, "it is stale"))

    def promote(self, worker):
        if self.is_alive and not self.is_stale and not self.spoils_late:
            self.state = "promoted"
        else:
            self.state = "dead"
            worker.end()
            self._tell(io.StandbysFailed(self.id, "it is stale"), after=self.pod.job.chance.choice((0, 0.1)))

    def discard(self):
        self.state = "discarded"

    def _pause(self):
        if self.state != "setting up":
            return
        if len(self.group) < len(self.nodes):  # The process group lacks a member.
            return self.pod.after(1, self._pause)
        self.state, self.paused_at = "paused", self.pod.job.clock.now
        self.pod.tell(io.StandbysPaused(self.id, are_all=self.pod.job.chance.random() < 0.9))

    def _tell(self, event, after=0):
        self.pod.after(after, self.pod.tell, event)


class StandbyChecks:
    def __init__(self, job):
        self._job, self._groups, self._failed_plans = job, {}, {}
        self._evicted_at, self._saved_at, self._stopped = {}, {}, set()
        self.outcomes = Counter()
        """How the rounds began that followed each kind of stop."""

    def starts(self, standbys):
        assert self._job.leader_rules.standby, "standbys start in a job that has not asked for them"
        assert not (standbys.pod.standbys and standbys.pod.standbys.is_alive), "a pod has two sets of standbys"
        is_same = all(other.nodes == standbys.nodes and other.pod is not standbys.pod for other in standbys.group)
        assert is_same, "a process group gets other members"

    def fails(self, standbys):
        (plans := self._failed_plans.setdefault(standbys.round_id, set())).add(standbys.id)
        assert len(plans) <= 3 or not self._has_only("break_the_standbys"), "standbys fail without bound"

    def saves(self, view):
        self._saved_at.setdefault(view.round_id, self._job.clock.now)

    def enters(self, pod, view, standbys):
        """With these standbys, or with new workers."""
        group = standbys.id if standbys else view.round_id
        assert self._groups.setdefault(view.round_id, group) == group, "a round has standbys on only some nodes"
        if standbys:
            assert standbys.state not in ("promoted", "discarded"), "standbys are promoted that are gone"
            assert standbys.nodes == [member.node.id for member in view.members], "a process group gets other members"
            assert not (view.cause and view.cause.message == GPU_ERROR), "standbys go on after a GPU error"
        elif self._has_only("worker_raises") and view.cause and (own := pod.standbys) and self._were_ready(own):
            assert own.nodes != [member.node.id for member in view.members], "standbys that were ready are not used"
        self.outcomes[view.stop and view.stop.kind, bool(standbys)] += 1

    def published(self, view):
        if not (view.standby and view.phase is Phase.STOPPING) or view.round_id in self._stopped:
            return
        self._stopped.add(view.round_id)
        if self._has_only(*STANDBY_FAULTS):
            assert view.stop.kind == "joined" or view.promoted_plan, "a standby's failure stops training"
        if self._has_only() and view.stop.kind == "joined" and self._is_training(view):
            assert self._has_paused(view), "a pod joins before its standbys are ready"

    def stepped(self, pod, event, actions):
        job, view = self._job, pod.state.view
        if isinstance(event, io.Evicted) and pod not in self._evicted_at:
            self._evicted_at[pod] = job.clock.now, self._is_training(view)
        if any(isinstance(action, io.Exit) for action in actions):
            is_discarded = any(isinstance(action, io.DiscardStandbys) for action in actions)
            assert is_discarded or not (pod.standbys and pod.standbys.is_alive), "a standby is left"
        if pod not in self._evicted_at or not view.standby or pod.state.exit or "stall" in job.checks.faults:
            return
        since, was_training = self._evicted_at[pod]
        is_late = job.clock.now - since > 2 / 3 * job.leader_rules.grace - 0.01
        if any(isinstance(action, io.SaveLastStep) for action in actions) and view.phase is Phase.RUNNING:
            assert job.clock.now - since < job.leader_rules.grace, "an evicted pod trains on for too long"
            is_spare = (
                len(view.members) > job.leader_rules.min_nodes and was_training and job.checks.faults == ["evict"]
            )
            is_working = all(worker.state == "training" for worker in pod.workers.round.workers.values())
            assert is_late or self._has_paused(view) or not (is_spare and is_working), "an evicted pod stops too soon"

    def _is_training(self, view):
        return self._job.clock.now - self._saved_at.get(view.round_id, self._job.clock.now) > 1

    def _has_paused(self, view):
        plan = view.standby.plan
        is_for_a_change = plan and [m.node.id for m in plan.members] != [m.node.id for m in view.members]
        return is_for_a_change and any(each.paused_at for each in self._job.standby_groups.get(plan.id, ()))

    def _were_ready(self, standbys):
        is_whole = len(standbys.group) == len(standbys.nodes)
        return is_whole and standbys.state == "paused" and all(each.paused_at for each in standbys.group)

    def _has_only(self, *faults):
        return set(self._job.checks.faults) <= set(faults)
