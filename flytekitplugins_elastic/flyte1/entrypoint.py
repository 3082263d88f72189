"""The adapter for the private step of `pyflyte-execute` that runs a task and stores its result.

That step stores whatever the task gives it, at once and file by file. A pod has to store at a moment that the job
picks, and whole. So the pod never returns to the step: it takes the step's arguments, and calls it again to store.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from flytekit.core.context_manager import FlyteContext


@dataclass(frozen=True)
class Entrypoint:
    ctx: FlyteContext
    task_def: Any
    idl_input_literals: Any
    inputs_path: str
    output_prefix: str
    is_map_task: bool

    @classmethod
    def running(cls, task: object) -> Entrypoint | None:
        """The step that is running this task, or a map over it, further up the stack."""
        from flytekit.bin.entrypoint import _dispatch_execute  # Only a pod pays for it.

        frame = inspect.currentframe()
        while frame and frame.f_code is not _dispatch_execute.__code__:
            frame = frame.f_back
        found = frame and cls(*(frame.f_locals[name] for name in cls.__dataclass_fields__))
        return found if found and (found.task_def is task or found.is_map_task) else None

    def dispatch_execute(self) -> Any:
        return self.task_def.dispatch_execute(self.ctx, self.idl_input_literals)

    def store(self, result: Callable[[], Any], put_folder: Callable[[str], None]) -> int:
        """Has flytekit write what `result` returns or raises to a local folder. Gives the status to exit with."""
        from flytekit.bin.entrypoint import _dispatch_execute

        facts = {name: getattr(self.task_def, name) for name in ("name", "interface", "disable_deck")}
        task: Any = SimpleNamespace(dispatch_execute=lambda *_: result(), **facts)
        access: Any = SimpleNamespace(get_data=lambda *_: None, put_data=lambda folder, *_, **__: put_folder(folder))
        ctx = replace(self.ctx, file_access=access)
        try:
            _dispatch_execute(ctx, lambda: task, self.inputs_path, self.output_prefix, self.is_map_task)
        except SystemExit:  # FLYTE_FAIL_ON_ERROR asks for it, once the error is stored.
            return 1
        return 0
