"""A warm process's imports: it makes them, keeps their footprints, and says when it is no longer fit to be forked."""

from __future__ import annotations

import gc
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from ...protocol.texts import MAX_MESSAGE, shorten
from . import draws, generators, hook
from .footprint import PER_WORKER, Footprint
from .guard import ASK_NVML, ImportGuard, apply
from .hazards import Baseline
from .recorder import Recorder

_SLICE = 0.03
"""Seconds of work between two looks at how busy the machine is."""


class Trouble(Struct, frozen=True):
    module: str
    why: str
    """The rest of a sentence about the module."""
    is_error: bool = False


footprints: list[Footprint] = []
added_to_path: list[str] = []
guard = ImportGuard()


def load(imports: Sequence[Footprint], is_trusted: bool = False, knows_rank: bool = False) -> Trouble | None:
    """After any trouble, this process must not be forked."""
    path = list(sys.path)
    if not is_trusted:
        os.environ.setdefault(ASK_NVML, "1")
    hook.listen(recorder := Recorder(footprints.extend))
    hook.listen(draws.take_back)
    try:
        return next(filter(None, (_load_one(each, is_trusted, knows_rank) for each in imports)), None)
    finally:
        hook.stop_listening(recorder)
        hook.stop_listening(draws.take_back)
        added_to_path.extend(entry for entry in sys.path if entry not in path)


def finish() -> None:
    global guard
    guard = ImportGuard(footprints)
    gc.freeze()  # A collection in a worker would otherwise copy every shared page.


def _load_one(wanted: Footprint, is_trusted: bool, knows_rank: bool) -> Trouble | None:
    loaded = getattr(sys.modules.get(wanted.module), "__dict__", None)
    if loaded is not None and all(name in loaded for name in wanted.names):
        return None
    apply(wanted.changes)
    baseline, count = None if is_trusted else Baseline(), len(footprints)
    try:
        with generators.noting_seeds():
            __import__(wanted.module, fromlist=wanted.names)
    except (Exception, SystemExit) as error:
        why = shorten(f"cannot be imported: {type(error).__name__}: {error}", MAX_MESSAGE)
        return Trouble(wanted.module, why, is_error=True)
    if baseline is None:
        return None
    if not knows_rank and (read := sorted(PER_WORKER & {name for each in footprints[count:] for name in each.reads})):
        return Trouble(wanted.module, f"reads {read[0]} at import")
    return Trouble(wanted.module, f"{hazard} at import") if (hazard := baseline.hazard()) else None


def giving_way(wait: Callable[[float], object]) -> hook.BeforeImport:
    """A listener that keeps imports to a fifth of a core while the machine has none to spare.

    A lower priority would be simpler, but workers would inherit it and could not raise it again.
    """
    due = time.process_time() + _SLICE

    def give_way(*_: object) -> None:
        nonlocal due
        if (now := time.process_time()) > due:
            runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
            if runnable > (os.cpu_count() or 1):
                wait(4 * (now - due + _SLICE))
            due = now + _SLICE

    return give_way
