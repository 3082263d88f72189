"""What the engine is told of a task and of flytekit's context."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from flytekit.core.context_manager import ExecutionState, FlyteContext
from flytekit.core.data_persistence import FileAccessProvider

from ..checkpoint.format.location import BlobLocation
from ..config import Elastic
from ..engine import Work
from ..engine.planning import Attempt, JobPlan, JobRequest
from . import WORKER_LIBRARIES
from .call import Call
from .context import share_downloads
from .storage import Storage, blob_location


@dataclass(frozen=True)
class TaskFacts:
    name: str
    config: Elastic
    wants_gpus: bool = False
    is_program: bool = False
    with_deck: bool = False


def is_on_cluster(ctx: FlyteContext) -> bool:
    return ctx.execution_state is not None and ctx.execution_state.mode is ExecutionState.Mode.TASK_EXECUTION


def request_of(task: TaskFacts, ctx: FlyteContext) -> JobRequest:
    storage, params = Storage.of(ctx.file_access), ctx.user_space_params if is_on_cluster(ctx) else None
    # A local run's raw output prefix is a folder of its own, unless the user has named a remote one.
    is_shared = params or FileAccessProvider.is_remote(storage.raw_output_prefix)
    return JobRequest(
        name=task.name,
        config=task.config,
        libraries=WORKER_LIBRARIES,
        filesystem=storage.filesystem,
        attempt=Attempt(params.execution_id.name, str(params.output_metadata_prefix)) if params else None,
        shared_prefix=storage.raw_output_prefix if is_shared else None,
        checkpoints=blob_location(ctx),
        wants_gpus=task.wants_gpus,
        is_program=task.is_program,
    )


def work_of(request: JobRequest, plan: JobPlan, prepare: Callable[[], Call]) -> Work:
    call: Call | None = None

    def prepare_if_fit() -> Call:
        nonlocal call
        plan.check_fitness()
        return (call := prepare())

    def locate() -> BlobLocation | None:
        return request.lasting(call.run if call else None, plan.spec.join.job_id)

    return Work(prepare_if_fit, share_downloads, locate, lambda: call and call.directories)
