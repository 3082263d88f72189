"""`flyte-elastic` against a real API server: validation, status, scale, and finding credentials."""

import json
import os
import socket
import subprocess
import sys

import pytest
import yaml
from kube import ROOT, Kube, add_job, cli, error_of, jobs_path, replicas, self_signed
from kubernetes.config import incluster_config
from servers import unused_port

from flytekitplugins_elastic.cluster import api, jobs
from flytekitplugins_elastic.cluster.errors import InvalidTaskError

# In a process of its own, since examples import large libraries.
VALIDATE_EXAMPLES = """
import sys
from pathlib import Path
from flytekitplugins_elastic.cli import main
from flytekitplugins_elastic.flyte1.serialize import elastic_tasks

for file in sorted(Path("examples").glob("*.py")):
    for name, task in elastic_tasks(file).items():
        if task.task_type == "pytorch":
            print("---", flush=True)
            arguments = ["render", str(file), name, "--image", "train:1", "--validate", *sys.argv[1:]]
            if main(arguments, standalone_mode=False):
                sys.exit(f"{file}: {name} is not valid")
"""


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube")) as server:
        yield server


@pytest.fixture
def namespace(kube):
    return kube.new_namespace()


def add_pod(kube, namespace, job, number, status, node=None):
    labels = {"training.kubeflow.org/job-name": job, "training.kubeflow.org/operator-name": "pytorchjob-controller"}
    pods, name = f"/api/v1/namespaces/{namespace}/pods", f"{job}-worker-{number}"
    spec = {"containers": [{"name": "pytorch", "image": "train"}], "nodeName": node}
    kube.request("POST", pods, {"metadata": {"name": name, "labels": labels}, "spec": spec})
    kube.request("PATCH", f"{pods}/{name}/status", {"status": status})


def running(restarts=0, **fields):
    container = {"name": "pytorch", "restartCount": restarts, "state": {"running": {}}, **fields}
    return {"phase": "Running", "containerStatuses": [container]}


def names(result):
    assert result.exit_code == 0, result.output
    return [job["name"] for job in json.loads(result.stdout)["jobs"]]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-c", "from flytekitplugins_elastic.cli import main; main()", "-h"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"kubernetes", "flytekit", "flyteidl", "torch"}
    assert {"render", "doctor", "status", "scale"} <= set(done.stdout.split())


@pytest.mark.long
def test_every_example_passes_strict_validation(kube, namespace):
    command = [sys.executable, "-c", VALIDATE_EXAMPLES, "-n", namespace, "--kubeconfig", kube.kubeconfig]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rendered = list(yaml.safe_load_all(done.stdout))
    assert rendered, "no example has a multi-node task"
    assert done.stderr.count("accepts this job") == len(rendered)
    assert kube.request("GET", jobs_path(namespace))["items"] == []


def test_validation_is_strict(kube, namespace):
    add_job(kube, namespace, "taken")
    job = kube.request("GET", f"{jobs_path(namespace)}/taken") | {"metadata": {"name": "taken", "namespace": namespace}}
    client = api.Api(str(kube.kubeconfig))
    jobs.validate(client, job)
    job["spec"]["elasticPolicy"]["maxRestart"] = 1
    with pytest.raises(InvalidTaskError, match='unknown field "spec.elasticPolicy.maxRestart"'):
        jobs.validate(client, job)


def test_validate_says_what_the_cluster_refuses(kube, namespace, tmp_path):
    file = tmp_path / f"{namespace}.py"
    file.write_text(
        "from flytekit import Resources, task\nfrom flytekitplugins_elastic import Elastic\n"
        "@task(task_config=Elastic(2), requests=Resources(mem='2 gigs'))\ndef bad(): ...\n"
        "@task(task_config=Elastic(2))\ndef good(): ...\n"
    )
    validate = ("render", "--validate", "-i", "train:1", file)
    assert 'requests.memory: Invalid value: "2 gigs"' in error_of(kube.cli(*validate, "bad", "-n", namespace), 1)
    assert '"flytesnacks-development" not found: pass -n' in error_of(kube.cli(*validate, "good"), 5)
    assert "cannot create" in error_of(kube.cli(*validate, "good", "--context", "nobody"), 4)


def test_status_shows_range_pods_and_restarts(kube, namespace):
    add_job(kube, namespace, "run-n0-0", "run", nodes=(2, 12))
    add_job(kube, namespace, "other-n0-0", "other")
    add_pod(kube, namespace, "other-n0-0", 0, running(5))
    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    unplaced = {"type": "PodScheduled", "status": "False", "message": "No GPU\nis \x1b[2Jfree."}
    add_pod(kube, namespace, "run-n0-0", 0, running(), node="gpu-a")
    add_pod(kube, namespace, "run-n0-0", 1, running(1, lastState=killed), node="gpu-b")
    add_pod(kube, namespace, "run-n0-0", 2, running(3, state={"waiting": {"reason": "CrashLoopBackOff"}}), node="gpu-c")
    add_pod(kube, namespace, "run-n0-0", 10, {"conditions": [unplaced]})
    assert kube.cli("status", "run", "-n", namespace).stdout.splitlines() == [
        "EXECUTION   JOB        STATE     RANGE   NODES   RESTARTS   DETAIL",
        "run         run-n0-0   Running   2:12    2/12    4/40",
        "",
        "POD                  STATE              RESTARTS   NODE    DETAIL",
        "run-n0-0-worker-0    Running            0          gpu-a",
        "run-n0-0-worker-1    Running            1          gpu-b   last exit: code 137 (OOMKilled)",
        "run-n0-0-worker-2    CrashLoopBackOff   3          gpu-c",
        "run-n0-0-worker-10   Pending            0          -       No GPU is ?[2Jfree.",
    ]
    as_json, as_yaml = (kube.cli("status", "-n", namespace, "-o", form).stdout for form in ("json", "yaml"))
    assert json.loads(as_json) == yaml.safe_load(as_yaml)
    assert [(job["execution"], job["restarts"]) for job in json.loads(as_json)["jobs"]] == [("other", 5), ("run", 4)]


def test_status_reads_every_page_and_every_namespace(kube, namespace, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    elsewhere = kube.new_namespace()
    for number in range(5):
        add_job(kube, namespace, f"job-{number}", namespace, conditions=())
    add_job(kube, elsewhere, "job-0", namespace)
    add_pod(kube, elsewhere, "job-0", 0, running())
    assert names(kube.cli("status", "-n", namespace, "-o", "json")) == [f"job-{number}" for number in range(5)]
    everywhere = json.loads(kube.cli("status", namespace, "-A", "-o", "json").stdout)["jobs"]
    assert sorted((job["state"], len(job["pods"])) for job in everywhere) == [("New", 0)] * 5 + [("Running", 1)]
    assert kube.cli("status", namespace, "-A").stdout.startswith("NAMESPACE")


def test_status_with_nothing_to_show(kube, namespace):
    result = kube.cli("status", "-n", namespace)
    assert (result.exit_code, result.stdout) == (0, "") and "try -A" in result.stderr
    add_job(kube, namespace, "run-n0-0", "run")
    for missing in ("walk", "run,!other", "../run"):
        assert f"has the execution or name {missing!r}" in error_of(kube.cli("status", missing, "-n", namespace), 5)


def test_scale_resizes_the_running_attempt(kube, namespace):
    add_job(kube, namespace, "run-n0-0", "run", conditions=("Failed", "Running"))
    add_job(kube, namespace, "run-n0-1", "run")
    assert kube.cli("scale", "run", "--nodes", 2, "-n", namespace).stdout == "run-n0-1 scaled from 4 to 2 nodes.\n"
    assert [replicas(kube, namespace, name) for name in ("run-n0-0", "run-n0-1")] == [4, 2]
    change = json.loads(kube.cli("scale", "run-n0-1", "--nodes", 4, "-n", namespace, "-o", "json").stdout)
    assert (change["previous_nodes"], change["nodes"], replicas(kube, namespace, "run-n0-1")) == (2, 4, 4)


@pytest.mark.parametrize(
    ("existing", "nodes", "message"),
    [
        ([{}], 1, "job-0 runs on 2 to 4 nodes, so --nodes cannot be 1."),
        ([{}], 5, "job-0 runs on 2 to 4 nodes, so --nodes cannot be 5."),
        ([{"nodes": (4, 4)}], 3, "job-0 has a fixed size of 4"),
        ([{"conditions": ("Succeeded",)}], 3, "Only a running job can be scaled, and job-0 succeeded."),
        ([{}, {}], 3, "several running jobs: name one of job-0, job-1."),
    ],
)
def test_scale_refuses(kube, namespace, existing, nodes, message):
    for number, options in enumerate(existing):
        add_job(kube, namespace, f"job-{number}", "run", **options)
    assert message in error_of(kube.cli("scale", "run", "--nodes", nodes, "-n", namespace), 1)
    assert replicas(kube, namespace, "job-0") == 4


def test_the_first_kubeconfig_gives_context_and_namespace(kube, namespace, tmp_path):
    add_job(kube, namespace, "mine")
    first = kube.write_kubeconfig(tmp_path / "first", namespace=namespace)
    second = kube.write_kubeconfig(tmp_path / "second", current="nobody")
    env = {"KUBECONFIG": os.pathsep.join(map(str, (tmp_path / "absent", first, second)))}
    assert names(cli("status", "-o", "json", env=env)) == ["mine"]
    assert 'User "nobody" cannot list' in error_of(cli("--context", "nobody", "status", env=env), 4)
    assert 'User "nobody" cannot list' in error_of(cli("status", "--kubeconfig", second, env=env), 4)
    assert "has no context 'prod': pass --context" in error_of(cli("status", "--context", "prod", env=env), 3)


def test_a_pod_uses_its_service_account(kube, namespace, tmp_path, monkeypatch):
    add_job(kube, namespace, "mine")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kube.certificate))
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(kube.port)}
    env |= {"KUBECONFIG": None, "HOME": str(tmp_path)}
    assert "This pod has no credentials" in error_of(cli("status", env=env), 3)
    (tmp_path / "token").write_text(kube.tokens["admin"])
    (tmp_path / "namespace").write_text(namespace)
    assert names(cli("status", "-o", "json", env=env)) == ["mine"]


def test_trouble_with_the_connection_is_one_line(kube, tmp_path):
    def error(**settings):
        file = kube.write_kubeconfig(tmp_path / "config", **settings)
        return error_of(cli("status", "--kubeconfig", file, "--request-timeout", "1s"), 3)

    assert "Connection refused" in error(server=f"https://127.0.0.1:{unused_port()}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timed out" in error(server=f"https://127.0.0.1:{silent.getsockname()[1]}")
    stranger = {"certificate-authority": str(self_signed(tmp_path)[0])}
    untrusted = kube.write_kubeconfig(tmp_path / "untrusted", **stranger)
    assert "CERTIFICATE_VERIFY_FAILED" in error_of(cli("status", "--kubeconfig", untrusted), 3)
    expired = kube.write_kubeconfig(tmp_path / "expired", token="old")
    assert "does not accept your credentials" in error_of(cli("status", "--kubeconfig", expired), 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "There is no kubeconfig"), ("", "no current context"), ("token: [secret", "not YAML"), ("a", "Cannot use")],
)
def test_a_bad_kubeconfig_is_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config").write_text(content)
    line = error_of(cli("status", "--kubeconfig", tmp_path / "config"), 3)
    assert message in line and "[secret" not in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "-n", "../x"], "is not a namespace's name"),
        (["status", "--request-timeout", "0"], "positive number of seconds"),
        (["doctor", "--etcd", "a b"], "--etcd='a b' is not valid"),
        (["scale", "run"], "--nodes"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, message, tmp_path):
    result = cli(*arguments, "--kubeconfig", tmp_path / "absent")
    assert result.exit_code == 2 and message in result.stderr
