"""Passes workers' output to the caller's console and to its file, a whole line at a time."""

from __future__ import annotations

import codecs
import contextlib
import re
import sys
import time
from collections import deque
from collections.abc import Callable

from ..output import Route
from ..protocol.texts import shorten
from .console import Console

MAX_LINE = 1 << 16
"""A longer line is broken, so that no output can grow the agent's memory."""
MAX_HELD_LINES, MAX_HELD_LINE = 2000, 4000
BAR_INTERVAL = 5.0
"""How often a progress bar gets a line in a log, which cannot redraw it."""

_ERASE_LINE = "\r\x1b[K"
_CURSOR_MOVES = re.compile(r"\x1b\[\d*[A-GJK]")

_unfinished: tuple[Relay, str] | None = None
"""The line that the terminal's cursor is on: a prompt or a progress bar."""


class Relay:
    """One output stream of one worker."""

    def __init__(self, name: str, route: Route, console: Console, on_lines: Callable[[list[str]], None]) -> None:
        self._name, self._route, self._prefix = name, route, route.prefix
        self._console, self._on_lines = console, on_lines
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""
        self._bar_logged_at = 0.0
        self._held: deque[str] | None = None
        self._lines_held = 0

    def hold(self) -> None:
        """Keeps the newest lines back, for `release`."""
        self._held = deque(maxlen=MAX_HELD_LINES)

    def release(self, route: Route) -> None:
        lines, self._held, self._route, self._prefix = [*(self._held or ())], None, route, route.prefix
        if lost := self._lines_held - len(lines):
            lines.insert(0, f"[{lost:,} lines that this worker wrote as a standby are left out]")
        self._pass_on(lines, "".join(f"{line}\n" for line in lines) + self._pending)

    def feed(self, data: bytes) -> None:
        """Empty data ends the stream."""
        text = self._decoder.decode(data, final=not data)
        *lines, pending = (self._pending + text).split("\n")
        if len(pending) > MAX_LINE or (pending and not data):
            lines.append(pending)
            pending = ""
        # A carriage return starts its line again. One at the very end may be half of "\r\n".
        self._pending = pending[max(0, pending.rstrip("\r").rfind("\r")) :]
        lines = [_last_drawn(line) for line in lines]
        self._on_lines(lines)
        if self._held is None:
            return self._pass_on(lines, text)
        self._held.extend(shorten(line, MAX_HELD_LINE) for line in lines)
        self._lines_held += len(lines)

    def _pass_on(self, lines: list[str], text: str) -> None:
        if self._route.file:
            self._console.keep(self._route, "".join(f"{line}\n" for line in lines))
        if self._route.is_shown:
            if self._prefix is not None:
                text = self._for_terminal(lines) if _is_terminal(self._name) else self._for_log(lines)
            if text:
                self._console.write(self._name, text)

    def _for_log(self, lines: list[str]) -> str:
        if "\r" in self._pending and time.monotonic() - self._bar_logged_at > BAR_INTERVAL:
            self._bar_logged_at = time.monotonic()
            lines = [*lines, _last_drawn(self._pending)]
        return "".join(f"{self._prefix}{line}\n" for line in lines)

    def _for_terminal(self, lines: list[str]) -> str:
        global _unfinished
        before = _unfinished
        if self._pending:
            _unfinished = self, f"{self._prefix}{_last_drawn(self._pending)}"
        elif before and before[0] is self:
            _unfinished = None
        whole = "".join(f"{self._prefix}{line}\n" for line in lines) + (_unfinished[1] if _unfinished else "")
        if before and before[0] is self and whole.startswith(before[1]):
            return whole[len(before[1]) :]  # Redrawing a prompt would erase what was typed at it.
        return (_ERASE_LINE if before else "") + whole


def _is_terminal(name: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return bool(getattr(sys, name).isatty())
    return False


def _last_drawn(line: str) -> str:
    if "\r" not in line and "\x1b" not in line:
        return line
    return _CURSOR_MOVES.sub("", line).rstrip("\r").rpartition("\r")[2]
