"""What an admin installs, applied to a real API server."""

import re
from contextlib import ExitStack

import pytest
import yaml
from kube import ROOT, Kube, add_job, error_of, replicas
from servers import Server, answers, require, unused_port, wait_for

from flytekitplugins_elastic.launcher.main import JOB_FAILED, WRONG_USAGE

JOBS = "pytorchjobs.kubeflow.org"
VERBS = ("get", "list", "watch", "create", "update", "patch", "delete", "deletecollection")
RESOURCES = (JOBS, f"{JOBS}/scale", f"{JOBS}/status", "tfjobs.kubeflow.org", "pods", "events", "pods/exec", "secrets")
ETCD = "/apis/apps/v1/namespaces/flyte-elastic/statefulsets/etcd"


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube")) as server:
        server.new_namespace("team")
        for base in sorted(ROOT.glob("plugin/*/kustomization.yaml")):
            where = ("-n", "team") if base.parent.name == "network-policy" else ()
            # Pod security reports through warnings.
            server.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", base.parent, *where)
        yield server


def rights(kube, user, namespace=""):
    return {(verb, kind) for verb in VERBS for kind in RESOURCES if kube.may(user, verb, kind, namespace)}


def policy(kube, namespace):
    (found,) = kube.request("GET", f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")["items"]
    return found["spec"]


@pytest.mark.parametrize("account", ["flyte-backend-flyte-binary", "flytepropeller"])
def test_flyte_may_manage_jobs_and_nothing_else(kube, account):
    user = f"system:serviceaccount:flyte:{account}"
    wait_for(lambda: kube.may(user, "list", JOBS), "RBAC")
    assert rights(kube, user) == {(verb, JOBS) for verb in ("get", "list", "watch", "create", "patch", "delete")}
    assert rights(kube, f"system:serviceaccount:team:{account}") == set()


def test_peoples_roles_are_just_enough_for_their_commands(kube):
    add_job(kube, "team", "run-n0-0", "run")
    for user in ("viewer", "scaler"):
        kube.kubectl("-n", "team", "create", "rolebinding", user, f"--clusterrole=flyte-elastic-{user}", "--user", user)
        wait_for(lambda user=user: kube.may(user, "list", JOBS, "team"), "RBAC")
        assert "run-n0-0" in kube.cli("status", "run", "-n", "team", "--context", user).stdout
        assert rights(kube, user, "default") == set()
    assert rights(kube, "viewer", "team") == {("list", JOBS), ("list", "pods"), ("list", "events")}
    assert rights(kube, "scaler", "team") == rights(kube, "viewer", "team") | {("patch", f"{JOBS}/scale")}
    scale = ("scale", "run", "--nodes", 3, "-n", "team", "--context")
    assert "plugin/rbac" in error_of(kube.cli(*scale, "viewer"), 4)
    assert kube.cli(*scale, "scaler").exit_code == 0
    assert replicas(kube, "team", "run-n0-0") == 3


def test_training_pods_admit_only_their_namespace(kube):
    assert policy(kube, "team") == {
        "podSelector": {"matchLabels": {"training.kubeflow.org/operator-name": "pytorchjob-controller"}},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {}}]}],
    }


def test_etcds_parts_select_its_pods(kube):
    members = kube.request("GET", ETCD)["spec"]
    labels = members["template"]["metadata"]["labels"]
    services = kube.request("GET", "/api/v1/namespaces/flyte-elastic/services")["items"]
    budget = kube.request("GET", "/apis/policy/v1/namespaces/flyte-elastic/poddisruptionbudgets/etcd")
    ingress = policy(kube, "flyte-elastic")
    assert {each["metadata"]["name"]: each["spec"]["selector"] for each in services} == {
        "etcd": labels,
        members["serviceName"]: labels,
    }
    assert budget["spec"]["selector"] == ingress["podSelector"] == {"matchLabels": labels}
    assert {rule["ports"][0]["port"]: rule["from"] for rule in ingress["ingress"]} == {
        2379: [{"namespaceSelector": {"matchLabels": {"flyte-elastic/etcd-client": "true"}}}],
        2380: [{"podSelector": {"matchLabels": labels}}],
    }


def test_etcds_flags_form_a_cluster_of_three(kube, tmp_path):
    """Real members run the StatefulSet's flags, with loopback ports in place of its pods' addresses."""
    spec = kube.request("GET", ETCD)["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    pods = [f"etcd-{number}" for number in range(spec["replicas"])]
    host = {pod: f"{pod}.{spec['serviceName']}.flyte-elastic.svc" for pod in pods}
    loopback = {f"{host[pod]}:{port}": f"127.0.0.1:{unused_port()}" for pod in pods for port in (2379, 2380)}

    def localized(flag, pod):
        flag = flag.replace("$(POD)", pod).replace("$(NAMESPACE)", "flyte-elastic").replace("0.0.0.0", host[pod])
        return re.sub(r"(?<=//)[^,]+", lambda url: loopback[url[0]], flag).replace("=/data", f"={tmp_path}/{pod}")

    with ExitStack() as stack:
        commands = {pod: [require("etcd"), *(localized(flag, pod) for flag in container["args"])] for pod in pods}
        members = [stack.enter_context(Server(commands[pod], tmp_path / f"{pod}.log")) for pod in pods]
        probes = [f"http://{loopback[f'{host[p]}:2379']}{container['readinessProbe']['httpGet']['path']}" for p in pods]
        for member, probe in zip(members, probes, strict=True):
            member.wait_until(lambda probe=probe: answers(probe))
        assert len(members) == 3
        members[0].kill()
        members[1].wait_until(lambda: answers(probes[1]))
        members[2].kill()
        members[1].wait_until(lambda: not answers(probes[1]))
        assert "unhealthy" in kube.cli("doctor", "--etcd", probes[1].removesuffix("/health")).stdout


def test_the_trainer_2_runtime_makes_a_valid_job_that_heeds_our_exit_codes(kube, tmp_path):
    """Its own CRD is not at hand, so this sends the Job that JobSet would make of it."""
    runtime = yaml.safe_load((ROOT / "plugin/trainer-2/runtime.yaml").read_text())
    (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    spec = replicated["template"]["spec"] | {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    path = "/apis/batch/v1/namespaces/team/jobs?dryRun=All&fieldValidation=Strict"
    job = kube.request("POST", path, {"metadata": {"name": "job"}, "spec": spec})
    (rule,) = (each for each in job["spec"]["podFailurePolicy"]["rules"] if each["action"] == "FailJob")
    assert rule["onExitCodes"]["values"] == [WRONG_USAGE, JOB_FAILED]
    # Once the API allows this, the runtime should ask for it: a pod on an unreachable node would then be replaced.
    eager = {"metadata": {"name": "job"}, "spec": spec | {"podReplacementPolicy": "TerminatingOrFailed"}}
    manifest = tmp_path / "job.yaml"
    manifest.write_text(yaml.safe_dump({"apiVersion": "batch/v1", "kind": "Job", **eager}))
    with pytest.raises(AssertionError, match='podReplacementPolicy.*supported values: "Failed"'):
        kube.kubectl("-n", "team", "create", "--dry-run=server", "-f", manifest)
