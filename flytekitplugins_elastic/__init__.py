"""Distributed PyTorch tasks for Flyte that start fast and outlive faults.

Names load on first use: torch and fsspec import this package through entry points, and must not
pay for flytekit when they do.

Only `config` and two entry points lie beside this file: flytekit loads `sigterm`, and torch loads `torchrun`.
All else belongs in a package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import checkpoint
    from .config import CleanPodPolicy, Elastic, RestartPolicy, RunPolicy
    from .flyte1.errors import WorkerFailedError
    from .flyte1.script import ElasticScript
    from .frameworks.resumable import resumable
    from .frameworks.sampler import ElasticSampler
    from .progress import heartbeat, log_metrics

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
    "log_metrics",
    "resumable",
]

_HOMES = {
    "CleanPodPolicy": ".config",
    "Elastic": ".flyte1.task",  # Importing it from there registers the task plugin.
    "ElasticSampler": ".frameworks.sampler",
    "ElasticScript": ".flyte1.script",
    "RestartPolicy": ".config",
    "RunPolicy": ".config",
    "WorkerFailedError": ".flyte1.errors",
    "heartbeat": ".progress",
    "log_metrics": ".progress",
    "resumable": ".frameworks.resumable",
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
