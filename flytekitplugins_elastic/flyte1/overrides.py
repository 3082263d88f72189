"""`with_overrides(task_config=...)` for one node alone.

flytekit would change the task that all its nodes share, ignore the change in a local run, and not
send it to the pod. So an overridden node gets a task of its own, whose config travels in a variable.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
from functools import partial
from types import FrameType
from typing import Any

from flytekit.core.context_manager import ExecutionState, FlyteContext, FlyteContextManager
from flytekit.core.node import Node
from flytekit.core.promise import Promise, VoidPromise
from flytekit.core.workflow import PythonFunctionWorkflow

from ..config import CleanPodPolicy, Elastic, RestartPolicy, RunPolicy
from . import internals

CONFIG_VARIABLE = "FLYTE_ELASTIC_TASK_CONFIG"


def encode(config: Elastic) -> str:
    """The options that differ from their defaults. This text names the task's copy, so a new option renames none."""
    options, defaults = _as_json(config), _as_json(Elastic())
    return json.dumps({name: value for name, value in options.items() if value != defaults[name]}, sort_keys=True)


def decode(text: str) -> Elastic:
    options = json.loads(text)
    if "restart_policy" in options:
        options["restart_policy"] = RestartPolicy[options["restart_policy"]]
    if "run_policy" in options:
        if clean := options["run_policy"].get("clean_pod_policy"):
            options["run_policy"]["clean_pod_policy"] = CleanPodPolicy[clean]
        options["run_policy"] = RunPolicy(**options["run_policy"])
    return Elastic(**options)


def _as_json(config: Elastic) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "name"):
            return value.name
        if hasattr(value, "backoff_limit"):
            return {name: limit for name, limit in vars(value).items() if limit is not None}
        return list(value)

    options = {option.name: getattr(config, option.name) for option in dataclasses.fields(Elastic)}
    return json.loads(json.dumps(options, default=plain))


class NodeOverrides:
    """The nodes of one task. A local run makes a workflow's calls in the order that compiling did."""

    def __init__(self) -> None:
        self._nodes: dict[int, list[Node]] = {}
        self._calls: dict[int, tuple[FrameType, int]] = {}

    def task_to_call(self, task: Any) -> Any:
        ctx = FlyteContextManager.current_context()
        is_local = ctx.execution_state and ctx.execution_state.mode is ExecutionState.Mode.LOCAL_WORKFLOW_EXECUTION
        return (is_local and not _is_compiling(ctx) and self._compiled_task()) or task

    def after_call(self, task: Any, outputs: Any) -> None:
        """Takes over the `with_overrides` of what the call has made."""
        ctx = FlyteContextManager.current_context()
        if ctx.compilation_state and _is_compiling(ctx):
            node = ctx.compilation_state.nodes[-1]
            node.with_overrides = partial(_override, node)
            if frame := _workflow_frame("compile"):
                self._nodes.setdefault(id(frame.f_locals["self"]), []).append(node)
            return
        for output in outputs if isinstance(outputs, tuple) else (outputs,):
            if isinstance(output, (Promise, VoidPromise)):
                output.with_overrides = partial(_verify, output, task.task_config)  # type: ignore[method-assign]

    def _compiled_task(self) -> Any:
        frame = _workflow_frame("execute")
        if frame is None:
            return None
        workflow = id(frame.f_locals["self"])
        last_frame, count = self._calls.get(workflow, (None, 0))
        index = count if last_frame is frame else 0
        self._calls[workflow] = frame, index + 1
        nodes = self._nodes.get(workflow, [])
        return nodes[index].flyte_entity if index < len(nodes) else None


def _is_compiling(ctx: FlyteContext) -> bool:
    return ctx.compilation_state is not None and ctx.compilation_state.mode == 1


def _workflow_frame(method: str) -> FrameType | None:
    """flytekit's context does not say which workflow is being compiled or run."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), PythonFunctionWorkflow)
    ):
        frame = frame.f_back
    return frame


def _override(node: Node, *args: Any, task_config: Any = None, **overrides: Any) -> Node:
    if task_config is not None:
        if not isinstance(task_config, Elastic):
            raise ValueError(f"with_overrides(task_config=...) needs an Elastic here, not {task_config!r}.")
        internals.set_entity(node, node.flyte_entity.with_config(task_config))
    Node.with_overrides(node, *args, **overrides)
    return node


def _verify(output: object, used: Elastic, *_: Any, task_config: Any = None, **__: Any) -> object:
    if task_config is not None and (not isinstance(task_config, Elastic) or encode(task_config) != encode(used)):
        raise ValueError(
            "with_overrides(task_config=...) cannot work here: locally, flytekit runs the tasks of a @dynamic before "
            "it reads their overrides. Call `my_task.with_config(Elastic(...))(...)` instead."
        )
    return output
