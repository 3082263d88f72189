"""Where a job's report and, on a pod, its result go."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import flyte.report
from flyte.errors import BaseRuntimeError, CustomError
from flyte.models import TaskContext

from ..checkpoint.format.location import BlobLocation, write_whole
from ..engine import JoinSpec, Outcome, checkpoint_path, pod
from ..engine.planning import JobRequest
from ..report.reporter import Reporter, chosen_events_file
from . import internals
from .call import Call, Task, error_for


class TabReporter(Reporter):
    """Flyte 2 stores a report by itself only after a success."""

    def __init__(self, task: Task, request: JobRequest, is_direct_call: bool = False) -> None:
        self._has_tab, events = task.report and not is_direct_call, chosen_events_file()
        page = (
            Path(events or Path(tempfile.mkdtemp(), "elastic")).with_suffix(".html")
            if task.report and is_direct_call
            else None
        )
        attempt = request.attempt if task.report else None
        super().__init__(events, page, BlobLocation(request.filesystem, attempt.output_prefix) if attempt else None)

    def show(self) -> None:
        super().show()
        if self._has_tab:
            flyte.report.get_tab("Elastic").replace(self.html())
            flyte.report.flush()


class PodSink(TabReporter):
    def __init__(self, task: Task, context: TaskContext, request: JobRequest, join: JoinSpec) -> None:
        super().__init__(task, request)
        self._task, self._context, self._request, self._join = task, context, request, join
        self._run: checkpoint_path.Run | None = None
        self._artifacts: Any = None
        self._file = "", b""

    def convert_inputs(self) -> Call:
        inputs, self._artifacts = asyncio.run(internals.read_inputs(self._context, self._task.interface))
        self._run = checkpoint_path.resolve(self._request.config, inputs)
        return Call.of(self._task, inputs, self._context)

    def locate_checkpoints(self) -> BlobLocation | None:
        return self._request.lasting(self._run, self._join.job_id)

    def convert(self, outcome: Outcome) -> None:
        if outcome.failure:
            self._file = internals.error_file(error_for(outcome.failure, outcome.original_error()))
            return
        try:
            task, value = self._task, outcome.require_result(is_local=True).load().deliver()
            self._file = asyncio.run(internals.outputs_file(value, task.interface, task.name, self._artifacts))
        except Exception as error:
            self._file = internals.error_file(
                error if isinstance(error, BaseRuntimeError) else CustomError.from_exception(error)
            )

    def store(self) -> None:
        with contextlib.suppress(Exception):
            if self.is_stored():  # By a writer that was lost before it could say so.
                return
        self.finish()
        uri = f"{self._context.output_path.rstrip('/')}/{self._file[0]}"
        write_whole(self._request.filesystem(uri), uri, self._file[1])

    def is_stored(self) -> bool:
        return pod.has_result(self._request, self._context.output_path)

    def mark_started(self) -> bool:
        return pod.mark_started(self._request, self._join)
