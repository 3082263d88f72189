"""A pod of a PyTorchJob: flytekit converts its inputs and its result, each when the job says so."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import NoReturn

from flytekit.exceptions.system import FlyteNonRecoverableSystemException
from flytekit.exceptions.user import FlyteUserRuntimeException

from ..engine import JoinSpec, Outcome, pod
from ..engine.planning import JobRequest, plan_job
from ..engine.worker.failures import Recoverable, SetupError
from . import internals
from .call import Call
from .dispatch import Dispatch, Ending
from .entrypoint import Entrypoint
from .errors import error_for
from .job_request import TaskFacts, request_of, work_of
from .output_folder import OutputFolder
from .reporter import DeckReporter
from .run import value_of
from .storage import Storage


def run_pod(task: TaskFacts, entrypoint: Entrypoint) -> NoReturn:
    request = request_of(task, entrypoint.ctx)
    try:
        plan = plan_job(request)
    except (SetupError, ValueError) as error:
        raise FlyteUserRuntimeException(error) from error
    sink = _PodSink(task, entrypoint, request, plan.spec.join)
    pod.run_pod(plan.spec, work_of(request, plan, sink.convert_inputs), sink)
    raise SystemExit(sink.exit_status)


class _PodSink(DeckReporter):
    def __init__(self, task: TaskFacts, entrypoint: Entrypoint, request: JobRequest, join: JoinSpec) -> None:
        super().__init__(entrypoint.ctx, task.with_deck)
        self._task, self._entrypoint, self._request, self._join = task, entrypoint, request, join
        self._dispatch = Dispatch(entrypoint.ctx, entrypoint.dispatch_execute)
        self._folder = OutputFolder(Storage.of(entrypoint.ctx.file_access), entrypoint.output_prefix)
        self._ending = Ending()
        self.exit_status = 0

    def convert_inputs(self) -> Call:
        try:
            return self._dispatch.begin()
        except (FlyteUserRuntimeException, FlyteNonRecoverableSystemException) as error:
            raise error.__cause__ or error from None
        except Exception as error:  # Flyte would retry these too, as after a download that failed.
            raise Recoverable(error) from None

    def convert(self, outcome: Outcome) -> None:
        if outcome.failure is None:
            self._ending = self._dispatch.finish(partial(value_of, outcome, self._task))
        else:
            error = FlyteUserRuntimeException(cause := error_for(outcome.failure))
            error.__cause__ = cause  # As flytekit wraps what a task raises.
            self._ending = Ending(error=error)

    def store(self) -> None:
        with contextlib.suppress(Exception):
            if self.is_stored():  # By a writer that was lost before it could say so.
                return
        self.finish()
        internals.begin_context_stack(self._entrypoint.ctx)
        self.exit_status = self._entrypoint.store(self._ending.replay, self._folder.put)

    def is_stored(self) -> bool:
        return pod.has_result(self._request, self._entrypoint.output_prefix)

    def mark_started(self) -> bool:
        return pod.mark_started(self._request, self._join)
