"""Where our own code stops a process that is only getting ready. In any other process these calls do nothing."""

from __future__ import annotations

from collections.abc import Callable

_wait: Callable[[str], None] | None = None
_began_as_standby = False


def use(wait: Callable[[str], None] | None) -> None:
    global _wait, _began_as_standby
    _wait, _began_as_standby = wait, True


def began_as_standby() -> bool:
    """It stays so after promotion, which finds the ranks at different points, so all of them get the same answer."""
    return _began_as_standby


def until_promoted(where: str) -> None:
    """`where` completes "it has paused ...", as in "before it writes log.txt"."""
    if wait := _wait:
        wait(where)
