"""What a task tells Flyte's backend."""

from __future__ import annotations

from typing import Any

from flyteidl.plugins.kubeflow import common_pb2, pytorch_pb2
from flytekit import PodTemplate
from google.protobuf.json_format import MessageToDict

from ..config import CleanPodPolicy, Elastic, NodeRange, RestartPolicy, RunPolicy, parse_nproc

RESTARTS_PER_POD = 10
"""The default backoff limit. Without one, a pod that can never start is restarted forever."""


def task_type(config: Elastic) -> str:
    """One node needs no operator."""
    return "python-task" if NodeRange.parse(config.nnodes).max == 1 else "pytorch"


def custom(config: Elastic) -> dict[str, Any]:
    nodes, nproc = NodeRange.parse(config.nnodes), parse_nproc(config.nproc_per_node)
    if nodes.max == 1:
        return {}
    restart_policy: Any = RestartPolicy[config.restart_policy.name].value
    job = pytorch_pb2.DistributedPyTorchTrainingTask(
        worker_replicas=pytorch_pb2.DistributedPyTorchTrainingReplicaSpec(
            replicas=nodes.max,
            restart_policy=restart_policy,
            # Flyte reads only `common` when it is there, and old releases only the fields above.
            common={"replicas": nodes.max, "restart_policy": restart_policy},
        ),
        elastic_config=pytorch_pb2.ElasticConfig(
            rdzv_backend=config.rdzv_backend,
            min_replicas=nodes.min,
            max_replicas=nodes.max,
            nproc_per_node=nproc if isinstance(nproc, int) else 1,  # It must be a number. Nodes ignore this one.
            max_restarts=int(config.max_restarts),
        ),
        run_policy=_run_policy(config.run_policy or RunPolicy(), nodes),
    )
    return dict(MessageToDict(job))


def mounts_shared_memory(template: PodTemplate | None) -> bool:
    containers = (template.pod_spec.containers or []) if template and template.pod_spec else []
    return any(
        mount.mount_path.rstrip("/") == "/dev/shm"
        for container in containers
        if template and container.name == template.primary_container_name
        for mount in container.volume_mounts or []
    )


def _run_policy(policy: RunPolicy, nodes: NodeRange) -> common_pb2.RunPolicy:
    clean: Any = CleanPodPolicy[policy.clean_pod_policy.name].value if policy.clean_pod_policy is not None else None
    return common_pb2.RunPolicy(
        clean_pod_policy=clean,
        ttl_seconds_after_finished=policy.ttl_seconds_after_finished,
        active_deadline_seconds=policy.active_deadline_seconds,
        backoff_limit=RESTARTS_PER_POD * nodes.max if policy.backoff_limit is None else policy.backoff_limit,
    )
