"""Writes to the caller's stdout and stderr without ever waiting for their reader."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import deque
from typing import TextIO

from ...log import logger
from ...threads import start_thread

MAX_BACKLOG = 1 << 20
"""In characters. Beyond it, workers wait for the console, as they would without an agent."""
PATIENCE = 5.0
"""Once the console has taken nothing for this long, workers go on and their output is dropped."""
_PIECE = 4096


class _Writer:
    """One destination, and the thread that waits for it."""

    def __init__(self) -> None:
        self.backlog, self.is_dropping = 0, False
        self._texts: deque[tuple[TextIO, str]] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._progressed_at = time.monotonic()
        self._thread = start_thread("console", self._run)

    @property
    def is_stuck(self) -> bool:
        return self.backlog > 0 and time.monotonic() - self._progressed_at > PATIENCE

    def put(self, stream: TextIO, text: str) -> None:
        with self._changed:
            if not self.backlog:
                self._progressed_at, self.is_dropping = time.monotonic(), False
            self._texts.append((stream, text))
            self.backlog += len(text)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        while self._thread.is_alive() and not self.is_stuck:
            self._thread.join(0.1)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._texts or self._is_closed)
                if not self._texts:
                    return
                stream, text = self._texts.popleft()
            with contextlib.suppress(OSError, ValueError):  # A closed console must not end the job.
                self._write(stream, text)
            with self._changed:
                self.backlog, self._progressed_at = self.backlog - len(text), time.monotonic()

    def _write(self, stream: TextIO, text: str) -> None:
        encoding = stream.encoding or "utf-8"
        data = memoryview(text.encode(encoding, "replace"))
        if stream not in (sys.__stdout__, sys.__stderr__):
            stream.write(str(data, encoding))
            return stream.flush()
        stream.flush()
        while data:  # Not through the stream: Python aborts if it exits while a thread holds that one's lock.
            data, self._progressed_at = data[os.write(stream.fileno(), data[:_PIECE]) :], time.monotonic()


class Console:
    """Any thread may write. Streams that lead to the same place keep their order, and others do not share a fate."""

    def __init__(self) -> None:
        stdout = _Writer()
        self._writers = {"stdout": stdout, "stderr": stdout if _are_joined(sys.stdout, sys.stderr) else _Writer()}

    def is_behind(self, name: str) -> bool:
        writer = self._writers[name]
        return writer.backlog > MAX_BACKLOG and not writer.is_stuck

    def write(self, name: str, text: str) -> None:
        writer = self._writers[name]
        if writer.backlog <= MAX_BACKLOG or not writer.is_stuck:
            writer.put(getattr(sys, name), text)
        elif not writer.is_dropping:
            writer.is_dropping = True
            logger.warning("nothing reads %s, so the workers' output to it is dropped until something does", name)

    def log(self, stream: TextIO, text: str) -> None:
        writer = self._writers["stderr"]
        if writer.backlog <= 4 * MAX_BACKLOG or not writer.is_stuck:
            writer.put(stream, text)

    def close(self) -> None:
        """Waits for as long as the reader makes progress."""
        for writer in self._writers.values():
            writer.close()


def _are_joined(a: TextIO, b: TextIO) -> bool:
    try:
        return os.path.sameopenfile(a.fileno(), b.fileno())
    except (AttributeError, OSError, ValueError):
        return True  # They are objects in this process, as in a notebook.
