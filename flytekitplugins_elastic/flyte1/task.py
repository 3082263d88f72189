"""The task types. Importing this module registers `Elastic` with flytekit."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from flytekit import PythonFunctionTask
from flytekit.configuration import SerializationSettings
from flytekit.core.context_manager import FlyteContext, FlyteContextManager
from flytekit.core.python_auto_container import PythonAutoContainerTask
from flytekit.core.resources import construct_extended_resources
from flytekit.core.task import TaskPlugins

from ..cluster import template
from ..config import Elastic, check, for_every_elastic_class
from ..engine import checkpoint_path
from ..engine.worker.failures import SetupError
from ..engine.worker.user_modules import refuse_call_during_import
from ..sigterm import exit_on_sigterm
from . import internals, overrides, shipping
from .agent_files import file_outputs
from .call import Call
from .context import WorkerContext
from .dispatch import current_dispatch
from .entrypoint import Entrypoint
from .errors import WorkerFailedError
from .job_request import TaskFacts, is_on_cluster
from .node_paths import Place
from .output_directories import OutputDirectories, may_hold_directories
from .pod import run_pod
from .run import run_task

if TYPE_CHECKING:
    from flyteidl.core.tasks_pb2 import ExtendedResources

__all__ = ["Elastic", "ElasticFunctionTask", "ElasticTask"]

Self = TypeVar("Self", bound="ElasticTask")


class ElasticTask(internals.GuardedConfig, PythonAutoContainerTask[Elastic]):  # type: ignore[metaclass]
    """What function tasks and script tasks share."""

    config: Elastic
    is_program = False

    def __init__(self, *, task_config: Elastic, **kwargs: Any) -> None:
        check(task_config)  # Again, since a subclass or its user may have changed it.
        self.config = task_config
        self._overrides = overrides.NodeOverrides()
        self._original: ElasticTask = self
        self._variants: dict[str, Any] = {}
        # Version 1 selects the Kubeflow form of `custom`.
        super().__init__(task_config=task_config, task_type_version=1, **kwargs)
        checkpoint_path.check(task_config, self.python_interface.inputs, self.is_program)
        shipping.ship_this_package()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_call_during_import()
        task = self._overrides.task_to_call(self)
        outputs = super(ElasticTask, task).__call__(*args, **kwargs)
        self._overrides.after_call(task, outputs)
        return outputs

    def with_config(self: Self, config: Elastic) -> Self:
        """The same task under another config, and under a name of its own."""
        original, encoded = self._original, overrides.encode(config)
        if encoded not in self._variants:
            checkpoint_path.check(config, self.python_interface.inputs, self.is_program)
            variant = self._variants[encoded] = copy.copy(original)
            variant.config = config
            digest = hashlib.sha256(encoded.encode()).hexdigest()[:8]
            internals.rename(variant, f"{original.name}_{digest}", original.find_lhs)
        same: Self = self._variants[encoded]
        return same

    @property
    def task_type(self) -> str:
        return template.task_type(self.config)

    @property
    def environment(self) -> dict[str, str]:
        own = {} if self._original is self else {overrides.CONFIG_VARIABLE: overrides.encode(self.config)}
        return super().environment | own

    def get_custom(self, settings: SerializationSettings) -> dict[str, Any]:
        return template.custom(self.name, self.config, self.pod_template)

    def get_extended_resources(self, settings: SerializationSettings) -> ExtendedResources | None:
        # Flyte mounts this in the primary container alone, so no pod template needs to change.
        wanted = template.needs_shared_memory(self.config, self.metadata.pod_template_name or self.pod_template)
        shared_memory = self.shared_memory or (True if wanted else None)
        return construct_extended_resources(accelerator=self.accelerator, shared_memory=shared_memory)

    def dispatch_execute(self, ctx: FlyteContext, input_literal_map: Any) -> Any:
        self._take_over_pod(ctx)
        return super().dispatch_execute(ctx, input_literal_map)

    def _literal_map_to_python_input(self, literal_map: Any, ctx: FlyteContext) -> dict[str, Any]:
        with internals.tensors_on_the_cpu():
            return super()._literal_map_to_python_input(literal_map, ctx)

    def run_on_workers(
        self,
        inputs: dict[str, Any],
        prepare: Callable[[], tuple[Callable[..., Any], dict[str, Any]]],
        declared: Sequence[Place] | None = None,
        arguments: Sequence[str] | None = None,
    ) -> Any:
        """`prepare` gives the function that each worker calls, and its arguments. It may fill `declared`.

        Those are the output directories, for a function that does not return them. `arguments` are a script's.
        """
        ctx = FlyteContextManager.current_context()
        self._take_over_pod(ctx)  # A map task calls `execute` directly.

        def prepare_call() -> Call:
            run = checkpoint_path.resolve(self._facts(ctx).config, inputs, arguments)
            context, outputs = WorkerContext.capture(ctx), self.python_interface.outputs
            call = Call(*prepare(), context, run, file_outputs(outputs))
            if not any(map(may_hold_directories, outputs.values())):
                return call
            record = ctx.file_access.get_random_local_path()
            directories = OutputDirectories(context.working_directory, record, declared)
            types = tuple(outputs.values()) if declared is None else ()
            return replace(call, directories=directories, output_types=types)

        if dispatch := current_dispatch.get():
            return dispatch.pause(prepare_call())
        try:
            return run_task(self._facts(ctx), ctx, prepare_call)
        except (WorkerFailedError, SetupError) as error:
            raise error.with_traceback(None)  # noqa: B904 - Our frames would only bury the user's.

    def _take_over_pod(self, ctx: FlyteContext) -> None:
        """On a pod of a PyTorchJob, this does not return."""
        if not current_dispatch.get() and self._is_pod_of_a_job(ctx) and (entrypoint := Entrypoint.running(self)):
            run_pod(self._facts(ctx), entrypoint)

    def _is_pod_of_a_job(self, ctx: FlyteContext) -> bool:
        return is_on_cluster(ctx) and template.task_type(self._facts(ctx).config) == "pytorch"

    def _facts(self, ctx: FlyteContext) -> TaskFacts:
        sent = os.environ.get(overrides.CONFIG_VARIABLE) if is_on_cluster(ctx) else None
        gpus = (str(resources.gpu or 0) for resources in (self.resources.requests, self.resources.limits))
        wants_gpus = self.accelerator is not None or any(count != "0" for count in gpus)
        config = overrides.decode(sent) if sent else self.config
        return TaskFacts(self.name, config, wants_gpus, self.is_program, self.enable_deck)


class ElasticFunctionTask(ElasticTask, PythonFunctionTask[Elastic]):
    def __init__(self, task_config: Elastic, task_function: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(task_config=task_config, task_function=task_function, **kwargs)
        if self.execution_mode is not self.ExecutionBehavior.DEFAULT:
            raise ValueError("A @dynamic cannot be Elastic itself: give the config to a @task that it calls.")

    def execute(self, **kwargs: Any) -> Any:
        return self.run_on_workers(kwargs, lambda: (self.task_function, kwargs))


if "FLYTE_INTERNAL_EXECUTION_ID" in os.environ:  # Also on the plain pod of a task with one node.
    exit_on_sigterm()

# flytekit looks plugins up by the exact type of the config.
for_every_elastic_class(lambda kind: TaskPlugins.register_pythontask_plugin(kind, ElasticFunctionTask))
