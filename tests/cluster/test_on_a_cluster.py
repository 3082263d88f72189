"""Jobs under the stand-ins for the operator and the kubelet, with a real API server."""

import contextlib
import json
import re
import sys

import programs
import pytest
from controllers import NO_SUCH_IMAGE, PODS, Controllers
from flyte_backend import FlyteBackend
from kube import ROOT, Kube, jobs_path
from scripted import ScriptedJob
from servers import Minio, wait_for
from testbed import NAMESPACE

from flytekitplugins_elastic import RunPolicy


@pytest.fixture
def kube(network, tmp_path):
    with Kube(tmp_path) as server:
        yield server


@pytest.mark.long
def test_the_cases_of_cluster_test(kube, network, tmp_path):
    with Minio(tmp_path, network.address) as minio, contextlib.ExitStack() as stack:
        backend = stack.enter_context(contextlib.closing(FlyteBackend(tmp_path, network, minio)))
        backend.controllers = stack.enter_context(Controllers(kube))
        given = f"--kubeconfig={kube.kubeconfig}", f"--flyte-config={backend.config}", "--image=example.com/train:1"
        command = sys.executable, "-m", "acceptance.cluster", *given, "--project=project", "--domain=domain"
        output = programs.run(*command, "--timeout=150", cwd=ROOT)
        cases = re.findall(r"^ok +(.{16}) (?:recovered in [\d.]+ s|training|rank 1)", output, re.MULTILINE)
        assert [*map(str.strip, cases)] == ["two pods", "eviction", "worker-0 killed", "scale", "first cause", "retry"]
        for job in backend.jobs.values():
            job.finish()
            assert "frame #" not in job.logs() and "Unclosed" not in job.logs() and "differs" not in job.logs()
        name, survivor = next(iter(backend.jobs.items()))
        told = sum("hosted the job's store and is gone: another" in pod.output for pod in survivor.all_pods)
        assert told == 2, "after the kill, and when the pod that took over is scaled away"
        # The operator has deleted every pod but the first to succeed.
        logs = {key.partition("/")[2]: text for key, text in backend.read(f"{name}/raw/").items() if ".logs/" in key}
        assert b"cluster-test rounds" in logs["round-1/rank-1.log"]
        assert any(key.startswith(f"{name}-worker-1-") and b"got SIGTERM" in text for key, text in logs.items())


def test_a_job_at_its_backoff_limit_ends_and_status_says_why(kube, network, tmp_path):
    script = ScriptedJob(tmp_path, network, {}, "1:2", run_policy=RunPolicy(backoff_limit=1))
    with script.job as job, Controllers(kube) as controllers:
        controllers.submit(job)
        script.next_round()
        job.pods[1].kill()
        assert job.pods[0].wait() == 143
        wait_for(lambda: not kube.request("GET", PODS)["items"], "the pods to go")
    found = kube.cli("status", "job", "-n", NAMESPACE).stdout
    assert "reached the specified backoff limit. job-worker-1 died most often: 1 time." in found
    assert re.search(r"job-worker-1 +Deleted +1 +node +last exit: code 137 \(Error\): \[elastic\]", found)
    (own,) = tmp_path.glob("raw/*.logs/job-worker-0-*.log")
    assert "got SIGTERM" in own.read_text()
    steps = re.findall(r"the newest stored step is (\d+)", own.read_text())  # A worker may save again as it stops.
    assert steps and len(set(steps)) == len(steps)


def test_process_1_heeds_sigterm_while_it_imports_the_task(network, tmp_path):
    with ScriptedJob(tmp_path, network, {}, 2, env={"PYTHONPROFILEIMPORTTIME": "1"}).job as job:
        job.start(0)
        job.pods[0].wait_for_line(" torch._C\n")
        job.pods[0].terminate()
        assert job.pods[0].wait() == 143
        assert "[elastic]" not in job.pods[0].output, "its agent had started"


def test_a_wrong_image_waits_for_the_deadline_and_status_says_so(kube, network, tmp_path):
    def status():
        return json.loads(kube.cli("status", "-n", NAMESPACE, "-o", "json").stdout)["jobs"][0]

    job = ScriptedJob(tmp_path, network, {}, 2, run_policy=RunPolicy(active_deadline_seconds=3600)).job
    job.manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]["image"] = NO_SUCH_IMAGE
    with Controllers(kube) as controllers:
        controllers.submit(job)
        wait_for(lambda: [pod["state"] for pod in status()["pods"]] == ["ImagePullBackOff"] * 2, "the pods")
        shown = kube.cli("status", "-n", NAMESPACE).stdout
        assert "job-worker-0 cannot pull its image" in shown and NO_SUCH_IMAGE in shown
        deadline = {"spec": {"runPolicy": {"activeDeadlineSeconds": 1}}}
        kube.request("PATCH", f"{jobs_path(NAMESPACE)}/job", deadline)
        wait_for(
            lambda: "longer than specified deadline. Its pods and their events are gone" in status()["detail"], "it"
        )
