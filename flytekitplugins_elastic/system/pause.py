"""Where our own code stops a process that is only getting ready. In any other process these calls do nothing."""

from __future__ import annotations

from collections.abc import Callable

_wait: Callable[[str], None] | None = None


def use(wait: Callable[[str], None] | None) -> None:
    global _wait
    _wait = wait


def is_standby() -> bool:
    return _wait is not None


def until_promoted(where: str) -> None:
    """`where` completes "it has paused ...", as in "before it writes log.txt"."""
    if wait := _wait:
        wait(where)
