"""Finds Flyte and the training operator on a cluster, and reads Flyte's settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from .api import CONFIG_MAPS, DEPLOYMENTS, Api, Json
from .errors import ForbiddenError, NotFoundError

OPERATOR_NAMESPACE = "kubeflow"
FLYTE_NAMESPACE = "flyte"


def find_operators(api: Api) -> list[Json]:
    def is_operator(deployment: Json) -> bool:
        images = (each.get("image", "") for each in deployment["spec"]["template"]["spec"]["containers"])
        labelled = _labels(deployment).get("control-plane") == "kubeflow-training-operator"
        return labelled or any("training-operator" in image for image in images)

    return _find_deployments(api, is_operator, OPERATOR_NAMESPACE)


def find_flytes(api: Api, namespace: str | None) -> list[Flyte]:
    if namespace:
        found = list(filter(_chart, api.items(DEPLOYMENTS.path(namespace))))
    else:
        found = _find_deployments(api, _chart, FLYTE_NAMESPACE)
    return [Flyte(api, deployment) for deployment in found]


def full_name(resource: Json) -> str:
    return f"{resource['metadata']['namespace']}/{resource['metadata']['name']}"


@dataclass(frozen=True)
class FlyteSetting:
    value: Any
    source: str


class Flyte:
    """The Deployment that makes tasks' pods and jobs."""

    def __init__(self, api: Api, deployment: Json) -> None:
        self._api, self._pod = api, deployment["spec"]["template"]["spec"]
        self.name, self.chart = full_name(deployment), _chart(deployment)
        self.namespace: str = deployment["metadata"]["namespace"]
        self.service_account: str = self._pod.get("serviceAccountName", "default")

    def setting(self, *keys: str) -> FlyteSetting | None:
        """Flyte merges its files in the order of their names, and a later list replaces an earlier one."""
        for _, source, value in sorted(self._files, key=lambda file: file[0], reverse=True):
            for key in keys:
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                return FlyteSetting(value, source)
        return None

    @cached_property
    def _files(self) -> list[tuple[str, str, Any]]:
        files = []
        for name in self._config_maps():
            with suppress(NotFoundError):  # It may be optional.
                for file, text in self._api.get(CONFIG_MAPS.path(self.namespace, name)).get("data", {}).items():
                    with suppress(yaml.YAMLError):  # Flyte mounts templates too.
                        files.append((file, f"{file} of ConfigMap {self.namespace}/{name}", yaml.safe_load(text)))
        return files

    def _config_maps(self) -> Iterator[str]:
        for volume in self._pod.get("volumes", ()):
            for source in volume.get("projected", {}).get("sources") or (volume,):
                if "configMap" in source:
                    yield source["configMap"]["name"]


def _find_deployments(api: Api, matches: Callable[[Json], object], usual_namespace: str) -> list[Json]:
    """An empty list means that there is none. Someone who cannot look everywhere gets a ForbiddenError instead."""
    try:
        return list(filter(matches, api.items(DEPLOYMENTS.path())))
    except ForbiddenError:
        if found := list(filter(matches, api.items(DEPLOYMENTS.path(usual_namespace)))):
            return found
        raise


def _chart(deployment: Json) -> str | None:
    labels = _labels(deployment)
    if labels.get("app.kubernetes.io/component") == "flyte-binary":
        return "flyte-binary"
    name = labels.get("app.kubernetes.io/name", deployment["metadata"]["name"])
    return "flyte-core" if name in ("flytepropeller", "flytepropeller-manager") else None


def _labels(deployment: Json) -> Json:
    return {**deployment["spec"]["template"]["metadata"].get("labels", {}), **deployment["metadata"].get("labels", {})}
