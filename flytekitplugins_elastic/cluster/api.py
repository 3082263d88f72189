"""Requests to the Kubernetes API, as plain JSON, with kubectl's rules for finding credentials."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import urllib3
import yaml
from kubernetes import client, config, dynamic
from kubernetes.config import incluster_config

from .errors import ClusterError, ConflictError, ForbiddenError, NotFoundError, RejectedError, UnreachableError

Json = dict[str, Any]

PAGE_SIZE = 500


@dataclass(frozen=True)
class Resource:
    prefix: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        """Without a namespace, the path covers all of them."""
        parts = (*(("namespaces", namespace) if namespace else ()), self.plural, *((name,) if name else ()))
        return "/".join((self.prefix, *(quote(part, safe="") for part in parts)))


PYTORCH_JOBS = Resource("/apis/kubeflow.org/v1", "pytorchjobs")
PODS = Resource("/api/v1", "pods")
EVENTS = Resource("/api/v1", "events")
POD_TEMPLATES = Resource("/api/v1", "podtemplates")
CONFIG_MAPS = Resource("/api/v1", "configmaps")
DEPLOYMENTS = Resource("/apis/apps/v1", "deployments")
ACCESS_REVIEWS = Resource("/apis/authorization.k8s.io/v1", "subjectaccessreviews")


class Api:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None, timeout: float = 10) -> None:
        settings = client.Configuration()
        self.default_namespace = _load_credentials(settings, kubeconfig, context)
        settings.retries = False  # An error should come at once.
        self.host: str = settings.host
        self._timeout = timeout
        # We know our few paths, so discovery would only cost requests and a cache file.
        connect: Any = dynamic.DynamicClient
        self._client = connect(client.ApiClient(settings), discoverer=lambda *_: None)

    def get(self, path: str, **query: str) -> Json:
        return self._request("GET", path, query)

    def items(self, path: str, **query: str) -> Iterator[Json]:
        query["limit"] = str(PAGE_SIZE)
        while True:
            page = self.get(path, **query)
            yield from page["items"]
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return

    def create(self, path: str, body: Json, **query: str) -> Json:
        return self._request("POST", path, query, body=body)

    def patch(self, path: str, changes: Json) -> Json:
        return self._request("PATCH", path, {}, body=changes, content_type="application/merge-patch+json")

    def _request(self, method: str, path: str, query: dict[str, str], **options: Any) -> Json:
        options |= {"query_params": list(query.items()), "_request_timeout": (self._timeout, self._timeout)}
        try:
            return dict(json.loads(self._client.request(method, path, serialize=False, **options).data))
        except client.ApiException as error:
            raise self._refusal(error) from error
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unreachable(error.__cause__ or error) from error
        except ValueError as error:
            raise self._unreachable("its answer is not JSON") from error

    def _refusal(self, error: Any) -> ClusterError:
        if not error.status:  # How the client reports a TLS failure.
            return self._unreachable(error.reason)
        if error.status == 401:
            return UnreachableError(f"{self.host} does not accept your credentials: log in again, or check --context.")
        try:
            message = json.loads(error.body)["message"]
        except (KeyError, TypeError, ValueError):
            message = f"{self.host} answered {error.status} {error.reason}"
        kinds = {400: RejectedError, 403: ForbiddenError, 404: NotFoundError, 409: ConflictError, 422: RejectedError}
        return kinds.get(error.status, ClusterError)(message)

    def _unreachable(self, why: object) -> UnreachableError:
        return UnreachableError(f"Cannot reach {self.host} ({why}): check --context and your network.")


def _load_credentials(settings: Any, kubeconfig: str | None, context: str | None) -> str:
    """Gives the default namespace."""
    wanted = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    files = [file for part in wanted.split(os.pathsep) if (file := Path(part).expanduser()).is_file()]
    if files:
        return _load_kubeconfig(settings, files, context)
    if kubeconfig or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise UnreachableError(f"There is no kubeconfig at {wanted}: set KUBECONFIG, or pass --kubeconfig.")
    try:
        load: Any = config.load_incluster_config
        load(settings)
        return Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
    except (config.ConfigException, OSError) as error:
        raise UnreachableError(f"This pod has no credentials ({error}): mount its service account's token.") from error


def _load_kubeconfig(settings: Any, files: list[Path], context: str | None) -> str:
    joined = os.pathsep.join(map(str, files))
    try:
        documents = [yaml.safe_load(file.read_text()) or {} for file in files]
        # The first file wins, as with kubectl. The client alone would take the last one's current context.
        context = context or next(filter(None, (each.get("current-context") for each in documents)), None)
        contexts = {c["name"]: c["context"] for each in reversed(documents) for c in each.get("contexts") or ()}
        if context not in contexts:
            missing = f"context {context!r}" if context else "current context"
            raise UnreachableError(f"{joined} has no {missing}: pass --context, one of {sorted(contexts)}.")
        load: Any = config.load_kube_config
        load(joined, context, settings, persist_config=False)
        return str(contexts[context].get("namespace") or "default")
    except (config.ConfigException, yaml.YAMLError, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        why = (
            "it is not YAML" if isinstance(error, yaml.YAMLError) else error
        )  # YAML's errors quote the file's secrets.
        raise UnreachableError(f"Cannot use {joined} ({why}): check it with `kubectl config view`.") from error
