"""The work that a worker is given, and what the job's end means to Flyte 2."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import flyte.config
import flyte.report
from flyte.errors import NonRecoverableError, RuntimeUserError
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.io import Dir
from flyte.models import TaskContext

from ..engine.agent.environment import MAX_NODES
from ..engine.output_types import may_hold
from ..engine.protocol.blame import explain
from ..engine.protocol.messages import Failure
from ..engine.worker.nccl_timeout import set_default_nccl_timeout
from ..engine.worker.node_record import NodeRecord
from ..system import pause
from . import internals
from .config import COLLECTIVE_TIMEOUT
from .output_directories import OutputDirectories, Uploads

Task = AsyncFunctionTaskTemplate[Any, Any, Any]


class _Revival:
    """Acts as it is unpickled, which is before the user's module is imported."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _revive, ()


def _revive() -> None:
    internals.revive_background_loop()
    # As its first task is defined, Flyte runs git to find its config file. If that file is bad, it says so then.
    with contextlib.suppress(Exception):
        pause.do_ahead(flyte.config.auto)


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
    directories: OutputDirectories | None

    @classmethod
    def of(cls, task: Task, inputs: dict[str, Any], context: TaskContext) -> Call:
        own, settings = context.replace(report=flyte.report.Report(context.report.name)), internals.settings()
        record = os.path.join(tempfile.gettempdir(), f"flyte-elastic-directories-{uuid.uuid4().hex}")
        has_directories = any(may_hold(kind, Dir) for kind in task.interface.outputs.values())
        directories = OutputDirectories(record, own, settings) if has_directories else None
        return cls(_Revival(), task.func, inputs, own, settings, directories)

    def __call__(self) -> Returned:
        if seconds := os.environ.get(COLLECTIVE_TIMEOUT):
            set_default_nccl_timeout(timedelta(seconds=int(seconds)))
        uploads = None
        if self.directories and os.environ[MAX_NODES] != "1":
            NodeRecord.note_round(self.directories.record)
            uploads = Uploads() if os.environ["RANK"] == "0" else None
        with internals.entered(self.context, self.settings):
            try:
                value = self.function(**self.inputs)
                value = asyncio.run(value) if inspect.iscoroutine(value) else value
            except NonRecoverableError as error:
                if type(error) is NonRecoverableError:
                    raise
                raise NonRecoverableError(str(error), error.code) from error  # Other nodes see only a type's name.
        if uploads:
            uploads.announce(value)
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
