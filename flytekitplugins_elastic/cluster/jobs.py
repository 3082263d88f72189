"""Looks at PyTorchJobs on a cluster, validates new ones and resizes running ones."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from .api import EVENTS, PODS, PYTORCH_JOBS, Api, Json
from .errors import (
    ClusterError,
    ConflictError,
    ForbiddenError,
    InvalidTaskError,
    NoCrdError,
    NotFoundError,
    RejectedError,
)
from .pods import IMAGE_TROUBLE, PodStatus, deleted_pods, pod_status

_JOB_LABEL = "training.kubeflow.org/job-name"
_OPERATOR_PODS = "training.kubeflow.org/operator-name=pytorchjob-controller"
_ENDED = ("Succeeded", "Failed")


@dataclass(frozen=True)
class JobStatus:
    namespace: str
    name: str
    execution: str | None
    state: str
    detail: str
    min_nodes: int
    max_nodes: int
    nodes: int
    """How many pods the job asks for now."""
    running: int
    restarts: int
    backoff_limit: int | None
    pods: list[PodStatus]


def validate(api: Api, job: Json) -> None:
    """A strict dry run: the server checks the job and stores nothing."""
    path = PYTORCH_JOBS.path(job["metadata"]["namespace"])
    try:
        with _crd_required(api), suppress(ConflictError):  # A taken name is noticed only after validation.
            api.create(path, job, dryRun="All", fieldValidation="Strict")
    except NotFoundError as error:
        raise NotFoundError(f"{error}: pass -n with the namespace that your tasks run in.") from error
    except RejectedError as error:
        raise InvalidTaskError(f"The cluster refuses this job: {error}") from error


def status(api: Api, namespace: str | None, execution: str | None) -> list[JobStatus]:
    jobs = _find(api, namespace, execution)
    if not jobs:
        return []
    names = ",".join(job["metadata"]["name"] for job in jobs)
    selector = f"{_OPERATOR_PODS},{_JOB_LABEL} in ({names})" if execution else _OPERATOR_PODS
    pods = defaultdict(list)
    for pod in api.items(PODS.path(namespace), labelSelector=selector):
        pods[pod["metadata"]["namespace"], pod["metadata"]["labels"].get(_JOB_LABEL)].append(pod_status(pod))
    return [_examine(api, job, pods[job["metadata"]["namespace"], job["metadata"]["name"]]) for job in jobs]


def scale(api: Api, namespace: str, execution: str, nodes: int) -> JobStatus:
    """Gives the job as it was before."""
    jobs = [_job_status(job, []) for job in _find(api, namespace, execution)]
    live = [job for job in jobs if job.state not in _ENDED]
    if not live:
        ends = ", ".join(f"{job.name} {job.state.lower()}" for job in jobs)
        raise ClusterError(f"Only a running job can be scaled, and {ends}.")
    if len(live) > 1:
        raise ClusterError(f"{execution} has several running jobs: name one of {', '.join(job.name for job in live)}.")
    job = live[0]
    if job.min_nodes == job.max_nodes != nodes:
        raise ClusterError(
            f'{job.name} has a fixed size of {job.max_nodes}: to scale a task, give it nnodes="min:max".'
        )
    if not job.min_nodes <= nodes <= job.max_nodes:
        raise ClusterError(
            f"{job.name} runs on {job.min_nodes} to {job.max_nodes} nodes, so --nodes cannot be {nodes}."
        )
    if nodes != job.nodes:
        api.patch(PYTORCH_JOBS.path(namespace, job.name) + "/scale", {"spec": {"replicas": nodes}})
    return job


def has_crd(api: Api) -> bool:
    """Asks discovery, which every user may read."""
    try:
        return any(each["name"] == PYTORCH_JOBS.plural for each in api.get(PYTORCH_JOBS.prefix)["resources"])
    except NotFoundError:
        return False


@contextmanager
def _crd_required(api: Api) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        if has_crd(api):
            raise
        raise NoCrdError("This cluster has no PyTorchJob CRD: `flyte-elastic doctor` says what to install.") from error


def _find(api: Api, namespace: str | None, execution: str | None) -> list[Json]:
    """The jobs of an execution, or else the job of that name."""
    path = PYTORCH_JOBS.path(namespace)
    with _crd_required(api):
        if execution is None:
            return list(api.items(path))
        # Anything else would be read as part of the selector.
        if re.fullmatch(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", execution, re.ASCII):
            for selector in (
                {"labelSelector": f"execution-id={execution}"},
                {"fieldSelector": f"metadata.name={execution}"},
            ):
                if jobs := list(api.items(path, **selector)):
                    return jobs
    where = f"namespace {namespace}" if namespace else "any namespace"
    raise NotFoundError(
        f"No PyTorchJob in {where} has the execution or name {execution!r}: `flyte-elastic status -A` lists them all."
    )


def _job_status(job: Json, pods: list[PodStatus]) -> JobStatus:
    metadata, spec = job["metadata"], job.get("spec", {})
    nodes = sum(role.get("replicas", 1) for role in spec.get("pytorchReplicaSpecs", {}).values())
    elastic = spec.get("elasticPolicy", {})
    holding = [each for each in job.get("status", {}).get("conditions", ()) if each["status"] == "True"]
    unseen = {"type": "New", "message": "The operator has not seen it yet."}
    condition = next((each for each in holding if each["type"] in _ENDED), holding[-1] if holding else unseen)
    return JobStatus(
        namespace=metadata["namespace"],
        name=metadata["name"],
        execution=metadata.get("labels", {}).get("execution-id"),
        state=condition["type"],
        detail=condition.get("message", ""),
        min_nodes=elastic.get("minReplicas", elastic.get("maxReplicas", nodes)),
        max_nodes=elastic.get("maxReplicas", elastic.get("minReplicas", nodes)),
        nodes=nodes,
        running=sum(pod.state == "Running" for pod in pods),
        restarts=sum(pod.restarts for pod in pods),
        backoff_limit=spec.get("runPolicy", {}).get("backoffLimit"),
        pods=sorted(pods, key=lambda pod: (len(pod.name), pod.name)),  # worker-10 comes after worker-9.
    )


def _examine(api: Api, job: Json, pods: list[PodStatus]) -> JobStatus:
    """Flyte never looks at pods, so this is where a user learns what they have been through."""
    found = _job_status(job, pods)
    if found.state == "Failed":
        return _post_mortem(api, job, pods)
    if found.state not in _ENDED and (stuck := next((pod for pod in found.pods if pod.state in IMAGE_TROUBLE), None)):
        fix = "check the image's name and its pull secret"
        return replace(found, detail=f"{stuck.name} cannot pull its image, and Flyte waits with no error: {fix}.")
    return found


def _post_mortem(api: Api, job: Json, pods: list[PodStatus]) -> JobStatus:
    """The operator has most likely deleted the pods."""
    name, path = job["metadata"]["name"], EVENTS.path(job["metadata"]["namespace"])
    try:
        selectors = "reason=Started", f"involvedObject.name={name}"
        deleted = deleted_pods(name, (event for each in selectors for event in api.items(path, fieldSelector=each)))
        note = "" if deleted or pods else "Its pods and their events are gone: read the logs that they stored."
    except ForbiddenError:
        deleted, note = [], "You may not list events, which tell of its deleted pods."
    found = _job_status(job, list({pod.name: pod for pod in (*deleted, *pods)}.values()))
    if (worst := max(found.pods, key=lambda pod: pod.restarts, default=None)) and worst.restarts:
        note = f"{worst.name} died most often: {worst.restarts} time{'s' * (worst.restarts > 1)}."
    return replace(found, detail=f"{found.detail.rstrip('.')}. {note}") if note else found
