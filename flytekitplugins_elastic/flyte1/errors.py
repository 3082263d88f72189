"""The exception that a failed job raises."""

from __future__ import annotations

import sys
from typing import Any

from flytekit.exceptions.user import FlyteRecoverableException, FlyteUserRuntimeException

from ..engine.protocol.blame import explain
from ..engine.protocol.messages import Failure


class WorkerFailedError(FlyteUserRuntimeException):
    """The first cause of a job's failure. The worker's own exception is its `__cause__`."""

    def __init__(self, failure: Failure, original: BaseException | None = None) -> None:
        cause = original or _rebuild(failure)
        super().__init__(cause if isinstance(cause, Exception) else RuntimeError(failure.message), failure.time)
        self.args = (explain(failure),)
        self.__cause__ = cause
        self.failure = failure
        self.rank: int | None = failure.rank
        self.host: str = failure.host

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type[WorkerFailedError], tuple[Failure]]:
        return type(self), (self.failure,)


class RecoverableWorkerError(WorkerFailedError, FlyteRecoverableException):
    """Flyte retries the task after this one."""

    error_code = "USER:Recoverable"


def error_for(failure: Failure, original: BaseException | None = None) -> WorkerFailedError:
    return (RecoverableWorkerError if failure.recoverable else WorkerFailedError)(failure, original)


def _rebuild(failure: Failure) -> Exception | None:
    """An exception of another node comes as text, and only a type that is already imported is used."""
    if not failure.type_name:
        return None
    kind: Any = getattr(sys.modules.get(failure.type_module), failure.type_name, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        kind = type(failure.type_name, (Exception,), {"__module__": failure.type_module})
    try:
        error: Exception = kind.__new__(kind)  # Its constructor may want anything.
        error.args = (failure.message,)
        str(error)
    except Exception:
        return RuntimeError(f"{failure.type_name}: {failure.message}")
    return error
