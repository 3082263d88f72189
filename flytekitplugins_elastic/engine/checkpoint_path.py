"""`Elastic(checkpoint_path=)`, and the inputs that it names."""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from ..config import Elastic
from .worker.failures import SetupError

_FIELD = re.compile(r"\{([^{}]*)\}")


def check(config: Elastic, inputs: Collection[str]) -> None:
    known = [f"inputs.{name}" for name in inputs]
    for field in _FIELD.findall(path := os.fspath(config.checkpoint_path or "")):
        if field not in known:
            fix = "use " + " or ".join(f"{{{name}}}" for name in known) if known else "the task has no inputs"
            raise ValueError(f"checkpoint_path={path!r} is not valid, since there is no {{{field}}}: {fix}.")


def resolve(config: Elastic, inputs: Mapping[str, Any]) -> str | None:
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
    return path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path))
