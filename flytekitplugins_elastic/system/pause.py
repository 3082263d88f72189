"""Where our own code stops a process that is only getting ready. In any other process these calls do nothing."""

from __future__ import annotations

from collections.abc import Callable

_wait: Callable[[str], None] | None = None
_call_unguarded: Callable[[Callable[[], object]], None] | None = None
_began_as_standby = False


def use(wait: Callable[[str], None] | None, call_unguarded: Callable[[Callable[[], object]], None] | None) -> None:
    global _wait, _call_unguarded, _began_as_standby
    _wait, _call_unguarded, _began_as_standby = wait, call_unguarded, True


def began_as_standby() -> bool:
    """It stays so after promotion, which finds the ranks at different points, so all of them get the same answer."""
    return _began_as_standby


def until_promoted(where: str) -> None:
    """`where` completes "it has paused ...", as in "before it writes log.txt"."""
    if wait := _wait:
        wait(where)


def do_ahead(function: Callable[[], object]) -> None:
    """For a harmless call that would pause a standby, and whose result a library keeps."""
    if call := _call_unguarded:
        call(function)
