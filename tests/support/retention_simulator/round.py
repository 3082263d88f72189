"""Models of a round's workers and of its servers' tasks. Each is a generator that yields what it waits for."""

import contextlib
import itertools
from collections import Counter

from flytekitplugins_elastic.checkpoint.format.messages import Step, Version
from flytekitplugins_elastic.checkpoint.server.memory import retention_io as io
from flytekitplugins_elastic.checkpoint.server.memory import room
from flytekitplugins_elastic.checkpoint.server.memory.placement import Placement


class Round:
    def __init__(self, job, serial):
        self._job, self._chance, self._serial, self.nodes = job, job.chance, serial, job.nodes
        self.placement = Placement((job.workers,) * len(self.nodes))
        self.leaving, self.resumed, self.last_copy = None, None, None
        self._tasks, self._fetched, self._refused, self._reports = {}, set(), set(), {}
        self._commits, self._collectives = Counter(), Counter()
        self._plans, self._failures = itertools.count(1), self._chance.choice((0, 0, 3))

    def open(self):
        for node in self.nodes:
            node.tell(io.Surveyed())
        self._stock = self._job.census()
        self.resumed, copied = self._stock.step_to_resume(), self._stock.newest_whole(copies=2)
        self._job.resumes(self.resumed, copied)
        first = self.resumed.version.step + 1 if self.resumed else 0
        size, kinds = self.placement.world_size, tuple(self._job.sizes)
        self.steps = [Step(Version(self._serial, 0, first + n), size, kinds) for n in range(self._chance.randint(1, 8))]
        for index, node in enumerate(self.nodes):
            node.tell(io.Opened(self.placement, index, *(each and each.version for each in (self.resumed, copied))))
            self.start(f"prefetch {index}", self._prefetch(index))
            for rank in self.placement.ranks_of(index):
                self.start(f"worker {rank}", self._train(index, rank))
            if len(self.nodes) > 1:
                self.start(f"confirmer {index}", self._confirm(index))
        if len(self.nodes) > 1:
            self.start("director", self._direct())
        if self._chance.random() < 0.6:
            self.start("uploader", self._upload())

    def start(self, name, task):
        self._tasks[name] = task, None, self._chance.choice((0.05, 1, 1, 1, 5))

    def stop(self, name):
        if name in self._tasks:
            self._tasks.pop(name)[0].close()

    def end(self):
        for name in list(self._tasks):
            self.stop(name)

    def run(self, turns):
        """Tells whether all tasks have come to rest."""
        for _ in range(turns):
            ready = {name: pace for name, (_, wish, pace) in self._tasks.items() if wish is None or wish()}
            if not ready:
                return True
            (name,) = self._chance.choices(list(ready), list(ready.values()))
            task, _, pace = self._tasks[name]
            try:
                self._tasks[name] = task, next(task), pace
            except StopIteration:
                del self._tasks[name]
        return False

    def is_running(self, prefix):
        return any(name.startswith(prefix) for name in self._tasks)

    def _has_saved(self, index, step):
        return self._commits[index, step] == self._job.workers

    def _await_room(self, node, key):
        def has_room():
            return room.has_room(node.state, key, self._job.sizes[key.kind])

        if not has_room():
            self._job.seen["a save waits for a copy" if room.is_behind_copy(node.state, key) else "a write waits"] += 1
            yield has_room

    @contextlib.contextmanager
    def _writing(self, node, key, is_dropped=False):
        slot, is_whole = node.begin_write(key), False
        try:
            yield
            is_whole = not is_dropped
        finally:
            node.end_write(slot, is_whole)

    def _collective(self, name):
        self._collectives[name] += 1
        yield lambda: self._collectives[name] == self.placement.world_size

    def _prefetch(self, index):
        node = self.nodes[index]
        for key in self.placement.own_parts(index, self.resumed) if self.resumed else ():
            if key not in node.parts:
                with self._writing(node, key):
                    yield
                    assert any(key in other.parts for other in self.nodes), "the resumed step is gone before it is read"
        self._fetched.add(index)

    def _train(self, index, rank):
        """A save behind the next step has no collective between its commit and the next reserve."""
        node, is_first = self.nodes[index], rank == self.placement.ranks_of(index).start
        may_drop = self._job.saves_in_background and (is_first or len(self._job.sizes) > 1)
        yield lambda: index in self._fetched
        yield from self._collective("start")
        for step in self.steps:
            is_dropped = may_drop and step != self.steps[-1] and self._chance.random() < 0.03
            if not self._job.saves_in_background:
                yield from self._collective(step)
            with contextlib.ExitStack() as writes:
                for key in (step.key(kind, rank) for kind in step.kinds if kind != "state" or is_first):
                    yield from self._await_room(node, key)
                    writes.enter_context(self._writing(node, key, is_dropped))
                    yield
                if self._job.saves_in_background:
                    yield from self._collective(step)
            if is_dropped:
                self._job.seen["a save is dropped"] += 1
                if step.has_ranked_parts:
                    self.start(f"discard {step} of {rank}", self._discard(step))
                continue
            if (index, step) in self._refused:
                node.tell(io.Discarded(step.version))
                continue
            self._commits[index, step] += 1
            if self._has_saved(index, step):
                node.tell(io.Saved(step))
            if all(self._has_saved(other, step) for other in range(len(self.nodes))):
                self._job.is_saved(step)
            yield lambda: self.leaving != index

    def _discard(self, step):
        for index, node in enumerate(self.nodes):
            yield
            self._refused.add((index, step))
            node.tell(io.Discarded(step.version))

    def _confirm(self, index):
        node, reports, answered = self.nodes[index], self._reports, ()
        while True:
            yield lambda: node.state.saved[-1:] not in ((), (node.state.confirmed,), answered[-1:])  # noqa: B023
            answered = node.state.saved
            yield
            reports[index] = answered
            yield lambda: room.answer_report(self.nodes[0].state, reports, index) is not None
            confirmed = room.answer_report(self.nodes[0].state, reports, index)
            yield
            for version in confirmed:
                node.tell(io.SavedByAll(version))

    def _direct(self):
        first, refused = self.nodes[0], None
        yield lambda: len(self._fetched) == len(self.nodes)
        while True:
            # The real director also tries a refused step again after a pause. Here it does once all else has ended.
            def choose():
                return room.next_copy(first.state, refused if self.is_running(("worker", "uploader")) else None)  # noqa: B023

            yield lambda: self.leaving is None and choose()
            step = choose()
            try:
                refused = None if (yield from self._copy(step)) else step.version
                self._job.seen["a copy is refused" if refused else "a copy"] += 1
                yield from self._plan(None)
            except ConnectionError:
                self._job.seen["a copy fails"] += 1
                self._failures, failures = 0, self._failures
                yield from self._plan(None)
                self._failures = failures
            for _ in range(self._chance.choice((0, 0, 20))):
                yield

    def _deliver(self):
        yield
        if self._failures and self._chance.random() < 0.1:
            self._failures -= 1
            raise ConnectionError

    def _plan(self, step):
        """Gives the nodes that can copy the step."""
        plan, able = io.Planned(next(self._plans), self.last_copy, step and step.version), []
        for node in self._chance.sample(self.nodes, len(self.nodes)):
            try:
                yield from self._deliver()
            except ConnectionError:
                self.start(f"late plan {plan.serial}", self._arrive_late(node, plan))
                raise
            node.tell(plan)
            able += [node] * bool(step and room.can_copy(node.state, step))
        return able

    def _arrive_late(self, node, plan):
        for _ in range(self._chance.randint(1, 40)):
            yield
        node.tell(plan)

    def _copy(self, step):
        able, indexes = (yield from self._plan(step)), range(len(self.nodes))
        if step != self.resumed:
            for index in (index for index in indexes if self.nodes[index] in able):
                yield lambda: self._has_saved(index, step) or (index, step) in self._refused  # noqa: B023
        wanted = (
            self._stock.relied_on if step == self.resumed else lambda _, index: self.placement.own_parts(index, step)
        )
        if not all(node in able and node.parts.issuperset(wanted(step, i)) for i, node in enumerate(self.nodes)):
            return False
        for index in self._chance.sample(indexes, len(indexes)):
            transfers = {self.placement.successors(index)[0]: step.ranked_parts(self.placement.ranks_of(index))}
            for target, keys in (self._stock.second_copies(step, index) if step == self.resumed else transfers).items():
                for key in keys:
                    if key not in self.nodes[index].parts:
                        raise ConnectionError
                    yield from self._send(key, self.nodes[index], self.nodes[target])
        self.last_copy = step.version
        self._job.is_copied(step)
        return True

    def _send(self, key, source, target, may_fail=True):
        if key not in target.parts:
            yield from self._await_room(target, key)
            with self._writing(target, key):
                yield from self._deliver() if may_fail else [None]
                assert key in source.parts, "a part is written over while it is being sent"

    @contextlib.contextmanager
    def _holding(self, node, keys):
        slots = node.hold(keys)
        try:
            yield
        finally:
            node.release(slots)

    def _upload(self):
        first = self.nodes[0]

        def choose():
            state = first.state
            version = state.saved[-1] if state.saved else None
            if room.uploads_copied_step(state):
                version = None if state.copying else state.copied
            return next((step for step in self.steps if step.version == version), None)

        yield choose
        step = choose()
        with contextlib.ExitStack() as holds:
            for index, node in enumerate(self.nodes):
                holds.enter_context(self._holding(node, self.placement.own_parts(index, step)))
                yield
            self._job.seen["an upload"] += 1
            if self._chance.random() < 0.5:  # A store that is down must not stop training.
                yield lambda: not self.is_running("worker")
            yield from [None] * self._chance.randint(1, 30)

    def hand_over(self, index):
        self.leaving, node, step = index, self.nodes[index], (census := self._job.census()).newest_complete()
        staying = [self.nodes[other] for other in self.placement.successors(index)]
        if step and step.has_ranked_parts:
            with contextlib.ExitStack() as holds:
                for each in self.nodes:
                    holds.enter_context(self._holding(each, step.parts()))
                for other in staying:
                    yield
                    other.tell(io.TakenOver(step.version))
                for key in census.lost_with({index}, step):
                    yield from self._send(key, node, staying[0], may_fail=False)
            self._job.is_handed_over(step, node)
