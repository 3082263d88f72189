"""A training job: one worker on each node, a collective and a save in each step."""

from flytekitplugins_elastic.engine.protocol import node_io as io
from flytekitplugins_elastic.engine.protocol.leader import KILL_TIMEOUT
from flytekitplugins_elastic.engine.protocol.messages import Failure, Stack

from .checkpoints import Checkpoints
from .last_save import LastSave

STEP_SECONDS, HANG_TIMEOUT = 4, 20


class Round:
    def __init__(self, job, view):
        self.job, self.view, self.workers = job, view, {}
        self.checkpoints = Checkpoints(job, view)
        self.step, self.is_open, self._is_stepping = self.checkpoints.open(), True, False
        self.last_save, self.has_stepped = LastSave(self), False
        job.network.observe(self)

    def join(self, pod, rank):
        self.workers[rank] = Worker(self, pod, rank)
        self.job.clock.after(0.1, self.review)
        if trouble := self.job.lasting_trouble.get(pod.number):
            pod.after(1, trouble, self.job, pod)
        return self.workers[rank]

    def review(self):
        workers, network = list(self.workers.values()), self.job.network
        dead = [worker for worker in workers if worker.state == "dead" and not worker.pod.has_vanished]
        for worker in workers:
            if any(network.carries(other.pod.number, worker.pod.number) for other in dead):
                worker.pod.after(network.latency(), worker.lose_peer)
        self.is_open = len(workers) < len(self.view.members) or any(worker.state == "training" for worker in workers)
        if self._can_step() and not self._is_stepping:
            self._is_stepping = True
            self.job.clock.after(STEP_SECONDS, self._finish_step)

    def _can_step(self):
        workers, network = self.workers.values(), self.job.network
        return (
            len(workers) == len(self.view.members)
            and not self.last_save.stands_still
            and all(worker.state == "training" and not worker.pod.is_frozen for worker in workers)
            and all(network.carries(a.pod.number, b.pod.number) for a in workers for b in workers)
        )

    def _finish_step(self):
        self._is_stepping = False
        if not self._can_step():
            return
        self.step, self.has_stepped = self.step + 1, True
        self.last_save.after_a_step()
        for worker in self.workers.values():
            worker.pod.after(self.job.chance.random() / 2, worker.save, self.step)
            if self.step >= self.job.steps:
                worker.state = "finishing"
                worker.pod.after(self.job.chance.choice((0.6, 0.6, 5, 30)), worker.finish)
        self.review()


class Worker:
    def __init__(self, round, pod, rank):
        self.round, self.pod, self.rank = round, pod, rank
        self.state, self.failure, self.result, self.is_stuck = "training", None, None, False
        self.is_told_to_stop = False

    @property
    def is_running(self):
        return self.state in ("training", "finishing", "hung")

    def save(self, step):
        if self.is_running:
            self.round.checkpoints.save(self.rank, step)
            if (view := self.round.view).standby and self.pod.state.standby.saved_in != view.round_id:
                self.pod.job.checks.standbys.saves(view)
                self.pod.tell(io.StepSaved())

    def finish(self):
        if self.state == "finishing" and not self.is_told_to_stop:
            self.state, self.result = "done", self.round
            self.pod.tell(io.WorkersEnded())

    def fail(self, message, symptom=False):
        """Its peers may well hear of it, and report that, before its own node has."""
        if self.is_running and not self.is_told_to_stop:
            pod = self.pod
            self.failure = Failure("exception", message, pod.now().wall, pod.node.name, self.rank, symptom=symptom)
            self.end()
            pod.after(0 if symptom else pod.job.chance.choice((0, 0, 0.5)), self._report)
            return True

    def hang(self):
        """Any rank's clock may be the first to run out."""
        if self.state == "training" and not self.is_told_to_stop:
            self.state, self.is_stuck = "hung", True
            for worker in self.round.workers.values():
                worker.pod.after(HANG_TIMEOUT + self.pod.job.chance.random(), worker.time_out)
            return True

    def time_out(self):
        if self.is_running and not self.is_told_to_stop:
            self.failure = Failure("hang", "made no progress", self.pod.now().wall, self.pod.node.name, self.rank)
            self._report()

    def lose_peer(self):
        if self.state == "training" and self.pod.job.collectives_fail:
            self.fail("connection closed", symptom=True)

    def stop(self, seconds):
        def stopped():
            self.end()
            self.pod.holds_memory = False
            self.pod.tell(io.WorkersStopped(self.failure))

        def killed():
            self.end()
            self.pod.holds_memory = True
            self.pod.tell(io.WorkersStopped(self.failure, releasing=True))

        self.is_told_to_stop = True
        stuck_for, self.pod.sticks_for = self.pod.sticks_for, 0
        if self.pod.releases_for and not stuck_for:
            self.pod.after(seconds, killed)
            seconds += self.pod.releases_for
        if stuck_for:
            self.pod.after(seconds + KILL_TIMEOUT, self._stick)
        self.pod.after(seconds + (stuck_for and KILL_TIMEOUT + stuck_for), stopped)

    def _stick(self):
        self.state = "done" if self.state == "done" else "stuck"
        self.pod.tell(io.WorkersStopped(self.failure, stuck=True))

    def halt(self):
        self.is_told_to_stop, self.state = True, "halted" if self.is_running else self.state
        stack = Stack((self.rank,), self.pod.node.name, "sleep()" if self.is_stuck else "work.wait()")
        self.pod.after(0.1, self.pod.tell, io.WorkersStopped(self.failure, (stack,), halted=True))

    def end(self):
        if self.state not in ("done", "dead"):
            self.state = "dead"
            self.round.review()

    def _report(self):
        if self.pod.workers is self and not self.is_told_to_stop:
            self.pod.tell(io.WorkersEnded(self.failure))
