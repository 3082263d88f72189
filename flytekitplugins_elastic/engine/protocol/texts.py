"""The limit, in characters, of each text that travels between processes. A view must fit in one etcd request."""

from __future__ import annotations

from collections.abc import Iterable

MAX_NAME = 200
MAX_MESSAGE = 4_000
MAX_TRACE = 16_000
MAX_STACK = 4_000
MAX_ERROR = 100_000
"""Of the message in `error.pb`, which keeps that file under 1 MiB."""
MAX_OUTPUT_LINES, MAX_OUTPUT_LINE = 30, 500


def shorten(text: str, most: int) -> str:
    """Keeps the start and the end, and says how much was between them."""
    if len(text) > most:
        kept = most // 2 - 20
        text = f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"
    return text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate.


def list_names(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
