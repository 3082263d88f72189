"""Checks that a cluster can run multi-node tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ..config import Endpoint
from . import etcd_health
from .api import ACCESS_REVIEWS, POD_TEMPLATES, PYTORCH_JOBS, Api, Json
from .errors import ClusterError, ForbiddenError, NotFoundError
from .installation import Flyte, find_flytes, find_operators, full_name
from .jobs import has_crd

INSTALL_OPERATOR = (
    'kubectl apply --server-side -k "github.com/kubeflow/trainer.git/manifests/overlays/standalone?ref=v1.9.4"'
)
_ON_CLUSTER = ("crd", "operator", "plugin", "rbac", "template")
_READ_VERBS, _WRITE_VERBS = ("get", "list", "watch"), ("create", "patch", "delete")


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "failed", "unknown"]
    detail: str
    fix: str = ""


def examine_cluster(
    connect: Callable[[], Api], namespace: str | None, flyte_namespace: str | None
) -> Iterator[Finding]:
    """`namespace` is where tasks run. None stands for all."""
    try:
        api = connect()
        yield _reachable(api)
    except ClusterError as error:
        yield Finding(
            "cluster", "failed", str(error), "Use the kubeconfig and context with which `kubectl version` works."
        )
        yield from (Finding(check, "unknown", "It needs the cluster.") for check in _ON_CLUSTER)
        return
    yield _attempt("crd", partial(_crd, api))
    yield _attempt("operator", partial(_operator, api))
    try:
        flytes = find_flytes(api, flyte_namespace)
    except ClusterError as error:
        yield from (_unknown(check, error) for check in ("plugin", "rbac", "template"))
        return
    if not flytes:
        where = f"namespace {flyte_namespace}" if flyte_namespace else "this cluster"
        detail = f"There is no flyte-binary or flytepropeller Deployment in {where}."
        yield Finding("plugin", "failed", detail, "Pass the --context of the cluster that runs Flyte's tasks.")
        yield from (Finding(check, "unknown", "It needs Flyte's Deployment.") for check in ("rbac", "template"))
    for flyte in flytes:
        yield _attempt("plugin", partial(_plugin, flyte))
        yield _attempt("rbac", partial(_rbac, api, flyte, namespace))
        yield _attempt("template", partial(_default_template, api, flyte, namespace))


def examine_etcd(members: Sequence[Endpoint], timeout: float) -> Finding:
    with ThreadPoolExecutor(len(members)) as pool:
        answers = pool.map(partial(etcd_health.trouble, timeout=timeout), members)
    troubles = [f"{member}: {why}" for member, why in zip(members, answers, strict=True) if why]
    detail = "; ".join([f"{len(members) - len(troubles)} of {len(members)} endpoints are healthy", *troubles]) + "."
    if len(troubles) < len(members):  # A member is healthy only while it has a quorum.
        return Finding("etcd", "ok", detail)
    fix = (
        "Check the address and the TLS files. A name inside the cluster needs `kubectl port-forward` from here. "
        "To install etcd: kubectl apply -k plugin/etcd"
    )
    return Finding("etcd", "failed", detail, fix)


def _attempt(check: str, look: Callable[[], Finding]) -> Finding:
    try:
        return look()
    except ClusterError as error:
        return _unknown(check, error)


def _unknown(check: str, error: ClusterError) -> Finding:
    return Finding(
        check, "unknown", str(error), "Ask an admin to run this." if isinstance(error, ForbiddenError) else ""
    )


def _reachable(api: Api) -> Finding:
    try:
        return Finding("cluster", "ok", f"Kubernetes {api.get('/version').get('gitVersion')} at {api.host}.")
    except ForbiddenError:
        return Finding("cluster", "ok", f"{api.host} answers.")


def _crd(api: Api) -> Finding:
    if has_crd(api):
        return Finding("crd", "ok", "pytorchjobs.kubeflow.org/v1 is installed.")
    detail = "pytorchjobs.kubeflow.org/v1 is not installed."
    with suppress(NotFoundError):
        api.get("/apis/trainer.kubeflow.org")
        detail = "Only Kubeflow Trainer 2 is installed. Flyte needs PyTorchJob, from the training operator 1.x."
    return Finding("crd", "failed", detail, INSTALL_OPERATOR)


def _operator(api: Api) -> Finding:
    operators = find_operators(api)
    if not operators:
        return Finding("operator", "failed", "The Kubeflow training operator has no Deployment.", INSTALL_OPERATOR)
    for operator in operators:
        if operator.get("status", {}).get("availableReplicas"):
            return Finding("operator", "ok", f"{full_name(operator)} is available.")
    metadata = operators[0]["metadata"]
    fix = f"See why: kubectl -n {metadata['namespace']} describe deployment {metadata['name']}"
    return Finding("operator", "failed", f"{full_name(operators[0])} has no available pod.", fix)


def _plugin(flyte: Flyte) -> Finding:
    fix = f"Add plugin/{flyte.chart}/values.yaml to Flyte's Helm values, and upgrade the release."
    enabled = flyte.setting("tasks", "task-plugins", "enabled-plugins")
    if enabled is None or not isinstance(enabled.value, list):
        detail = f"No ConfigMap of {flyte.name} lists enabled-plugins, and Secrets are not read."
        return Finding("plugin", "unknown", detail, "Look for `K8s Plugin [pytorch] is ENABLED` in Flyte's log.")
    # An empty list enables every plugin.
    if enabled.value and "pytorch" not in (str(name).strip().lower() for name in enabled.value):
        detail = f"enabled-plugins in {enabled.source} lacks pytorch, so a multi-node task would get one plain pod."
        return Finding("plugin", "failed", detail, fix)
    handler = flyte.setting("tasks", "task-plugins", "default-for-task-types", "pytorch")
    if handler and str(handler.value).strip().lower() != "pytorch":
        return Finding("plugin", "failed", f"{handler.source} gives pytorch tasks to {handler.value!r}.", fix)
    return Finding("plugin", "ok", f"pytorch is enabled in {enabled.source}.")


def _rbac(api: Api, flyte: Flyte, namespace: str | None) -> Finding:
    # Flyte's cache watches every namespace that it serves, wherever this job runs.
    limit = flyte.setting("propeller", "limit-namespace")
    served = str(limit.value).split(",") if limit and limit.value not in ("", "all") else [""]
    needs = [(verb, where) for verb in _READ_VERBS for where in served]
    needs += [(verb, where) for verb in _WRITE_VERBS for where in ([namespace] if namespace else served)]
    denied: dict[str, list[str]] = {}
    for verb, where in needs:
        if not _is_allowed(api, flyte, verb, where):
            denied.setdefault(where or "all namespaces", []).append(verb)
    account = f"{flyte.namespace}:{flyte.service_account}"
    if not denied:
        return Finding("rbac", "ok", f"Service account {account} may manage PyTorchJobs.")
    gaps = " or ".join(f"{', '.join(verbs)} PyTorchJobs in {where}" for where, verbs in denied.items())
    fix = (
        f"kubectl apply -k plugin/rbac && kubectl create clusterrolebinding flyte-elastic:{account} "
        f"--clusterrole=flyte-elastic-backend --serviceaccount={account}"
    )
    return Finding("rbac", "failed", f"Service account {account} may not {gaps}.", fix)


def _default_template(api: Api, flyte: Flyte, namespace: str | None) -> Finding:
    """Flyte merges it before it adds a task's shared memory, and fails the task if /dev/shm is mounted by then."""
    setting = flyte.setting("plugins", "k8s", "default-pod-template-name")
    if not (setting and (name := setting.value)):
        return Finding("template", "ok", "Flyte has no default PodTemplate.")
    named = partial(api.items, fieldSelector=f"metadata.name={name}")
    # The one in a task's namespace takes the place of Flyte's own.
    templates = list(named(POD_TEMPLATES.path(namespace))) or list(named(POD_TEMPLATES.path(flyte.namespace)))
    if not (clashing := [full_name(each) for each in templates if _mounts_shared_memory(each)]):
        return Finding("template", "ok", f"The default PodTemplate, {name}, does not mount /dev/shm.")
    detail = f"The default PodTemplate {', '.join(clashing)} mounts /dev/shm, so Flyte fails a task that adds its own."
    fix = f"Remove that mount, or give tasks pod_template_name={name!r} or Elastic(increase_shared_mem=False)."
    return Finding("template", "failed", detail, fix)


def _mounts_shared_memory(template: Json) -> bool:
    merged = (each for each in template["template"]["spec"]["containers"] if each["name"] in ("default", "primary"))
    return any(mount["mountPath"] == "/dev/shm" for each in merged for mount in each.get("volumeMounts", ()))


def _is_allowed(api: Api, flyte: Flyte, verb: str, namespace: str) -> bool:
    question = {
        "user": f"system:serviceaccount:{flyte.namespace}:{flyte.service_account}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{flyte.namespace}"],
        "resourceAttributes": {
            "group": "kubeflow.org",
            "resource": PYTORCH_JOBS.plural,
            "verb": verb,
            "namespace": namespace,
        },
    }
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": question}
    return bool(api.create(ACCESS_REVIEWS.path(), review)["status"]["allowed"])
