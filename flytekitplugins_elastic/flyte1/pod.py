"""A pod of a PyTorchJob.

The operator calls the job a success as soon as any pod exits with 0, and Flyte then reads the
output folder at once. So one pod stores the result, the others exit with 0 only after it has, and
a pod with trouble of its own exits with another status and writes nothing.
"""

from __future__ import annotations

import contextlib
import traceback
from dataclasses import replace
from functools import partial
from typing import NoReturn

from flytekit.exceptions.system import FlyteNonRecoverableSystemException
from flytekit.exceptions.user import FlyteUserRuntimeException

from .. import engine
from ..engine import Outcome
from ..engine.worker.failures import Recoverable, SetupError
from ..log import logger
from . import internals
from .call import Call
from .dispatch import Dispatch, Ending
from .entrypoint import Entrypoint
from .errors import error_for
from .output_folder import OutputFolder
from .placement import TaskFacts, place
from .reporter import Reporter
from .run import exit_if_cut_short, value_of
from .storage import Storage


def run_pod(task: TaskFacts, entrypoint: Entrypoint) -> NoReturn:
    """It joins before it converts its inputs, so that trouble with them can be weighed against the job."""
    try:
        placement = place(task, entrypoint.ctx)
    except (SetupError, ValueError) as error:
        raise FlyteUserRuntimeException(error) from error
    spec = replace(placement.spec, outlasts_setup_errors=True)
    try:
        sink = _PodSink(task, entrypoint, spec.join)
        outcome = engine.run(spec, placement.work(entrypoint.ctx, sink.convert_inputs), sink)
    except Exception as error:
        logger.error("this pod's agent failed:\n%s", "".join(traceback.format_exception(error)))
        raise SystemExit(1) from None
    exit_if_cut_short(outcome)
    raise SystemExit(sink.exit_status)


class _PodSink(Reporter):
    def __init__(self, task: TaskFacts, entrypoint: Entrypoint, join: engine.JoinSpec) -> None:
        super().__init__(entrypoint.ctx, task.with_deck)
        self._task, self._entrypoint, self._join = task, entrypoint, join
        self._dispatch = Dispatch(entrypoint.ctx, entrypoint.dispatch_execute)
        self._storage = Storage.of(entrypoint.ctx.file_access)
        self._folder = OutputFolder(self._storage, entrypoint.output_prefix)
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
        return self._folder.has_result()

    def claim(self) -> bool:
        marker = f"{self._storage.raw_output_prefix}{self._join.job_id}.started"
        filesystem = self._storage.filesystem(marker)
        if filesystem.exists(marker):  # Not every store honours "x".
            return False
        try:
            with filesystem.open(marker, "xb") as file:
                file.write(self._join.name.encode())
        except FileExistsError:
            return False
        return True
