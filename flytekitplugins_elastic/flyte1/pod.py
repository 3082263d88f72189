"""How a pod of a PyTorchJob ends.

The operator calls the job a success as soon as any pod exits with 0, and Flyte then reads the
output folder at once. So one pod stores the result, the others exit with 0 only after it has, and
a pod with trouble of its own exits with another status and writes nothing.
"""

from __future__ import annotations

import atexit
import contextlib
import re
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import click
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.context_manager import FlyteContext
from flytekit.exceptions.system import FlyteNonRecoverableSystemException
from flytekit.exceptions.user import FlyteUserRuntimeException
from msgspec.structs import replace

from ..engine.protocol.messages import Failure
from ..engine.worker.failures import describe_exception
from ..log import logger
from ..system import start_thread
from .errors import error_for
from .run import Run, TaskFacts
from .storage import Storage

T = TypeVar("T")

LOOK_INTERVAL = 5.0
"""How often a pod that hears nothing looks whether the job has ended without it."""
RETRY_INTERVAL = 15.0
"""How often a pod that could not start tries again."""

_STORED_ELSEWHERE = "another pod has stored the job's result"
_RESULT_FILE = re.compile(r"outputs\.pb|error(-\w+)?\.pb")


class PodRun(Run):
    def __init__(self, task: TaskFacts, ctx: FlyteContext) -> None:
        super().__init__(task, ctx)
        assert ctx.user_space_params is not None
        self._storage = Storage.of(ctx.file_access)
        self._output_prefix = ctx.user_space_params.output_metadata_prefix
        self._has_verdict = self._stores = self._stores_nothing = False

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._stores or not isinstance(error, Exception | None):
            return super().__exit__(kind, error, trace)
        # flytekit uploads after we return. pyflyte-execute is a click command, which ends after that.
        command = click.get_current_context(silent=True)
        (command.call_on_close if command else atexit.register)(self._after_upload)

    def dispatch(self, attempt: Callable[[], T]) -> T:
        from ..engine.agent.agent import Unreachable

        leaving = threading.Event()
        self._cleanup.callback(leaving.set)
        start_thread("lookout", self._look_out, leaving)
        try:
            return self._dispatch(attempt)
        except Exception as error:
            if isinstance(cause := _unwrap(error), Unreachable):
                self._give_up(str(cause))
            raise

    def _dispatch(self, attempt: Callable[[], T]) -> T:
        from ..engine.agent.agent import Unreachable

        while True:
            try:
                outputs = attempt()
            except Exception as error:
                cause = _unwrap(error)
                if isinstance(cause, Unreachable):
                    raise
                if self._has_verdict:
                    self._stores_nothing = isinstance(cause, IgnoreOutputs)
                    self._ask_to_store()
                    raise
                if self._agent.has_offered:
                    _exit("this pod's agent failed:\n" + "".join(traceback.format_exception(cause)))
                if not self._sit_out(error):
                    continue
                self._conclude_without_workers()
            self._ask_to_store()
            return outputs

    def _sit_out(self, error: Exception) -> bool:
        name = self._plans[0].join.name
        failure = describe_exception(_unwrap(error), None, name)
        is_final = isinstance(error, FlyteUserRuntimeException | FlyteNonRecoverableSystemException)
        failure = replace(failure, host=f"{name} could not start:", recoverable=not is_final, symptom=False)
        logger.warning("%s", failure.headline)
        return self._agent.sit_out(failure, RETRY_INTERVAL)

    def _conclude_without_workers(self) -> NoReturn:
        self._ask_to_store()
        self._conclude()
        raise AssertionError("only rank 0's node stores outputs")

    def _conclude(self) -> Any:
        self._has_verdict = True
        if not self._agent.is_writer:
            raise IgnoreOutputs(_STORED_ELSEWHERE)
        if self._agent.view.cause:
            raise self._error(self._agent.view.cause)
        return self._result()

    def _ask_to_store(self) -> None:
        if not self._agent.is_writer:
            return
        if not self._agent.may_store():
            _exit("this pod was replaced before it could store the job's result")
        if self._is_stored():  # By a writer that was lost before it could say so.
            self._agent.announce_stored()
            raise IgnoreOutputs(_STORED_ELSEWHERE)
        self._stores = True
        self._reporter.finish()

    def _after_upload(self) -> None:
        with self._cleanup:
            if self._stores_nothing or self._is_stored():
                self._agent.announce_stored()

    def _is_stored(self) -> bool:
        try:
            return any(map(_RESULT_FILE.fullmatch, self._storage.names_in(self._output_prefix)))
        except Exception as error:
            logger.debug("cannot list %s: %r", self._output_prefix, error)
            return False

    def _look_out(self, leaving: threading.Event) -> None:
        """Covers what the rendezvous cannot tell: after the end it is gone, and before the start it may never be."""
        marked = False
        while True:
            if self._agent.holds_rank_zero and not marked:
                with contextlib.suppress(Exception):
                    self._mark_started()
                    marked = True
            if self._agent.is_adrift and not self._has_verdict and self._is_stored():
                return self._agent.dismiss()
            if leaving.wait(LOOK_INTERVAL):
                return

    def _give_up(self, why: str) -> NoReturn:
        """Cut off from a job that has run, this pod may be the only one in trouble. Otherwise one pod says why."""
        if self._is_stored():
            raise IgnoreOutputs(_STORED_ELSEWHERE)
        is_first = False
        with contextlib.suppress(Exception):
            is_first = not self._agent.view.round and self._mark_started()
        if is_first:
            raise error_for(Failure("timeout", why, time.time(), recoverable=True))
        _exit(why)

    def _mark_started(self) -> bool:
        """Tells whether this pod was the first."""
        marker = f"{self._storage.raw_output_prefix}{self._plans[0].join.job_id}.started"
        filesystem = self._storage.filesystem(marker)
        if filesystem.exists(marker):  # Not every store honours "x".
            return False
        try:
            with filesystem.open(marker, "xb") as file:
                file.write(self._plans[0].join.name.encode())
        except FileExistsError:
            return False
        return True


def _unwrap(error: Exception) -> BaseException:
    wrapped = type(error) in (FlyteUserRuntimeException, FlyteNonRecoverableSystemException)
    return error.__cause__ if wrapped and error.__cause__ else error


def _exit(why: str) -> NoReturn:
    logger.error("%s", why)
    raise SystemExit(1)
