"""flytekit's `dispatch_execute`, cut in two where it calls the task's function.

It converts inputs, calls the function and converts outputs, all in one call. The engine wants the first part as its
work and the last as its sink, with the job between them. So the call runs on a thread, and pauses in the middle.
"""

from __future__ import annotations

import queue
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from flytekit.core.context_manager import FlyteContext

from ..system.threads import start_thread
from . import internals
from .call import Call

current_dispatch: ContextVar[Dispatch | None] = ContextVar("dispatch", default=None)


@dataclass(frozen=True)
class Ending:
    """What `dispatch_execute` returned or raised."""

    outputs: Any = None
    error: Exception | None = None

    def replay(self) -> Any:
        if self.error:
            raise self.error
        return self.outputs


class Dispatch:
    def __init__(self, ctx: FlyteContext, dispatch_execute: Callable[[], Any]) -> None:
        self._ctx, self._dispatch_execute = ctx, dispatch_execute
        self._stops: queue.SimpleQueue[Call | Ending] = queue.SimpleQueue()
        self._resumptions: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._paused_at: Call | None = None

    def begin(self) -> Call:
        """Converts the inputs. After an error it may be called again."""
        if self._paused_at is None:
            start_thread("dispatch", self._run)
            stop = self._stops.get()
            if isinstance(stop, Ending):
                raise stop.error or RuntimeError("The task returned without starting its workers.")
            self._paused_at = stop
        return self._paused_at

    def finish(self, value: Callable[[], Any]) -> Ending:
        """Has the function return what `value` gives, and converts that."""
        self._resumptions.put(value)
        stop = self._stops.get()
        return stop if isinstance(stop, Ending) else Ending(error=RuntimeError("A pod runs its workers only once."))

    def pause(self, call: Call) -> Any:
        """On the thread, in the place of the task's function."""
        self._stops.put(call)
        return self._resumptions.get()()

    def _run(self) -> None:
        current_dispatch.set(self)
        internals.begin_context_stack(self._ctx)
        try:
            self._stops.put(Ending(self._dispatch_execute()))
        except Exception as error:
            self._stops.put(Ending(error=error))
