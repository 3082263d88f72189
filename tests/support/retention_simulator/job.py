"""A job's rounds and faults, and the promises that must hold throughout."""

import random
from collections import Counter

from flytekitplugins_elastic.checkpoint.server.memory.placement import Census
from flytekitplugins_elastic.checkpoint.server.memory.room import CHEAP_BUFFERS, CHEAP_PART

from .node import Node
from .round import Round

LARGE = 2 * CHEAP_PART
STATES = [
    {"state": LARGE},
    {"state": LARGE, "rank": 1},
    {"state": 1, "shard": LARGE},
    {"state": 1, "shard": LARGE},
    {"state": LARGE, "shard": LARGE},
]
TURNS = 20_000


def simulate(seed, verbose=False):
    """Gives a count of what has happened. Raises an `AssertionError` if a promise is broken."""
    job = Job(random.Random(seed), verbose)
    try:
        job.run()
    except Exception as error:
        job.is_broken = True
        raise AssertionError(f"{error!r}\nTo replay it: make simulate SEED={seed}") from error
    return job.seen


class Job:
    def __init__(self, chance, verbose):
        self.chance, self.trace, self.seen = chance, print if verbose else lambda *_: None, Counter()
        self.sizes, self.workers = chance.choice(STATES), chance.choice((1, 1, 2))
        self.saves_in_background, self.extra_buffers = chance.random() < 0.5, chance.choice((0, 0, 0, 1, 2))
        self.nodes, self._born = [], 0
        self._saved = self._copied = self._handed_over = None
        self._is_settling = self.is_broken = False
        self.trace(self.sizes, f"{self.workers=} {self.saves_in_background=} {self.extra_buffers=}")
        for _ in range(chance.choice((1, 2, 2, 3, 4))):
            self._add_node()

    def run(self):
        for serial in range(1, 5):
            self.round = Round(self, serial)
            self.round.open()
            fault = self.chance.choice((self._finish, self._kill_worker, self._kill_node, self._evict, self._grow))
            has_rested = self.round.run(self.chance.randint(0, 60 * len(self.nodes) * self.workers))
            self.trace("the round ends with", fault.__name__, "after it has come to rest" * has_rested)
            fault()

    def census(self, without=None):
        parts = {index: node.parts for index, node in enumerate(self.nodes) if node is not without}
        return Census(self.round.placement, parts)

    def resumes(self, step, copied):
        self._require(step, self._saved, "a step that all ranks have saved is lost")
        self._saved, self._copied, self._handed_over = (
            step,
            copied if copied and copied.has_ranked_parts else None,
            None,
        )
        if step != self.census().newest_whole():  # It will not do if the job returns to its old size.
            self._saved = None
        self._is_settling = bool(step and step.has_ranked_parts) and self._has_changed

    def is_saved(self, step):
        self._saved = step
        self.check_steps()

    def is_copied(self, step):
        self._copied = step
        self.check_steps()

    def is_handed_over(self, step, node):
        self.seen["a hand-over"] += 1
        self._handed_over = step, node
        self.check_steps()

    def check_steps(self):
        if self.is_broken:
            return
        self._require(self.census().newest_complete(), self._saved, "a step that all ranks have saved is lost")
        for node in self.nodes if self._copied and len(self.nodes) > 1 else ():
            self._require(self.census(node).newest_complete(), self._copied, "a copied step is lost with one node")
        if self._handed_over:
            step, node = self._handed_over
            self._require(self.census(node).newest_complete(), step, "a step that was handed over is lost")

    def check_memory(self, node):
        """Ranks that have moved, and a node that leaves, each bring parts that belong elsewhere."""
        self._is_settling &= not (node.state.copied and all(self._has_moved_on(each) for each in self.nodes))
        if self._is_settling or self.round.leaving is not None:
            return
        for kind, count in Counter(node.kinds.values()).items():
            shares = count if kind == "state" else count / self.workers
            bound = (
                CHEAP_BUFFERS + 2 if self.sizes[kind] < LARGE else (3 if kind == "state" else 4) + self.extra_buffers
            )
            assert shares <= bound, f"a node holds {shares} times its {kind}"

    def _has_moved_on(self, node):
        return node.state.copied in [step.version for step in self.round.steps] and not self.round.is_running(
            "uploader"
        )

    def _require(self, step, least, complaint):
        assert least is None or (step and step.version >= least.version), complaint

    def _add_node(self):
        self.nodes.append(Node(self, f"node {self._born}"))
        self._born, self._has_changed = self._born + 1, True

    def _finish(self):
        assert self.round.run(TURNS), "the servers never come to rest"
        assert not self.round.is_running("worker"), "a save waits for ever"
        last = self.round.steps[-1]
        assert len(self.nodes) == 1 or not last.has_ranked_parts or self._copied == last, "the last step is not copied"
        self.round.end()

    def _kill_worker(self):
        self.round.stop(f"worker {self.chance.randrange(self.round.placement.world_size)}")
        self.round.run(self.chance.choice((0, 20, 200)))
        self.round.end()

    def _grow(self):
        self.round.end()
        self._add_node()

    def _evict(self):
        if len(self.nodes) == 1:
            return self._kill_node()
        self.round.start("hand-over", self.round.hand_over(index := self.chance.randrange(len(self.nodes))))
        self.round.run(TURNS)
        assert not self.round.is_running("hand-over"), "a hand-over waits for ever"
        return self._kill_node(index)

    def _kill_node(self, index=None):
        self.round.end()
        survivors = len(self.nodes) > 1
        del self.nodes[self.chance.randrange(len(self.nodes)) if index is None else index]
        promised = [self._copied, self._handed_over and self._handed_over[0]] if survivors else []
        self._saved = max(filter(None, promised), key=lambda step: step.version, default=None)
        self._copied, self._handed_over, self._has_changed = None, None, True
        if not self.nodes or self.chance.random() < 0.5:
            self._add_node()
