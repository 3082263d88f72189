"""The test's side of `jobs/scripted_task.py`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import scripted_task
from servers import unused_port, wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic

QUICK = {"keep_alive_interval": 1, "last_call_timeout": 300}
"""No round may need the last call, unless its test shortens it: that would outlast the test."""
FLYTE_2 = {
    "DO_NOT_TRACK": "1",
    "_U_INSECURE": "true",
    "_U_ORG_NAME": "org",
    "ACTION_NAME": "a0",
    "RUN_NAME": "run",
}


@cache
def _command_of_flyte_2():
    """Flyte 2 changes fsspec for the whole process, so no test imports it."""
    command = [sys.executable, "-c", "import scripted_task2; scripted_task2.print_command()"]
    return json.loads(
        subprocess.check_output(command, cwd=os.path.dirname(scripted_task.__file__), env=os.environ | FLYTE_2)
    )


@dataclass
class ObservedRound:
    store: str
    pods: list
    """Their numbers, in rank order."""
    restarts: int
    resumed_at: int


class ScriptedJob:
    def __init__(
        self, folder, network, backend, nnodes, rdzv=None, env=None, name="job", paths=None, flyte=1, **options
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._seen = folder, set()
        options = {"nnodes": nnodes, "rdzv_configs": QUICK | (rdzv or {}), "max_restarts": 0, **backend, **options}
        config = Elastic(**options)
        env = {"SCRIPT_FOLDER": str(folder), **(env or {})}
        inputs = {"greeting": scripted_task.Text("hello")}
        self.job = Job.of_task(scripted_task.train.with_config(config), inputs, folder, network, env, paths, name)
        if flyte == 2:
            self._move_to_flyte_2(options)

    def _move_to_flyte_2(self, options):
        """It makes the same PyTorchJob, and its files have the same bytes. Only the pods' command differs."""
        job = self.job
        job.use_command(_command_of_flyte_2(), {"runName": "run", "actionName": "a0"})
        job.name_variable = "_F_PN"
        job.env |= FLYTE_2 | {"SCRIPT_OPTIONS": json.dumps(options), "_U_RUN_BASE": str(self.folder / "base")}
        job.env["_U_EP_OVERRIDE"] = f"127.0.0.1:{unused_port()}"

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
