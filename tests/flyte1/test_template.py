import copy
import hashlib
import os
from collections import OrderedDict
from dataclasses import dataclass, replace

import programs
import pytest
import specs
from flytekit import PodTemplate, conditional, dynamic, map_task, task, workflow
from flytekitplugins import kfpytorch
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1Container, V1PodSpec, V1VolumeMount
from specs import serialize
from testbed import can_succeed, manifest_of

from flytekitplugins_elastic import CleanPodPolicy, Elastic, RestartPolicy, RunPolicy
from flytekitplugins_elastic.flyte1 import overrides


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"])


def template_of(config, **options):
    return serialize(task(world_size, task_config=config, **options))


# Python never prints a ResourceWarning by default, and an earlier test's garbage can raise one at any time.
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("nnodes", [1, "1", "1:1"])
def test_one_node_is_a_plain_task(nnodes):
    template = template_of(Elastic(nnodes=nnodes, nproc_per_node=4))
    assert (template.type, dict(template.custom)) == ("python-task", {})


@pytest.mark.filterwarnings("ignore:Configuring shared memory")
@pytest.mark.parametrize("nnodes", [2, "2:4", "1:3"])
def test_many_nodes_serialize_as_the_incumbents_do(nnodes):
    policy = kfpytorch.RunPolicy(kfpytorch.CleanPodPolicy.ALL, 60, 3600, 7)
    arguments = (nnodes, 8, "spawn", 5, 3, {}, True, policy)
    ours, theirs = template_of(Elastic(*arguments)), template_of(kfpytorch.Elastic(*arguments))
    assert (ours.type, ours.task_type_version) == (theirs.type, theirs.task_type_version) == ("pytorch", 1)
    expected = MessageToDict(theirs.custom)
    replicas = expected["workerReplicas"] | {"restartPolicy": "RESTART_POLICY_ON_FAILURE"}
    assert MessageToDict(ours.custom) == expected | {"workerReplicas": replicas | {"common": replicas}}


def test_policies_reach_the_template():
    assert template_of(Elastic(nnodes="2:4")).custom["runPolicy"]["backoffLimit"] == 40
    assert dict(template_of(Elastic(2)).custom["runPolicy"]) == {
        "cleanPodPolicy": "CLEANPOD_POLICY_RUNNING",
        "backoffLimit": 20,
    }
    custom = template_of(
        Elastic(2, restart_policy=RestartPolicy.NEVER, run_policy=RunPolicy(CleanPodPolicy.NONE))
    ).custom
    assert ("restartPolicy" in custom["workerReplicas"], dict(custom["runPolicy"])) == (False, {"backoffLimit": 20})


def test_a_job_that_could_never_succeed_gets_a_warning(capsys):
    assert can_succeed(manifest_of(template_of(Elastic(2, restart_policy=RestartPolicy.ALWAYS)), "job"))
    assert "gets RestartPolicy.FAILURE, since under ALWAYS" in capsys.readouterr().err
    proxy, primary = V1Container(name="proxy", image="p"), V1Container(name="primary")
    ordinary = PodTemplate(pod_spec=V1PodSpec(containers=[proxy, primary]))
    assert not can_succeed(manifest_of(template_of(Elastic(2), pod_template=ordinary), "job"))
    assert "'proxy' does. Make that a native sidecar" in capsys.readouterr().err
    native = PodTemplate(pod_spec=V1PodSpec(containers=[primary], init_containers=[proxy]))
    assert can_succeed(manifest_of(template_of(Elastic(2), pod_template=native), "job"))
    template_of(Elastic(1), pod_template=ordinary)
    assert capsys.readouterr().err == ""


def test_a_named_pod_template_may_mount_shared_memory():
    mounts = {"named": ["/dev/shm"], "": ["/dev/shm"]}
    assert manifest_of(template_of(Elastic(2), pod_template_name="named"), "job", mounts=mounts)
    assert manifest_of(template_of(Elastic(2, increase_shared_mem=False)), "job", mounts=mounts)
    with pytest.raises(ValueError, match="already mounted"):  # The default one, which `doctor` finds.
        manifest_of(template_of(Elastic(2)), "job", mounts=mounts)


def test_shared_memory_leaves_a_pod_template_alone():
    shared = PodTemplate(
        pod_spec=V1PodSpec(containers=[V1Container(name="sidecar", image="s"), V1Container(name="primary")])
    )
    before = copy.deepcopy(shared)
    assert template_of(Elastic(2), pod_template=shared).extended_resources.shared_memory.mount_path == "/dev/shm"
    assert shared == before


def test_the_users_own_shared_memory_wins():
    mount = V1VolumeMount(name="mine", mount_path="/dev/shm")
    mounted = PodTemplate(pod_spec=V1PodSpec(containers=[V1Container(name="primary", volume_mounts=[mount])]))
    assert not template_of(Elastic(), pod_template=mounted).HasField("extended_resources")
    assert not template_of(Elastic(increase_shared_mem=False)).HasField("extended_resources")
    assert template_of(Elastic(), shared_memory="2Gi").extended_resources.shared_memory.size_limit == "2Gi"


def test_a_subclass_is_still_elastic():
    @dataclass
    class Team(Elastic):
        nproc_per_node: int = 2

    assert task(world_size, task_config=Team())() == 2


@pytest.mark.cold
def test_it_serializes_without_torch(tmp_path):
    source = """
        from specs import serialize

        @task(task_config=Elastic(nnodes=2, nproc_per_node="gpu"))
        def train() -> None: ...

        print(serialize(train).type)
    """
    script = programs.write(tmp_path / "wf.py", source, "import sys; sys.modules['torch'] = None" + programs.HEADER)
    assert programs.run(script, env={"PYTHONPATH": os.path.dirname(specs.__file__)}) == "pytorch\n"


size = task(world_size, task_config=Elastic(nproc_per_node=2))


@workflow
def overridden(large: bool = True) -> tuple[int, int, list[int], int]:
    first = size().with_overrides(task_config=Elastic(nproc_per_node=3))
    branch = conditional("c").if_(large.is_true()).then(size()).else_().then(size())
    loop = [size().with_overrides(task_config=Elastic(nnodes=n, nproc_per_node=2), retries=n) for n in (1, 2)]
    return first, branch, loop, size()


@pytest.mark.long
def test_an_override_applies_to_its_node_alone_locally():
    assert overridden() == overridden(large=False) == (3, 2, [2, 4], 2)
    assert size() == 2


def test_an_override_applies_to_its_node_alone_in_the_spec():
    entities = OrderedDict()
    nodes = [node for node in serialize(overridden, entities).nodes if node.HasField("task_node")]
    tasks = {spec.template.id.name: spec.template for spec in entities.values() if hasattr(spec, "docs")}
    templates = [tasks[node.task_node.reference_id.name] for node in nodes]
    assert [template.type for template in templates] == ["python-task", "python-task", "pytorch", "python-task"]
    sent = [template.container.env.get(overrides.CONFIG_VARIABLE) for template in templates]
    assert [text and overrides.decode(text).nproc_per_node for text in sent] == [3, 2, 2, None]
    assert nodes[2].metadata.retries.retries == 2


def test_a_copy_is_named_from_the_options_that_differ_from_their_defaults():
    policy = RunPolicy(clean_pod_policy=CleanPodPolicy.NONE, backoff_limit=0)
    config = Elastic(nnodes=2, max_restarts=0, preload=[], restart_policy=RestartPolicy.NEVER, run_policy=policy)
    text = '{"nnodes": 2, "restart_policy": "NEVER", "run_policy": {"backoff_limit": 0, "clean_pod_policy": "NONE"}}'
    assert size.with_config(config).name == f"{size.name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    for each in (replace(config, preload=()), Elastic(), Elastic(run_policy=RunPolicy())):
        assert overrides.decode(size.with_config(each).environment[overrides.CONFIG_VARIABLE]) == each


def test_an_override_that_cannot_work_is_refused():
    @dynamic
    def inner() -> int:
        return size().with_overrides(task_config=Elastic(nproc_per_node=3))

    with pytest.raises(ValueError, match=r"with_overrides.*with_config"):
        inner()

    @task(task_config=Elastic())
    def double(x: int) -> int:
        return 2 * x

    @workflow
    def mapped() -> list[int]:
        return map_task(double)(x=[1]).with_overrides(task_config=Elastic(nproc_per_node=3))

    with pytest.raises(ValueError, match=r"with_overrides.*define a second task"):
        mapped()
