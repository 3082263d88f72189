"""`flyte-elastic render`, with no cluster."""

import json
import sys
import textwrap
import uuid

import pytest
import yaml
from flytekit.image_spec.default_builder import DefaultImageBuilder
from kube import cli, error_of

from flytekitplugins_elastic.cluster import manifest

HEADER = """\
from flytekit import ImageSpec, PodTemplate, Resources, task
from flytekit.extras.accelerators import A100
from kubernetes.client import *
from flytekitplugins_elastic import CleanPodPolicy, Elastic, RestartPolicy, RunPolicy
"""


@pytest.fixture
def task_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "there-is-no-cluster"))

    def write(options="task_config=Elastic(nnodes=2)", before="", name=None):
        file = tmp_path / (name or f"m{uuid.uuid4().hex}.py")
        file.write_text(f"{HEADER}{textwrap.dedent(before)}\n@task({options})\ndef train() -> None: ...\n")
        return file

    return write


def render(file, *options, warning=None):
    result = cli("render", file, "train", "--image", "train:1", *options)
    assert result.exit_code == 0, result.stderr
    assert warning in result.stderr if warning else not result.stderr
    return yaml.safe_load(result.stdout)


def worker(job):
    return job["spec"]["pytorchReplicaSpecs"]["Worker"]


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def test_policies_reach_the_job(task_file):
    policy = "RunPolicy(CleanPodPolicy.ALL, ttl_seconds_after_finished=60, active_deadline_seconds=90, backoff_limit=7)"
    config = f'Elastic("2:4", 8, max_restarts=3, run_policy={policy}, restart_policy=RestartPolicy.NEVER)'
    job = render(task_file(f"task_config={config}"))
    assert job["spec"]["elasticPolicy"] == {
        "minReplicas": 2,
        "maxReplicas": 4,
        "nProcPerNode": 8,
        "maxRestarts": 3,
        "rdzvBackend": "c10d",
    }
    assert job["spec"]["runPolicy"] == {
        "cleanPodPolicy": "All",
        "backoffLimit": 7,
        "activeDeadlineSeconds": 90,
        "ttlSecondsAfterFinished": 60,
    }
    assert list(job["spec"]["pytorchReplicaSpecs"]) == ["Worker"]
    assert (worker(job)["replicas"], worker(job)["restartPolicy"]) == (4, "Never")


def test_a_backoff_limit_of_zero_is_dropped_as_flyte_does(task_file):
    job = render(task_file("task_config=Elastic(2, run_policy=RunPolicy(backoff_limit=0))"))
    assert job["spec"]["runPolicy"] == {"cleanPodPolicy": "Running"}


def test_the_container_has_image_command_resources_and_environment(task_file):
    text = "{a: b}\n--- $(HOME) 'x"
    resources = 'requests=Resources(cpu="2", mem="1Gi", gpu="8"), limits=Resources(mem="2Gi", ephemeral_storage="9Gi")'
    file = task_file(f'task_config=Elastic(2), {resources}, environment={{"NOTE": {text!r}}}')
    job = render(file, "-p", "vision", "-d", "staging", "--name", "run")
    (container,) = worker(job)["template"]["spec"]["containers"]
    assert (container["name"], container["image"]) == ("pytorch", "train:1")
    assert container["args"][0] == "pyflyte-fast-execute" and "{{.input}}" in container["args"]
    assert container["args"][-4:] == ["task-module", file.stem, "task-name", "train"]
    both = {"cpu": "2", "nvidia.com/gpu": "8", "ephemeral-storage": "9Gi"}
    assert container["resources"] == {"requests": both | {"memory": "1Gi"}, "limits": both | {"memory": "2Gi"}}
    env = variables(container)
    assert (env["NOTE"], env["FLYTE_INTERNAL_EXECUTION_ID"], env["FLYTE_ATTEMPT_NUMBER"]) == (text, "run", "0")
    assert env["_F_WN"] == {"fieldRef": {"fieldPath": "metadata.name"}}
    assert job["metadata"]["namespace"] == "vision-staging"
    assert worker(job)["restartPolicy"] == "OnFailure"


def test_options_choose_format_namespace_and_command(task_file):
    result = cli("-n", "team", "render", task_file(), "train", "-o", "json", "--code-in-image")
    job = json.loads(result.stdout)
    assert job["metadata"]["namespace"] == "team"
    assert manifest.primary_container(job)["args"][0] == "pyflyte-execute"
    assert "default image lacks torch" in result.stderr


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("Elastic(2)", ["0"]),
        ('Elastic(2), shared_memory="8Gi"', ["8Gi"]),
        ("Elastic(2, increase_shared_mem=False)", []),
    ],
)
def test_shared_memory(task_file, options, sizes):
    pod = worker(render(task_file(f"task_config={options}")))["template"]["spec"]
    assert [v["emptyDir"] for v in pod.get("volumes", ())] == [{"medium": "Memory", "sizeLimit": s} for s in sizes]
    assert [m["mountPath"] for m in pod["containers"][0].get("volumeMounts", ())] == ["/dev/shm"] * len(sizes)


def test_a_pod_template_keeps_its_parts_and_its_primary_is_renamed(task_file):
    template = """
        sidecar = V1Container(name="metrics", image="metrics:1", ports=[V1ContainerPort(container_port=9100)])
        spec = V1PodSpec(containers=[V1Container(name="main"), sidecar], scheduler_name="volcano")
        template = PodTemplate(spec, "main", labels={"team": "a"}, annotations={"note": "b"})
    """
    options = (
        'task_config=Elastic(2), pod_template=template, limits=Resources(gpu="2"), accelerator=A100.partition_1g_5gb'
    )
    pod = worker(render(task_file(options, template), warning="Make that a native sidecar"))["template"]
    primary, sidecar = pod["spec"]["containers"]
    assert (primary["name"], primary["image"], primary["args"][0]) == ("pytorch", "train:1", "pyflyte-fast-execute")
    assert primary["resources"] == {"requests": {"nvidia.com/gpu": "2"}, "limits": {"nvidia.com/gpu": "2"}}
    assert primary["volumeMounts"][0]["mountPath"] == "/dev/shm" and "volumeMounts" not in sidecar
    assert repr(sidecar["ports"]) == "[{'containerPort': 9100}]"
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["annotations"]["note"]) == ("a", "b")
    assert pod["spec"]["schedulerName"] == "volcano"
    wanted = {manifest.DEVICE_LABEL: "nvidia-tesla-a100", manifest.PARTITION_LABEL: "1g.5gb"}
    (term,) = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert {each["key"]: each["values"][0] for each in term["matchExpressions"]} == wanted
    assert {each["key"]: each["value"] for each in pod["spec"]["tolerations"]} == wanted


def test_shared_memory_is_not_mounted_twice(task_file):
    template = """
        main = V1Container(name="primary", volume_mounts=[V1VolumeMount(name="own", mount_path="/dev/shm")])
        template = PodTemplate(V1PodSpec(containers=[main], volumes=[V1Volume(name="own")]))
    """
    job = render(task_file("task_config=Elastic(2), pod_template=template", template))
    assert worker(job)["template"]["spec"]["volumes"] == [{"name": "own"}]
    both = task_file("task_config=Elastic(2), pod_template=template, shared_memory=True", template)
    assert "remove that volume" in error_of(cli("render", both, "train"), 1)


def test_an_image_spec_is_named_but_not_built(task_file, monkeypatch):
    monkeypatch.setattr(DefaultImageBuilder, "should_build", lambda *_: pytest.fail("it went to build the image"))
    job = render(task_file('task_config=Elastic(2), container_image=ImageSpec("own", registry="localhost:1")'))
    assert manifest.primary_container(job)["image"].startswith("localhost:1/own:")


def test_a_file_in_a_package_may_print_and_import_its_neighbours(task_file, tmp_path):
    package = f"p{uuid.uuid4().hex}"
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("NODES = 3")
    file = task_file("task_config=Elastic(NODES)", "from . import NODES\nprint('hello')", f"{package}/wf.py")
    path = list(sys.path)
    result = cli("render", file, "train", "-i", "train:1")
    job = yaml.safe_load(result.stdout)
    assert (worker(job)["replicas"], result.stderr, sys.path) == (3, "hello\n", path)
    assert f"{package}.wf" in manifest.primary_container(job)["args"]


@pytest.mark.parametrize(
    ("file", "arguments", "message"),
    [
        ({"options": "task_config=Elastic()"}, ["train"], "runs on one node, so Flyte makes a plain pod of it"),
        ({}, ["trian"], "has no Elastic task named 'trian': use train."),
        ({"options": ""}, ["train"], "give a task a task_config=Elastic(...)"),
        ({"options": "task_config=Elastic('4:2')"}, ["train"], "line 6: ValueError: nnodes='4:2' is not valid"),
        ({"before": "raise SystemExit('a\\nb')"}, ["train"], "line 5: SystemExit: a b"),
        ({"name": "json.py"}, ["train"], "Another module is already named 'json'"),
        ({"name": "wf.txt"}, ["train"], "is not a Python file"),
        ({}, ["train", "--name", "1_Run"], "the name '1_Run' must start with a letter"),
        ({}, ["train", "-i", "a:1", "-i", "b:1"], "flytekit cannot serialize"),
    ],
)
def test_bad_input_gets_one_line(task_file, file, arguments, message):
    assert message in error_of(cli("render", task_file(**file), *arguments), 1)


def test_a_sidecar_that_has_the_primary_containers_name(task_file):
    before = "from flytekit import PodTemplate; from kubernetes.client import V1Container, V1PodSpec"
    template = "PodTemplate(pod_spec=V1PodSpec(containers=[V1Container(name='pytorch', image='a:1')]))"
    file = task_file(before=before, options=f"task_config=Elastic(2), pod_template={template}")
    result = cli("render", file, "train")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "give the sidecar of that name another" in result.stderr.splitlines()[-1]
