"""What a task tells Flyte's backend. Flyte 1 and Flyte 2 read the same fields."""

from __future__ import annotations

from typing import Any

from ..config import CleanPodPolicy, Elastic, NodeRange, RunPolicy, parse_nproc
from ..system.log import logger

RESTARTS_PER_POD = 10
"""The default backoff limit. Without one, a pod that can never start is restarted forever."""


def task_type(config: Elastic) -> str:
    """One node needs no operator."""
    return "python-task" if NodeRange.parse(config.nnodes).max == 1 else "pytorch"


def custom(task_name: str, config: Elastic, pod_template: Any) -> dict[str, Any]:
    """The JSON of flyteidl's `DistributedPyTorchTrainingTask`."""
    nodes, nproc = NodeRange.parse(config.nnodes), parse_nproc(config.nproc_per_node)
    if nodes.max == 1:
        return {}
    _warn_of_endless_jobs(task_name, config, pod_template)
    restarts = config.restart_policy.name != "NEVER"
    workers = _without_defaults(replicas=nodes.max, restartPolicy=restarts and "RESTART_POLICY_ON_FAILURE")
    return {
        # Flyte reads only `common` when it is there, and old releases only the fields beside it.
        "workerReplicas": workers | {"common": workers},
        "elasticConfig": _without_defaults(
            rdzvBackend=config.rdzv_backend,
            minReplicas=nodes.min,
            maxReplicas=nodes.max,
            nprocPerNode=nproc if isinstance(nproc, int) else 1,  # It must be a number. Nodes ignore this one.
            maxRestarts=int(config.max_restarts),
        ),
        "runPolicy": _run_policy(config.run_policy or RunPolicy(), nodes),
    }


def needs_shared_memory(config: Elastic, pod_template: Any) -> bool:
    """Flyte fails a task whose template mounts /dev/shm already, and a template that is only named may."""
    primary = (each for each in _containers(pod_template) if each.name == pod_template.primary_container_name)
    paths = [mount.mount_path.rstrip("/") for container in primary for mount in container.volume_mounts or ()]
    return config.increase_shared_mem and not isinstance(pod_template, str) and "/dev/shm" not in paths


def _containers(pod_template: Any) -> list[Any]:
    return getattr(getattr(pod_template, "pod_spec", None), "containers", None) or []


def _warn_of_endless_jobs(task_name: str, config: Elastic, pod_template: Any) -> None:
    """The operator calls a job a success only when all containers of a pod have ended for good."""
    if config.restart_policy.name == "ALWAYS":
        logger.warning("%s gets RestartPolicy.FAILURE, since under ALWAYS its job could never succeed", task_name)
    if sidecars := [
        each.name for each in _containers(pod_template) if each.name != pod_template.primary_container_name
    ]:
        logger.warning(
            "the job of %s stays running for as long as its container %r does. Make that a native sidecar: move it to "
            'init_containers, with restart_policy="Always"',
            *(task_name, sidecars[0]),
        )


def _run_policy(policy: RunPolicy, nodes: NodeRange) -> dict[str, Any]:
    clean = (policy.clean_pod_policy or CleanPodPolicy.RUNNING).name
    return _without_defaults(
        cleanPodPolicy=clean != "NONE" and f"CLEANPOD_POLICY_{clean}",
        ttlSecondsAfterFinished=int(policy.ttl_seconds_after_finished or 0),
        activeDeadlineSeconds=int(policy.active_deadline_seconds or 0),
        backoffLimit=RESTARTS_PER_POD * nodes.max if policy.backoff_limit is None else int(policy.backoff_limit),
    )


def _without_defaults(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
