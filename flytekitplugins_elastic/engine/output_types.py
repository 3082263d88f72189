"""Tells from a task's output types whether it may return a directory, which takes an epilogue."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any


def may_hold(kind: Any, wanted: type, seen: frozenset[int] = frozenset()) -> bool:
    if isinstance(origin := typing.get_origin(kind) or kind, type) and issubclass(origin, wanted):
        return True
    inner = [*typing.get_args(kind), *field_types(kind).values()]
    return id(kind) not in seen and any(may_hold(each, wanted, seen | {id(kind)}) for each in inner)


def field_types(kind: Any) -> dict[str, Any]:
    """Of a dataclass or a Pydantic model."""
    if not isinstance(kind, type):
        return {}
    if hasattr(kind, "model_fields"):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    try:
        return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
    except NameError:  # A class that is defined in a function, with its types as text.
        return {field.name: field.type for field in dataclasses.fields(kind)}
