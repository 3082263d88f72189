"""The test's side of `jobs/scripted_task.py`."""

import json
from dataclasses import dataclass

import scripted_task
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic

QUICK = {"keep_alive_interval": 1, "last_call_timeout": 300}
"""No round may need the last call, unless its test shortens it: that would outlast the test."""


@dataclass
class ObservedRound:
    store: str
    pods: list
    """Their numbers, in rank order."""
    restarts: int
    resumed_at: int


class ScriptedJob:
    def __init__(self, folder, network, backend, nnodes, rdzv=None, env=None, name="job", paths=None, **options):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._seen = folder, set()
        config = Elastic(nnodes=nnodes, rdzv_configs=QUICK | (rdzv or {}), **backend, **options)
        env = {"SCRIPT_FOLDER": str(folder), **(env or {})}
        inputs = {"greeting": scripted_task.Text("hello")}
        self.job = Job.of_task(scripted_task.train.with_config(config), inputs, folder, network, env, paths, name)

    def events(self, kind):
        path = self.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def wait_for_events(self, kind, count=1):
        wait_for(lambda: len(self.events(kind)) >= count, lambda: f"{count} of {kind}:\n{self.job.logs()}")
        return self.events(kind)

    def next_round(self):
        """Waits until every rank of a new round has taken two steps."""

        def complete():
            assert not self.job.has_ended, f"the job ended early:\n{self.job.logs()}"
            rounds = {}
            for event in self.events("up"):
                rounds.setdefault(event["store"], []).append(event)
            return next((r for store, r in rounds.items() if store not in self._seen and len(r) == r[0]["size"]), None)

        ranks = sorted(wait_for(complete, lambda: f"a new round:\n{self.job.logs()}"), key=lambda e: e["rank"])
        self._seen.add(ranks[0]["store"])
        assert [event["rank"] for event in ranks] == list(range(len(ranks)))
        (restarts,), (resumed_at,) = {e["restarts"] for e in ranks}, {e["resumed_at"] for e in ranks}
        self.round = ObservedRound(
            ranks[0]["store"], [int(e["pod"].rpartition("-")[2]) for e in ranks], restarts, resumed_at
        )
        return self.round

    @property
    def host(self):
        """The number of the pod that hosts the c10d store, from a ledger in a folder."""
        newest = max(self.folder.glob("raw/*.hosts/*.json"), key=lambda path: int(path.stem))
        return json.loads(newest.read_text())["host"]["number"]

    def order(self, rank, order):
        (self.folder / "order").write_text(order)
        (self.folder / "order").rename(self.folder / f"order-{self.round.store}-{rank}")

    def finish(self):
        self.order(0, "finish")
        verdict = self.job.finish()
        assert {event["store"] for event in self.events("up")} == self._seen, "there was a round too many"
        return verdict
