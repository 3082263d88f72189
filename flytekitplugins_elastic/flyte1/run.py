"""One call of an Elastic task whose value or error goes back to its caller: all but the pods of a PyTorchJob."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from flytekit.core.context_manager import FlyteContext, FlyteContextManager

from .. import engine
from ..engine import Outcome
from ..engine.planning import plan_job
from ..engine.protocol.texts import MAX_TRACE
from .call import Call, Returned
from .errors import error_for
from .job_request import TaskFacts, is_on_cluster, request_of, work_of
from .reporter import DeckReporter


def run_task(task: TaskFacts, ctx: FlyteContext, prepare: Callable[[], Call]) -> Any:
    request = request_of(task, ctx)
    plan, reporter = plan_job(request), DeckReporter(ctx, task.with_deck)
    call = prepare()
    outcome = engine.run(plan.spec, work_of(request, plan, lambda: call), reporter)
    outcome.exit_if_cut_short()
    reporter.finish()
    if outcome.failure:
        original = outcome.original_error()
        is_too_long = original and is_on_cluster(ctx) and _is_long(original)  # flytekit would store all of its text.
        raise error_for(outcome.failure, None if is_too_long else original)
    outcome.require_result(plan.is_local)
    return value_of(outcome, task)


def value_of(outcome: Outcome, task: TaskFacts) -> Any:
    if task.is_program:
        return None
    assert outcome.result is not None, "rank 0 ran here"
    returned: Returned = outcome.result.load()
    return returned.deliver(FlyteContextManager.current_context())


def _is_long(error: Exception) -> bool:
    return sum(map(len, traceback.format_exception(error))) > MAX_TRACE
