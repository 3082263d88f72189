"""`Elastic(checkpoint_path=)`, the inputs that it names, and those that the run there has to match."""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..checkpoint.format.inputs import RunInputs
from ..config import Elastic, suggest
from . import run_inputs
from .worker.failures import SetupError

_FIELD = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class Run:
    """Where an execution's checkpoints go, and what it was given."""

    folder: str
    inputs: RunInputs


def check(config: Elastic, inputs: Collection[str], is_program: bool = False) -> None:
    """A program's `may_change` can name any flag, even one that it is no longer given."""
    for name in () if is_program else config.may_change:
        if name.partition(".")[0] not in inputs:
            fix = suggest(name, list(inputs)) if inputs else "the task has no inputs"
            raise ValueError(f"may_change={config.may_change!r} is not valid, since there is no input {name!r}: {fix}.")
    known = [f"inputs.{name}" for name in inputs]
    for field in _FIELD.findall(path := os.fspath(config.checkpoint_path or "")):
        if field not in known:
            fix = "use " + " or ".join(f"{{{name}}}" for name in known) if known else "the task has no inputs"
            raise ValueError(f"checkpoint_path={path!r} is not valid, since there is no {{{field}}}: {fix}.")


def resolve(config: Elastic, inputs: Mapping[str, Any], arguments: Sequence[str] | None = None) -> Run | None:
    """`arguments` are a script task's, with their placeholders unfilled: the paths that go there are new each time."""
    if config.checkpoint_path is None:
        return None

    def fill(field: re.Match[str]) -> str:
        value = inputs[name := field[1].removeprefix("inputs.")]
        value = value.value if isinstance(value, Enum) else value
        is_word = isinstance(value, str | int | float | datetime.date) and str(value).strip("/ ")
        if not is_word or {".", ".."} & set(str(value).split("/")):  # Either would lead to another run's folder.
            raise SetupError(
                f"checkpoint_path cannot use {name}={value!r:.100}: pass a name or a number, with no '..'."
            )
        return str(value)

    path = _FIELD.sub(fill, os.fspath(config.checkpoint_path))
    folder = path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path))
    values = run_inputs.of_arguments(arguments or ()) | run_inputs.of_task(inputs)
    return Run(folder, RunInputs(values, tuple(config.may_change), has_arguments=arguments is not None))


def of_command_line(config: Elastic, arguments: Sequence[str]) -> Run | None:
    if config.checkpoint_path is None:
        return None
    path, values = os.fspath(config.checkpoint_path), run_inputs.of_arguments(arguments)
    inputs = RunInputs(values, tuple(config.may_change), has_arguments=True, is_command_line=True)
    return Run(path.rstrip("/") if "://" in path else os.path.abspath(path), inputs)
