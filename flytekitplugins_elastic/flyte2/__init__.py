"""`Elastic` for Flyte 2, as `TaskEnvironment(plugin_config=Elastic(...))`. Importing it registers the task plugin."""

from ..config import CleanPodPolicy, RestartPolicy, RunPolicy
from .config import Elastic
from .task import ElasticTask

__all__ = ["CleanPodPolicy", "Elastic", "ElasticTask", "RestartPolicy", "RunPolicy"]
