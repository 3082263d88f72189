"""The work that a worker is given, and what the job's end means to Flyte 2."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import flyte.report
from flyte.errors import NonRecoverableError, RuntimeUserError
from flyte.models import TaskContext

from ..engine.protocol.blame import explain
from ..engine.protocol.messages import Failure
from ..engine.worker.nccl_timeout import set_default_nccl_timeout
from . import internals
from .config import COLLECTIVE_TIMEOUT


class _Revival:
    """Acts as it is unpickled, which is before the user's module is imported."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return internals.revive_background_loop, ()


@dataclass(frozen=True)
class Returned:
    value: Any
    tabs: dict[str, str]

    def deliver(self) -> Any:
        for name, html in self.tabs.items():
            flyte.report.get_tab(name).log(html)
        return self.value


@dataclass(frozen=True)
class Call:
    revival: object
    function: Callable[..., Any]
    inputs: dict[str, Any]
    context: TaskContext
    settings: Any

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: dict[str, Any], context: TaskContext) -> Call:
        own = context.replace(report=flyte.report.Report(context.report.name))
        return cls(_Revival(), function, inputs, own, internals.settings())

    def __call__(self) -> Returned:
        if seconds := os.environ.get(COLLECTIVE_TIMEOUT):
            set_default_nccl_timeout(timedelta(seconds=int(seconds)))
        with internals.entered(self.context, self.settings):
            try:
                value = self.function(**self.inputs)
                value = asyncio.run(value) if inspect.iscoroutine(value) else value
            except NonRecoverableError as error:
                if type(error) is NonRecoverableError:
                    raise
                raise NonRecoverableError(str(error), error.code) from error  # Other nodes see only a type's name.
        return Returned(value, {name: tab.get_html() for name, tab in self.context.report.tabs.items() if tab.content})


def error_for(failure: Failure, original: Exception | None = None) -> Exception:
    """Flyte 2 retries every error but a `NonRecoverableError`."""
    is_declared_final = (failure.type_module, failure.type_name) == ("flyte.errors", "NonRecoverableError")
    is_final = is_declared_final or (failure.kind == "setup" and not failure.recoverable)
    code = getattr(original, "code", None) if isinstance(original, RuntimeUserError) else failure.type_name
    text, code = explain(failure), code or "WorkerFailedError"
    error: Exception = NonRecoverableError(text, code) if is_final else RuntimeUserError(code, text)
    error.__cause__ = original
    return error
