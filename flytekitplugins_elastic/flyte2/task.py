"""The task plugin."""

from __future__ import annotations

import asyncio
import inspect
import os
import tempfile
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import flyte
import flyte.report
from flyte.errors import NonRecoverableError, RuntimeUserError
from flyte.extend import AsyncFunctionTaskTemplate, TaskPluginRegistry
from flyte.models import ActionID, NativeInterface, RawDataPath, SerializationContext, TaskContext

from .. import engine
from ..checkpoint.format.location import BlobLocation
from ..cluster import template
from ..engine import Work, checkpoint_path, pod
from ..engine.planning import Attempt, JobPlan, JobRequest, plan_job
from ..engine.spec import NodeSetupError
from ..engine.worker.failures import SetupError
from ..engine.worker.user_modules import refuse_call_during_import
from ..sigterm import exit_on_sigterm
from . import internals
from .call import Call, error_for
from .config import Elastic
from .sinks import PodSink, TabReporter
from .storage import filesystem

WORKER_LIBRARIES = ("flytekitplugins_elastic.flyte2.warm_up", "flytekitplugins_elastic.checkpoint.client.session")


@dataclass(kw_only=True)
class ElasticTask(AsyncFunctionTaskTemplate[Any, Any, Any]):
    plugin_config: Elastic
    task_type_version: int = 1
    debuggable: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        config = self.plugin_config.shared_options()
        checkpoint_path.check(config, self.interface.inputs)
        self.task_type = template.task_type(config)
        resources = self.resources or flyte.Resources()
        if resources.shm is None and template.needs_shared_memory(config, self.pod_template):
            self.resources = replace(resources, shm="auto")

    def custom_config(self, sctx: SerializationContext) -> dict[str, Any]:
        return template.custom(self.name, self.plugin_config.shared_options(), self.pod_template)

    @property
    def native_interface(self) -> NativeInterface:
        """A pod converts its inputs after it has joined, since the runtime would end the job for one pod's trouble."""
        return replace(self.interface, inputs={}) if self._is_pod_of_a_job() else self.interface

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A direct call."""
        refuse_call_during_import()
        return self.execute(*args, **kwargs) if inspect.iscoroutinefunction(self.func) else self._run(args, kwargs)

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        # Only the main thread gets signals, so there the loop has to wait.
        is_main = threading.current_thread() is threading.main_thread()
        return self._run(args, kwargs) if is_main else await asyncio.to_thread(self._run, args, kwargs)

    def _is_pod_of_a_job(self) -> bool:
        context = internals.task_context()
        return bool(context and context.is_in_cluster() and self.task_type == "pytorch" and "PET_NNODES" in os.environ)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = internals.task_context()
        request = self._request(given)
        try:
            plan = plan_job(request)
            if given and self._is_pod_of_a_job():
                self._run_pod(given, request, plan)
            plan.check_fitness()
            bound = inspect.signature(self.func).bind(*args, **kwargs)
            bound.apply_defaults()
            run = checkpoint_path.resolve(request.config, bound.arguments)
            call = Call.of(self, dict(bound.arguments), given or _local_context(self.name))
            locate = partial(request.lasting, run, plan.spec.join.job_id)
            work = Work(lambda: call, locate=locate, epilogue=lambda: call.directories)
            outcome = engine.run(plan.spec, work, reporter := TabReporter(self, request, is_direct_call=not given))
        except NodeSetupError as error:
            raise RuntimeUserError("SetupError", str(error)) from None  # A retry may get another machine.
        except SetupError as error:
            raise NonRecoverableError(str(error), "SetupError") from None
        outcome.exit_if_cut_short()
        reporter.finish()
        if outcome.failure:
            raise error_for(outcome.failure, outcome.original_error())
        return outcome.require_result(plan.is_local).load().deliver()

    def _run_pod(self, context: TaskContext, request: JobRequest, plan: JobPlan) -> NoReturn:
        sink = PodSink(self, context, request, plan.spec.join)
        call: Call | None = None

        def prepare() -> Call:
            nonlocal call
            plan.check_fitness()
            return (call := sink.convert_inputs())

        work = Work(prepare, locate=sink.locate_checkpoints, epilogue=lambda: call and call.directories)
        pod.run_pod(plan.spec, work, sink)
        raise SystemExit(0)  # Or the runtime would store a result of its own.

    def _request(self, context: TaskContext | None) -> JobRequest:
        request = JobRequest(
            name=self.name,
            config=self.plugin_config.shared_options(),
            libraries=WORKER_LIBRARIES,
            filesystem=filesystem,
            wants_gpus=bool(self.resources and self.resources.gpu),
            variables=self.plugin_config.variables(),
        )
        if context is None or not context.is_in_cluster():
            return request
        attempt, prefix = Attempt(context.action.run_name or "run", context.output_path), context.raw_data_path.path
        return replace(request, attempt=attempt, shared_prefix=prefix, checkpoints=_checkpoints(context))


def _checkpoints(context: TaskContext) -> BlobLocation | None:
    """Flyte 2's checkpoint path is one object, so ours is a folder beside it."""
    paths = context.checkpoint_paths
    given = (paths.checkpoint_path, paths.prev_checkpoint_path) if paths else (None, None)
    current, previous = (f"{path.rstrip('/')}.elastic" if path and path.strip('" ') else None for path in given)
    return BlobLocation(filesystem, current, previous, output_prefix=context.output_path) if current else None


def _local_context(name: str) -> TaskContext:
    """Flyte 2 gives a direct call none. Its folder is made when something is first written there."""
    folder = os.path.join(tempfile.gettempdir(), f"flyte-elastic-{ActionID.create_random().name}")
    return TaskContext(
        action=ActionID.create_random(),
        version="local",
        raw_data_path=RawDataPath(path=folder),
        output_path=folder,
        run_base_dir=folder,
        report=flyte.report.Report(name),
        mode="local",
    )


if "ACTION_NAME" in os.environ:
    exit_on_sigterm()

TaskPluginRegistry.register(Elastic, ElasticTask)
