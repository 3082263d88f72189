"""A script's arguments. Each is one word, whatever its value holds, and no shell ever sees it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any

# `{{name}}` is an escape. Other braces, as in JSON or `${HOME}`, are plain text.
_PLACEHOLDER = re.compile(r"\{(?P<escaped>\{[A-Za-z_][\w.]*\})\}|(?<!\$)\{(?P<name>[A-Za-z_][\w.]*)\}|\$\{local_rank\}")
_MISTYPED = re.compile(r"(?<![${])\{[\s{.]*(?:in|out)puts\.\w")

Values = Mapping[str, "str | list[str]"]


def check(templates: Sequence[str], known: Collection[str]) -> None:
    for template in templates:
        if _MISTYPED.search(_PLACEHOLDER.sub("", template)):
            raise ValueError(
                f"{template!r} has a mistyped placeholder: write {{inputs.NAME}} or {{outputs.NAME}}, and nothing else "
                "between the braces."
            )
        for match in _PLACEHOLDER.finditer(template):
            if match["name"] and match["name"] not in known:
                choices = ", ".join(f"{{{name}}}" for name in known) or "none is declared"
                raise ValueError(
                    f"Unknown placeholder {match[0]} in {template!r} ({choices}). "
                    f"For the text itself, write {{{match[0]}}}."
                )


def fill(templates: Sequence[str], values: Values, local_rank: str = "") -> list[str]:
    """In one pass, so that a value is never read as a template. A list that stands alone gives several words."""

    def replace(match: re.Match[str]) -> str:
        value = match["escaped"] or (values[match["name"]] if match["name"] else local_rank)
        return value if isinstance(value, str) else ",".join(value)

    words: list[str] = []
    for template in templates:
        whole = _PLACEHOLDER.fullmatch(template)
        value = values.get(whole["name"]) if whole else None
        words += value if isinstance(value, list) else [_PLACEHOLDER.sub(replace, template)]
    return words


def as_words(value: Any) -> str | list[str]:
    """Downloads a file or a folder."""
    return [_as_word(item) for item in value] if isinstance(value, list) else _as_word(value)


def _as_word(value: Any) -> str:
    plain = _as_plain(value)
    return json.dumps(plain, default=_as_plain) if isinstance(plain, dict | list) else str(plain)


def _as_plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value) or hasattr(value, "model_dump"):
        return dict(vars(value))
    return value if isinstance(value, dict | list) else "" if value is None else str(value)
