"""Gives each of a task's inputs, and each of a script's arguments, a name and a digest.

Both are stored with a run, so a later release has to give the same ones for the same values.
"""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
import numbers
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from ..checkpoint.format.inputs import Input, bare_name

_UNKNOWN = "<not compared>"
_REFERENCES = {"flytekit", "flyte"}
"""Their files, folders and tables are dataclasses too, and have a new address in each execution."""
_FLAG = re.compile(r"(--[A-Za-z][\w.-]*|-[a-z][a-z_-]*)(?:=(.*))?|(-[A-Za-z])(.+)?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=([^=].*)", re.DOTALL)
_SHORT_NUMBER = re.compile(r"-?(\d{1,6}|\d{0,6}\.\d{0,8})([eE][-+]?\d{1,3})?")


def of_task(inputs: Mapping[str, Any]) -> dict[str, Input]:
    """The fields of a dataclass or of a Pydantic model count one by one, as `config.steps`."""
    return {name: value for each in inputs.items() for name, value in _flatten(*each, ())}


def of_arguments(words: Sequence[str]) -> dict[str, Input]:
    """Only the script knows how many words a flag takes, so those after its first are named apart, as `--files+`."""
    values: dict[str, list[list[str]]] = defaultdict(list)
    flag, positions = "", 0
    for word in words:
        if match := _FLAG.fullmatch(word):
            given, value = (match[1], match[2]) if match[1] else (match[3], match[4])
            flag = given.removesuffix(given.lstrip("-")) + bare_name(given).replace("_", "-")
            values[flag].append([] if value is None else [value])
        elif flag and not values[flag][-1]:
            values[flag][-1].append(word)
        elif match := _OVERRIDE.fullmatch(word):  # As Hydra takes them.
            values[match[1]].append([match[2]])
        else:
            positions += not flag
            values[f"{flag}+" if flag else f"arg{positions}"].append([word])
    return {name: Input(_digest(json.dumps(uses)), _show_words(uses)) for name, uses in values.items()}


def _show_words(uses: list[list[str]]) -> str | None:
    if uses == [[]]:
        return "given"
    return uses[0][0] if len(uses) == 1 and _SHORT_NUMBER.fullmatch(uses[0][0]) else None


def _flatten(name: str, value: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Input]]:
    if id(value) not in parents and (fields := _fields(value)):
        for field, item in fields.items():
            yield from _flatten(f"{name}.{field}", item, (*parents, id(value)))
    else:
        text = json.dumps(_plain(value, parents))
        is_no_secret = isinstance(value, numbers.Real | Enum | datetime.date | datetime.timedelta | None)
        yield name, Input(_digest(text), str(value) if is_no_secret else None, is_plain=_UNKNOWN not in text)


def _fields(value: Any) -> dict[str, Any]:
    kind = type(value)
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = names or list(getattr(kind, "model_fields", ()))
    if names and any(base.__module__.partition(".")[0] in _REFERENCES for base in kind.__mro__):
        return {}
    return {name: getattr(value, name, None) for name in names}


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    """As JSON. Flyte may turn 1 into 1.0 and reorder a dict, so neither makes a difference."""
    if isinstance(value, Enum):
        return _plain(value.value, parents)
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return int(number) if (number := float(value)).is_integer() else number
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | PurePath | Decimal | UUID | complex):
        return str(value)
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if id(value) in parents:
        return _UNKNOWN
    parents = (*parents, id(value))
    if isinstance(value, list | tuple | range):
        return ["list", [_plain(item, parents) for item in value]]
    if isinstance(value, Set):
        return ["set", sorted(json.dumps(_plain(item, parents)) for item in value)]
    if isinstance(value, Mapping) or (value := _fields(value)):
        return ["dict", sorted(json.dumps([_plain(each, parents) for each in pair]) for pair in value.items())]
    return _UNKNOWN


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
