"""The workers' side of the save before an eviction or a join."""

from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.messages import Phase

LONGEST_PAUSE = 60
PROGRAMS = "saves when asked", "saves when asked", "never saves when asked", "is too slow"


class LastSave:
    """Of one round."""

    def __init__(self, round):
        self._round, self._job, self._askers = round, round.job, []
        self.stands_still = self._is_made = False

    def ask(self, pod):
        if self._job.program == "never saves when asked" or not self._is_training():
            pod.after(0.001, pod.tell, io.LastStepSaved())
        elif self._job.program == "saves when asked":
            self._askers.append(pod)
            self._answer()

    def after_a_step(self):
        if self._askers:
            self.stands_still = True
            self._job.clock.after(0.55, self._finish)  # Every rank has saved by then.
            self._job.clock.after(LONGEST_PAUSE, self._go_on)

    def check(self, pod, action):
        is_join = (view := pod.state.view).phase is Phase.STOPPING and view.stop.kind == "joined"
        is_known_ahead = isinstance(action, io.HandOver) or (isinstance(action, io.StopWorkers) and is_join)
        is_calm = self._job.checks.faults in ([], ["evict"]) and self._job.program == "saves when asked"
        if is_known_ahead and is_calm and self._is_training() and self._round.has_stepped:
            saved = {step and step.version.step for step in self._round.checkpoints.saved}
            assert self.stands_still and saved == {self._round.step}, "a change that is known ahead loses a step"

    def _is_training(self):
        workers = self._round.workers.values()
        return len(workers) == len(self._round.view.members) and all(
            worker.state == "training" and not worker.is_told_to_stop for worker in workers
        )

    def _finish(self):
        self._is_made = True
        self._answer()

    def _answer(self):
        while self._is_made and self._askers:
            pod = self._askers.pop()
            if pod.workers.round is self._round:
                pod.after(0.01, pod.tell, io.LastStepSaved())

    def _go_on(self):
        self.stands_still = self._is_made = False
        self._round.review()
