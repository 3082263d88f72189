"""The PyTorchJob that Flyte's backend (1.16) makes of a task template.

Left out is what only the backend's settings decide: default resources and limits, tolerations,
the PodTemplate that `pod_template_name` names, and secrets.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from flyteidl.core.tasks_pb2 import GPUAccelerator, Resources, SharedMemory, TaskTemplate
from flyteidl.plugins.kubeflow import common_pb2, pytorch_pb2
from google.protobuf.json_format import MessageToDict, ParseDict

from .errors import InvalidTaskError

Json = dict[str, Any]

CONTAINER = "pytorch"
ROLE = "Worker"
GPU = "nvidia.com/gpu"
# The defaults of Flyte's gpu-device-node-label and gpu-partition-size-node-label.
DEVICE_LABEL = "k8s.amazonaws.com/accelerator"
PARTITION_LABEL = "k8s.amazonaws.com/gpu-partition-size"

_RESOURCES = {
    Resources.CPU: "cpu",
    Resources.MEMORY: "memory",
    Resources.GPU: GPU,
    Resources.EPHEMERAL_STORAGE: "ephemeral-storage",
}
_RESTART_POLICIES = {
    common_pb2.RESTART_POLICY_NEVER: "Never",
    common_pb2.RESTART_POLICY_ON_FAILURE: "OnFailure",
    common_pb2.RESTART_POLICY_ALWAYS: "Always",
}
_CLEAN_POD_POLICIES = {
    common_pb2.CLEANPOD_POLICY_NONE: "None",
    common_pb2.CLEANPOD_POLICY_RUNNING: "Running",
    common_pb2.CLEANPOD_POLICY_ALL: "All",
}


@dataclass(frozen=True)
class Execution:
    """The run that a job belongs to."""

    name: str
    project: str
    domain: str
    attempt: int = 0


def pytorch_job(template: TaskTemplate, name: str, namespace: str, execution: Execution | None = None) -> Json:
    """Placeholders such as `{{.input}}` stay in the arguments. The default execution has the job's name."""
    if template.type != "pytorch":
        raise InvalidTaskError(
            f"{template.id.name} runs on one node, so Flyte makes a plain pod of it and no PyTorchJob. "
            "Only a task whose nnodes allows 2 or more needs the operator."
        )
    execution = execution or Execution(name, template.id.project, template.id.domain)
    task = ParseDict(MessageToDict(template.custom), pytorch_pb2.DistributedPyTorchTrainingTask())
    workers = task.worker_replicas.common if task.worker_replicas.HasField("common") else task.worker_replicas
    labels = {"execution-id": execution.name, "project": execution.project, "domain": execution.domain}
    elastic = task.elastic_config
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "spec": {
            "elasticPolicy": {
                "minReplicas": elastic.min_replicas,
                "maxReplicas": elastic.max_replicas,
                "nProcPerNode": elastic.nproc_per_node,
                "maxRestarts": elastic.max_restarts,
                "rdzvBackend": elastic.rdzv_backend,
            },
            "runPolicy": _run_policy(task.run_policy) if task.HasField("run_policy") else {},
            "pytorchReplicaSpecs": {
                ROLE: {
                    "replicas": workers.replicas,
                    "restartPolicy": _RESTART_POLICIES[workers.restart_policy],
                    "template": _pod(template, execution, labels),
                }
            },
        },
    }


def primary_container(job: Json) -> Json:
    containers: list[Json] = job["spec"]["pytorchReplicaSpecs"][ROLE]["template"]["spec"]["containers"]
    return next(container for container in containers if container["name"] == CONTAINER)


def problems(job: Json) -> list[str]:
    """What the CRD's schema lets through, and the operator then refuses or cannot run."""
    found = []
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name := job["metadata"]["name"]):
        found.append(f"the name {name!r} must start with a letter and have at most 63 of a-z, 0-9 and '-'")
    containers = job["spec"]["pytorchReplicaSpecs"][ROLE]["template"]["spec"]["containers"]
    if [container["name"] for container in containers].count(CONTAINER) > 1:
        found.append(f"Flyte names the primary container {CONTAINER!r}, so give the sidecar of that name another")
    return found


def _run_policy(policy: common_pb2.RunPolicy) -> Json:
    limits = {
        "backoffLimit": policy.backoff_limit,
        "activeDeadlineSeconds": policy.active_deadline_seconds,
        "ttlSecondsAfterFinished": policy.ttl_seconds_after_finished,
    }
    return {"cleanPodPolicy": _CLEAN_POD_POLICIES[policy.clean_pod_policy]} | _without_empty(limits)


def _pod(template: TaskTemplate, execution: Execution, labels: dict[str, str]) -> Json:
    spec, primary = _pod_spec(template)
    spec.setdefault("restartPolicy", "Never")  # The operator replaces it with the replica's.
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        container["env"] = [*container.get("env", ()), *_execution_variables(template, execution)]
    # Flyte gives this to the first container, whether or not that is the primary.
    spec["containers"][0]["env"].append({"name": "_F_WN", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})
    primary["name"] = CONTAINER
    primary["resources"] = _completed(primary.get("resources", {}))
    extended = template.extended_resources
    if extended.HasField("gpu_accelerator"):
        _select_gpu_nodes(spec, extended.gpu_accelerator)
    if extended.HasField("shared_memory"):
        _mount_shared_memory(spec, primary, extended.shared_memory)
    own = template.k8s_pod.metadata
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", **own.annotations}
    return {"metadata": {"labels": {**own.labels, **labels}, "annotations": annotations}, "spec": spec}


def _pod_spec(template: TaskTemplate) -> tuple[Json, Json]:
    """The pod, and its primary container."""
    if template.HasField("k8s_pod"):
        spec, name = _with_integers(MessageToDict(template.k8s_pod.pod_spec)), template.config["primary_container_name"]
        for container in spec.get("containers", ()):
            if container["name"] == name:
                return spec, container
        raise InvalidTaskError(f"The pod template of {template.id.name} has no container named {name!r}: add one.")
    given = template.container
    container = {
        "name": CONTAINER,
        "image": given.image,
        "command": list(given.command),
        "args": list(given.args),
        "env": [{"name": pair.key, "value": pair.value} for pair in given.env],
        "resources": {
            side: {_RESOURCES[e.name]: e.value for e in entries if e.name in _RESOURCES and e.value != "0"}
            for side, entries in (("requests", given.resources.requests), ("limits", given.resources.limits))
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    primary = _without_empty(container)
    return {"containers": [primary]}, primary


def _execution_variables(template: TaskTemplate, execution: Execution) -> list[Json]:
    variables = {
        "FLYTE_INTERNAL_EXECUTION_ID": execution.name,
        "FLYTE_INTERNAL_EXECUTION_PROJECT": execution.project,
        "FLYTE_INTERNAL_EXECUTION_DOMAIN": execution.domain,
        "FLYTE_ATTEMPT_NUMBER": str(execution.attempt),
        "FLYTE_INTERNAL_TASK_PROJECT": template.id.project,
        "FLYTE_INTERNAL_TASK_DOMAIN": template.id.domain,
        "FLYTE_INTERNAL_TASK_NAME": template.id.name,
        "FLYTE_INTERNAL_TASK_VERSION": template.id.version,
    }
    return [{"name": name, "value": value} for name, value in variables.items()]


def _completed(resources: Json) -> Json:
    """For the resources that Flyte knows, a request stands in for a missing limit, and the other way round."""
    requests, limits = (
        {GPU if name == "gpu" else name: amount for name, amount in resources.get(side, {}).items()}
        for side in ("requests", "limits")
    )
    for name in _RESOURCES.values():
        if amount := requests.get(name) or limits.get(name):
            requests.setdefault(name, amount)
            limits.setdefault(name, amount)
    return _without_empty({**resources, "requests": requests, "limits": limits})


def _select_gpu_nodes(spec: Json, accelerator: GPUAccelerator) -> None:
    if not any(GPU in container.get("resources", {}).get("limits", {}) for container in spec["containers"]):
        return
    wanted = _without_empty({DEVICE_LABEL: accelerator.device, PARTITION_LABEL: accelerator.partition_size})
    expressions = [{"key": key, "operator": "In", "values": [value]} for key, value in wanted.items()]
    if accelerator.unpartitioned:
        expressions.append({"key": PARTITION_LABEL, "operator": "DoesNotExist"})
    for key, value in wanted.items():
        toleration = {"key": key, "operator": "Equal", "value": value, "effect": "NoSchedule"}
        spec.setdefault("tolerations", []).append(toleration)
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    required["nodeSelectorTerms"] = [
        term | {"matchExpressions": [*term.get("matchExpressions", ()), *expressions]}
        for term in required.get("nodeSelectorTerms") or [{}]
    ]


def _mount_shared_memory(spec: Json, container: Json, memory: SharedMemory) -> None:
    volumes, mounts = spec.setdefault("volumes", []), container.setdefault("volumeMounts", [])
    if any(
        each["name"] == memory.mount_name or each.get("mountPath") == memory.mount_path for each in volumes + mounts
    ):
        raise InvalidTaskError(
            f"Flyte cannot add shared memory to a pod template that mounts {memory.mount_path} or has a volume named "
            f"{memory.mount_name!r}: remove that volume, or the task's shared_memory."
        )
    # Kubernetes reads a size of 0 as the pod's memory limit.
    volumes.append({"name": memory.mount_name, "emptyDir": {"medium": "Memory", "sizeLimit": memory.size_limit or "0"}})
    mounts.append({"name": memory.mount_name, "mountPath": memory.mount_path})


def _with_integers(value: Any) -> Any:
    """A protobuf Struct holds every number as a float."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
