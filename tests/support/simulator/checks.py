"""The promises, checked against what really happened in the simulated job."""

import math
import re

from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.messages import Failure, Phase, Stage, View

from .standbys import StandbyChecks

LONG_WAIT = 20
WORKER_FAULTS = {"worker_raises", "worker_hangs"}


class Checks:
    def __init__(self, job):
        self._job, self.standbys = job, StandbyChecks(job)
        self.faults, self.failed_rounds, self.ambushes = [], set(), []
        self.trouble = 0
        """The summed length of the faults that pass."""
        self._members, self._unexplained_since, self._flushed = {}, {}, {}
        self._has_named_its_outage = set()
        self.safe = None
        """The last step that was copied, and the pods that it was copied among."""
        self._stored_at = None
        self.stuck_for_good, self._handing_over, self._probed_at, self._serials = set(), set(), {}, {}

    def published(self, pod, view):
        job = self._job
        self.standbys.published(view)
        probed_at = self._probed_at.setdefault(view.probe.id, job.clock.now)
        if view.phase is Phase.RUNNING and view.round_id not in self._members and job.network.changed_at < probed_at:
            numbers = [member.node.number for member in view.members if member.node.id != pod.node.id]
            is_linked = all(job.network.connects(a, b) for a in numbers for b in numbers)
            assert is_linked, "a round starts across a link that is down"

    def stepped(self, pod, event, actions):
        if isinstance(event, View):
            self._check_view(event)
        elif isinstance(event, io.Flushed):
            self._flushed[pod] = event.failure
        self._check_waiting(pod, actions)
        self.standbys.stepped(pod, event, actions)
        for action in actions:
            if pod.workers:
                pod.workers.round.last_save.check(pod, action)
            if isinstance(action, io.StartWorkers | io.MakeOffer):
                self._flushed.pop(pod, None)
                assert not (pod.workers and pod.workers.is_running), "the last round's workers still run"
                assert not pod.holds_memory, "a round starts before the last one's memory is free"
            elif isinstance(action, io.StopWorkers) and set(self.faults) == {"evict"} and pod.state.exit is None:
                view = pod.state.view
                is_for_eviction = not view.phase.is_ending and view.stop and view.stop.kind in ("lost", "evicted")
                assert action.grace == self._job.leader_rules.grace or not is_for_eviction, "no grace in an eviction"
            elif isinstance(action, io.HandOver):
                self._handing_over.add(pod)
            elif isinstance(action, io.Leave):
                assert pod in self._handing_over or not action.is_evicted, "an evicted pod leaves before it hands over"
            elif isinstance(action, io.Exit):
                self._check_exit(pod, event, action)
            for ambush in self.ambushes:
                ambush[1] -= isinstance(action, ambush[0])
                if ambush[1] == 0:
                    ambush[1] = -1
                    ambush[2](pod)

    def resumes(self, pods, step):
        """From memory: no node has a newer state, and a copied step outlives any one node."""
        if not self._job.has_shards and (held := [key.step.version for pod in pods for key in pod.memory.keys]):
            assert step.version == max(held), "a round resumes from an old step"
        if self.safe and len(set(self.safe[1]) - set(pods)) <= 1:
            assert step and step.version >= self.safe[0].version, "a copied step is lost with one node"

    def handed_over(self, step, others):
        kept = {key for other in others for key in other.memory.keys}
        assert kept >= set(step.parts()), "an evicted pod takes a part of the last step with it"

    def uploads(self, uploaders):
        assert all(key in pod.memory.keys for key, pod in uploaders.items()), "a node is to upload what it lacks"

    def downloads(self, step, shares):
        shards = sorted(key.rank for share in shares for key in share if key.kind == "shard")
        assert shards == list(range(step.world_size * self._job.has_shards)), "a shard is read twice, or not at all"

    def stores(self, pod, result, began):
        job = self._job
        # A writer that is out of touch in the middle of its upload is a stated limit.
        assert not job.results or self._stored_at > began or "take_a_store_away" in self.faults, "a second result"
        assert not job.results or set(self.faults) - WORKER_FAULTS, "two writers"
        self._stored_at = job.clock.now
        if not isinstance(result, Failure):
            states = [worker.state for worker in result.workers.values()]
            assert result.workers[0].pod is pod, "the outputs are not rank 0's"
            assert pod in self._flushed or not job.is_lasting, "the outputs are stored before the last checkpoint"
            assert not self._flushed.get(pod), "the job succeeds without its last checkpoint"
            assert states == ["done"] * len(result.view.members), "outputs of a round that did not finish"
        elif "last step is not stored" in result.message:
            assert job.is_lasting, "a job fails for a step that nothing would have read"
        elif result.kind == "timeout" or re.search("bad input|died 3 times|SIGKILL does not end", result.message):
            # A stall can keep a leader from hearing in time that the stuck worker has ended.
            seems_stuck = "SIGKILL does not end" in result.message and "stall" in self.faults
            assert not self._must_go_on() or job.results or seems_stuck, (
                f"a job that could go on ended: {result.message}"
            )
        else:
            assert len(self.failed_rounds) > job.leader_rules.max_restarts, "the job failed with restarts left"
            assert not self._had_to_exclude(), "a broken node has failed the job"
            assert pod in self._flushed, "the error is stored before the last checkpoint"
            self._check_cause(result)

    def ended(self, pod, status):
        assert status or self._job.results, "a pod exits with 0 before the result is stored"

    def finished(self):
        job = self._job
        assert job.is_over, f"pods wait without end: {[pod.node.id for pod in job.pods.values() if pod.is_alive]}"
        assert job.results or not self._must_go_on(), "a job that could go on has no result"
        if set(self.faults) <= WORKER_FAULTS and job.ending == "outputs" and job.leader_rules.last_call:
            # But for a round that was being stopped anyway, to admit a node.
            spared = len(job.rounds) - 1 - len(self.failed_rounds)
            spent = job.results[0].view.restarts
            assert spent == len(self.failed_rounds) or spared or job.replicas > 1, "a failure was not counted"

    def _check_view(self, view):
        rules = self._job.leader_rules
        assert view.restarts <= min(len(self.failed_rounds), rules.max_restarts), "a restart was spent on no failure"
        if view.phase is Phase.RUNNING:
            numbers = [member.node.number for member in view.members]
            assert self._members.setdefault(view.round_id, view.members) == view.members, "two memberships in a round"
            is_unique = self._serials.setdefault(view.serial, view.round_id) == view.round_id
            assert is_unique or not self._job.ledger, "two hosts give out the same round"
            assert len({member.node.device for member in view.members}) == 1, "CPU workers join a GPU job"
            if set(self.faults) == {"free_memory_slowly"}:
                waiting = [pod.number for pod in self._job.pods.values() if pod.state.status.stage is Stage.RELEASING]
                is_left_out = view.round_id not in self._job.rounds and set(waiting) - set(numbers)
                assert not is_left_out, "a round does not wait for a node to free its memory"
            assert rules.min_nodes <= len(numbers) <= rules.max_nodes
            assert numbers == sorted(numbers), "ranks do not follow the pods' numbers"

    def _check_cause(self, error):
        assert not error.symptom, "the error is a symptom"
        if error.kind == "hang" and set(self.faults) <= WORKER_FAULTS:
            stuck = {w.pod.node.name for r in self._job.rounds.values() for w in r.workers.values() if w.is_stuck}
            are_all_stuck = [(stack.text, len(stack.ranks) > 1) for stack in error.stacks] == [("sleep()", True)]
            assert error.host in ({""} if are_all_stuck else stuck), "the error blames a rank that only waited"

    def _check_exit(self, pod, event, ending):
        if isinstance(event, io.Crashed) or (ending.kind == "left" and "crash_a_thread" in self.faults):
            return  # The agent has said why, and kills the workers as it closes.
        assert not (pod.workers and pod.workers.is_running) or "crash_a_thread" in self.faults, "a worker is left"
        is_healthy = set(self.faults) == {"cut_off_for_good"} and self._must_go_on()
        assert ending.kind != "left" or not is_healthy or "replaced" in ending.why, "an excluded pod gives up"
        assert ending.kind != "left" or ending.why, "a pod leaves without saying why"
        if ending.kind in ("evicted", "left") and "crash_a_thread" not in self.faults:
            assert pod in self._flushed, "a pod that leaves takes its checkpoint with it"

    def _check_waiting(self, pod, actions):
        """A wait begins with a pod's life, and with the end of its workers."""
        now, state = self._job.clock.now, pod.state
        since = self._unexplained_since.setdefault(pod, pod.began)
        assert now - since < LONG_WAIT or "stall" in self.faults, "a long wait says nothing"
        # An outage that has been named is still the reason, when the workers stop in the middle of it.
        if state.outage is None and pod.node.id not in state.view.dropped:
            self._has_named_its_outage.discard(pod)
        elif any(isinstance(action, io.SayWaiting) for action in actions):
            self._has_named_its_outage.add(pod)
        ends_workers = any(isinstance(action, io.HaltWorkers | io.StopWorkers) for action in actions)
        if ends_workers and not pod.workers.is_told_to_stop and pod not in self._has_named_its_outage:
            self._unexplained_since[pod] = now
        is_said = (
            state.view.notice or state.status.stage is Stage.UNFIT or state.exit or state.flushing.name == "UNDER_WAY"
        )
        if is_said or any(isinstance(action, io.SayWaiting | io.StartWorkers) for action in actions):
            self._unexplained_since[pod] = math.inf

    def _had_to_exclude(self):
        job, rules = self._job, self._job.leader_rules
        is_alone = self.faults == ["break_a_node"] and rules.last_call and job.replicas == rules.max_nodes
        all_came = all(len(each.view.members) == rules.max_nodes for each in list(job.rounds.values())[:1])
        return is_alone and all_came and rules.max_restarts >= 3 and job.replicas > rules.min_nodes

    def _must_go_on(self):
        """Whether the minimum was there, but for short spells."""
        job = self._job
        useless = job.gone_for_good | job.cut_off_for_good | self.stuck_for_good | set(job.deaths) | job.without_gpus
        left = set(range(job.replicas)) - useless
        # No leader can know that a pod above the maximum is on its way.
        if job.leader_rules.max_nodes - len(self.stuck_for_good | set(job.deaths)) < job.leader_rules.min_nodes:
            return False
        is_fit = "spoil_the_inputs" not in self.faults or job.leader_rules.max_nodes > self.faults.count(
            "spoil_the_inputs"
        )
        return len(left) >= job.leader_rules.min_nodes and is_fit and self.trouble < 130
