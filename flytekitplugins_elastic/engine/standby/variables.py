"""Pauses a standby where it reads a variable whose value is known only once it is promoted."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from .reads import is_installed
from .spies import Observer, SpiedCall

KNOWN_AT_PROMOTION = frozenset({"TORCHELASTIC_RESTART_COUNT"})
_OUR_PACKAGE = __name__.partition(".")[0]


def variable_reads(pause: Callable[[str], None]) -> Iterator[tuple[str, str, Observer]]:
    """The arguments of `Spies.on`."""

    def read(call: SpiedCall) -> None:
        if isinstance(key := call.args[1], (str, bytes)) and (name := os.fsdecode(key)) in KNOWN_AT_PROMOTION:
            frame = _reader()
            is_library = is_installed(frame.f_code.co_filename) or _package_of(frame) == _OUR_PACKAGE
            # Libraries go through all variables to find their own. A name that is written in code is interned.
            if not is_library or any(key is each for each in KNOWN_AT_PROMOTION):
                pause(f"where it reads {name}")

    yield "os", "_Environ.__getitem__", read


def _reader() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and (frame.f_globals.get("__package__") == __package__ or _is_in_between(frame)):
        frame = frame.f_back
    return frame


def _is_in_between(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__getitem__" or _package_of(frame) in ("os", "collections", "_collections_abc")


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
