"""Runs short jobs on a cluster, disturbs them, and prints one line for each case. See `make cluster-test`.

It evicts, scales and terminates only the two executions that it starts.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from flytekit.configuration import Config
from flytekit.models.core.identifier import WorkflowExecutionIdentifier
from flytekit.remote import FlyteRemote
from kubernetes import client, config

from flytekitplugins_elastic.cluster import jobs
from flytekitplugins_elastic.cluster.api import Api
from flytekitplugins_elastic.cluster.errors import ClusterError

from .cluster_jobs import MARK

Rounds = list[tuple[int, float]]
Results = Iterator[tuple[str, str]]


class CaseFailedError(Exception):
    pass


class Execution(contextlib.ExitStack):
    def __init__(self, options: argparse.Namespace, task: str) -> None:
        super().__init__()
        self.name, self._options, self.began = f"elastic-test-{uuid.uuid4().hex[:6]}", options, time.monotonic()
        self.namespace = options.namespace or f"{options.project}-{options.domain}"
        self.pods = client.CoreV1Api(config.new_client_from_config(options.kubeconfig))
        self._rounds: Rounds = []
        self._output = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        # Away from this clone, whose plugin pyflyte would send along in place of the image's.
        script = shutil.copy(
            Path(__file__).with_name("cluster_jobs.py"), self.enter_context(tempfile.TemporaryDirectory())
        )
        command = [
            *(Path(sys.executable).with_name("pyflyte"), "-c", Path(options.flyte_config).resolve(), "run", "--remote"),
            *("-p", options.project, "-d", options.domain, "--name", self.name, "--image", options.image),
            *("--wait", "--poll-interval", "1", script, task),
        ]
        self._pyflyte = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output)
        self.callback(self._terminate)

    def finish(self) -> tuple[int, str]:
        self._wait_until(lambda: self._pyflyte.poll() is not None, "its end")
        return self._pyflyte.returncode, self._read_output()

    def rounds_once(self, condition: Callable[[Rounds], object], what: str) -> Rounds:
        self._wait_until(lambda: condition(self._read_rounds()), what)
        return self._rounds

    def pod_names(self) -> list[str]:
        found = self.pods.list_namespaced_pod(self.namespace, label_selector=f"execution-id={self.name}")
        return sorted(pod.metadata.name for pod in found.items)

    def _read_rounds(self) -> Rounds:
        for name in self.pod_names():
            with contextlib.suppress(client.ApiException):  # It has yet to start, or has just gone.
                log = self.pods.read_namespaced_pod_log(name, self.namespace, _preload_content=False).data.decode()
                self._rounds = max([self._rounds, *map(json.loads, re.findall(f"{MARK}(.*)\n", log))], key=len)
        return self._rounds

    def _wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + self._options.timeout
        while True:
            has_ended = self._pyflyte.poll() is not None
            if condition():
                return
            if has_ended:
                raise CaseFailedError(f"{self.name} ended before {what}: {self._read_output()[-500:]}")
            if time.monotonic() > deadline:
                raise CaseFailedError(f"{self.name} did not get to {what}. {self._diagnosis()}")
            time.sleep(0.5)

    def _diagnosis(self) -> str:
        with contextlib.suppress(ClusterError):
            found = jobs.status(Api(self._options.kubeconfig), self.namespace, self.name)
            return " ".join(each.detail for job in found for each in (job, *job.pods))
        return "It has no PyTorchJob: run `flyte-elastic doctor`."

    def _read_output(self) -> str:
        self._output.seek(0)
        return " ".join(self._output.read().split())

    def _terminate(self) -> None:
        if self._pyflyte.poll() is None:
            self._pyflyte.kill()
            self._pyflyte.wait()
            identifier = WorkflowExecutionIdentifier(self._options.project, self._options.domain, self.name)
            remote = FlyteRemote(Config.auto(self._options.flyte_config))
            remote.client.terminate_execution(identifier, "cluster-test has given up")


def disturb(options: argparse.Namespace) -> Results:
    def until_pairs(count: int, what: str) -> Rounds:
        return run.rounds_once(lambda rounds: [size for size, _ in rounds].count(2) >= count, what)

    with Execution(options, "survive") as run:
        before = len(until_pairs(1, "a round of two pods"))
        yield "two pods", f"training {time.monotonic() - run.began:.0f} s after submission"
        victim = run.pod_names()[1]
        run.pods.create_namespaced_pod_eviction(victim, run.namespace, {"metadata": {"name": victim}})
        rounds = until_pairs(2, "the evicted pod's replacement")
        yield "eviction", f"recovered in {rounds[before][1]} s"
        before = [index for index, (size, _) in enumerate(rounds) if size == 2][1] + 1
        rounds = until_pairs(3, "the return of worker-0")
        yield "worker-0 killed", f"recovered in {rounds[before][1]} s"
        jobs.scale(Api(options.kubeconfig), run.namespace, run.name, 1)
        gap = run.rounds_once(lambda newer: len(newer) > len(rounds), "a round of one pod")[len(rounds)][1]
        if (ending := run.finish())[0]:
            raise CaseFailedError(f"{run.name} did not succeed: {ending[1][-500:]}")
        yield "scale", f"recovered in {gap} s"


def fail(options: argparse.Namespace) -> Results:
    with Execution(options, "fail_twice") as run:
        _, output = run.finish()
    if not (cause := re.search(r"rank 1 on \S+-worker-1 raised \w+", output)):
        raise CaseFailedError(f"{run.name} did not end with rank 1's error: {output[-500:]}")
    yield "first cause", cause[0]
    if not (resumed := re.search(r"resumed from step 7 after ([\d.]+) s", output)):
        raise CaseFailedError(f"{run.name} was not retried, or found no checkpoint: {output[-500:]}")
    yield "retry", f"recovered in {resumed[1]} s"


def main() -> int:
    parser = argparse.ArgumentParser("make cluster-test", description=__doc__)
    for name in ("kubeconfig", "flyte-config", "image"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--project", default="flytesnacks")
    parser.add_argument("--domain", default="development")
    parser.add_argument("--namespace", help="where the pods run, if not in PROJECT-DOMAIN")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each stage")
    options = parser.parse_args()
    for file in (options.kubeconfig, options.flyte_config):
        if not Path(file).is_file():  # flytekit would go on with a cluster of its own choice.
            parser.error(f"there is no file {file!r}")
    failures = 0
    for stages, cases in (
        (disturb, ["two pods", "eviction", "worker-0 killed", "scale"]),
        (fail, ["first cause", "retry"]),
    ):
        try:
            for case, detail in stages(options):
                print(f"ok       {case:16} {detail}", flush=True)
                cases.remove(case)
        except (CaseFailedError, ClusterError, client.ApiException) as error:
            failures += 1
            print(f"failed   {cases[0]:16} {' '.join(str(error).split())}", flush=True)
            print("".join(f"not run  {case}\n" for case in cases[1:]), end="")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
