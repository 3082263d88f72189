"""One call of an Elastic task whose value or error goes back to its caller: all but the pods of a PyTorchJob."""

from __future__ import annotations

import contextlib
import signal
import traceback
from collections.abc import Callable
from typing import Any

from flytekit.core.context_manager import FlyteContext, FlyteContextManager

from .. import engine
from ..engine import Outcome
from ..engine.protocol.texts import MAX_TRACE
from ..engine.worker.failures import unwrap
from ..log import logger
from .call import Call, Returned
from .errors import WorkerFailedError, error_for
from .placement import TaskFacts, is_on_cluster, join_command, place
from .reporter import Reporter


def run_task(task: TaskFacts, ctx: FlyteContext, prepare: Callable[[], Call]) -> Any:
    placement, reporter = place(task, ctx), Reporter(ctx, task.with_deck)
    join = placement.spec.join
    if placement.is_local and join.nodes.max > 1 and join.backend != "static":
        logger.info("to add a node, run: %s", join_command(join))
    call = prepare()
    outcome = engine.run(placement.spec, placement.work(ctx, lambda: call), reporter)
    exit_if_cut_short(outcome)
    reporter.finish()
    if outcome.failure:
        raise _error_of(outcome, ctx)
    if outcome.result is None and placement.is_local:
        raise RuntimeError("The job finished without this node, and only this one can return its result: see the log.")
    if outcome.result is None:
        logger.info("the job has finished, and rank 0's node has its result")
        raise SystemExit(0)
    return value_of(outcome, task)


def exit_if_cut_short(outcome: Outcome) -> None:
    """These pass through flytekit, which then writes nothing."""
    if outcome.kind == "interrupted":
        raise KeyboardInterrupt
    if outcome.kind in ("evicted", "left"):
        raise SystemExit(128 + signal.SIGTERM if outcome.kind == "evicted" else 1)


def value_of(outcome: Outcome, task: TaskFacts) -> Any:
    if task.is_program:
        return None
    assert outcome.result is not None, "rank 0 ran here"
    returned: Returned = outcome.result.load()
    return returned.deliver(FlyteContextManager.current_context())


def _error_of(outcome: Outcome, ctx: FlyteContext) -> WorkerFailedError:
    assert outcome.failure is not None
    with contextlib.suppress(Exception):  # Many exceptions cannot be unpickled.
        original = unwrap(outcome.result.load()) if outcome.result else None
        # On a cluster, flytekit would store all of its text.
        if isinstance(original, Exception) and not (is_on_cluster(ctx) and _is_long(original)):
            return error_for(outcome.failure, original)
    return error_for(outcome.failure)


def _is_long(error: Exception) -> bool:
    return sum(map(len, traceback.format_exception(error))) > MAX_TRACE
