"""Checkpoints in the nodes' memory and in the blob store. Where each part goes is decided by the real rules."""

from flytekitplugins_elastic.checkpoint.format.messages import Step, Version


class Memory:
    """A node's checkpoint server: the last two steps, the copied one, and what it keeps for others."""

    def __init__(self):
        self.keys, self.copied = set(), None

    @property
    def newest_step(self):
        return max((key.step.version.step for key in self.keys if key.kind == "state"), default=0)

    def add(self, keys):
        self.keys |= set(keys)
        steps = sorted({key.step for key in self.keys if key.kind == "state"}, key=lambda step: step.version)
        self.keys = {key for key in self.keys if key.step in (*steps[-2:], self.copied) or key.step not in steps}


class Checkpoints:
    """Of one round."""

    def __init__(self, job, view):
        self._job, self._view, self.rules = job, view, job.placement
        self.pods = [job.pods_by_id[member.node.id] for member in view.members]
        self.placement = self.rules.Placement((1,) * len(self.pods))
        self._is_copying = False
        self.saved = [None] * len(self.pods)

    def census(self, nodes):
        return self.rules.Census(self.placement, {node: self.pods[node].memory.keys for node in nodes})

    def open(self):
        """Gives the number of the step to resume from."""
        job, nodes = self._job, range(len(self.pods))
        step = self.census(nodes).newest_complete()
        job.checks.resumes(self.pods, step)
        is_stored = job.stored and (step is None or job.stored.version > step.version)
        if is_stored:
            step = job.stored
            job.checks.downloads(step, [self.placement.downloads(node, step) for node in nodes])
        for node, pod in enumerate(self.pods if step else ()):
            read = self.placement.downloads(node, step) if is_stored else self.placement.own_parts(node, step)
            pod.memory.keys, pod.memory.copied = {key for key in pod.memory.keys if key.step == step} | {*read}, step
        job.checks.safe = None
        return step.version.step if step else 0

    def save(self, node, number):
        kinds = ("state", "shard") if self._job.has_shards else ("state",)
        step = self.saved[node] = Step(Version(self._view.serial, 0, number), len(self.pods), kinds)
        self.pods[node].memory.add(self.placement.own_parts(node, step))
        if self._job.has_shards and len(self.pods) > 1 and not self._is_copying and all(s == step for s in self.saved):
            self._is_copying = True
            self._job.clock.after(self._job.chance.choice((0.1, 0.1, 6)), self._finish_copy, step)

    def hand_over(self, pod):
        node, nodes = self.pods.index(pod), self._reached_by(pod)
        staying = [n for n in self.placement.successors(node) if n in nodes and not self.pods[n].state.is_evicted]
        if staying and (step := (census := self.census(nodes)).newest_complete()):
            lost = census.lost_with(set(nodes) - set(staying), step)
            self.pods[staying[0]].memory.add(key for key in lost if key in pod.memory.keys)
            self._job.checks.handed_over(step, [self.pods[n] for n in nodes if n != node])

    def flush(self, pod):
        census, job = self.census(self._reached_by(pod)), self._job
        if (step := census.newest_complete()) and (job.stored is None or step.version > job.stored.version):
            job.checks.uploads({key: self.pods[node] for key, node in census.uploaders(step).items()})
            job.stored = step

    def _reached_by(self, pod):
        def is_reached(other):
            return other.is_alive and not other.is_frozen and self._job.network.connects(pod.number, other.number)

        return [node for node, other in enumerate(self.pods) if other is pod or is_reached(other)]

    def _finish_copy(self, step):
        self._is_copying, nodes = False, range(len(self.pods))
        is_undisturbed = all(pod.workers.round.checkpoints is self and pod.workers.is_running for pod in self.pods)
        if (
            is_undisturbed
            and len(self._reached_by(self.pods[0])) == len(nodes)
            and self.census(nodes).is_complete(step)
        ):
            for node in nodes:
                self.pods[self.placement.successors(node)[0]].memory.keys |= {*self.placement.own_parts(node, step)}
            for node, pod in enumerate(self.pods):
                kept = self.placement.kept_ranks(node)
                pod.memory.copied = step
                pod.memory.keys = {
                    key
                    for key in pod.memory.keys
                    if key.step.version >= step.version and (key.kind == "state" or key.rank in kept)
                }
            self._job.checks.safe = step, self.pods
