"""Distributed PyTorch tasks for Flyte that start fast and outlive faults.

Names load on first use: torch and fsspec import this package through entry points, and must not
pay for flytekit when they do.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import checkpoint
    from .checkpoint.sampler import ElasticSampler
    from .config import CleanPodPolicy, Elastic, RestartPolicy, RunPolicy
    from .flyte.errors import WorkerFailedError
    from .flyte.script import ElasticScript
    from .progress import heartbeat

__all__ = [
    "CleanPodPolicy",
    "Elastic",
    "ElasticSampler",
    "ElasticScript",
    "RestartPolicy",
    "RunPolicy",
    "WorkerFailedError",
    "checkpoint",
    "heartbeat",
]

_HOMES = {
    "CleanPodPolicy": ".config",
    "Elastic": ".flyte.task",  # Importing it from there registers the task plugin.
    "ElasticSampler": ".checkpoint.sampler",
    "ElasticScript": ".flyte.script",
    "RestartPolicy": ".config",
    "RunPolicy": ".config",
    "WorkerFailedError": ".flyte.errors",
    "heartbeat": ".progress",
}


def __getattr__(name: str) -> Any:
    if name == "checkpoint":
        return import_module(".checkpoint", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
