"""Writes to the caller's stdout and stderr, and to log files, without ever waiting for them."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TextIO

from ...system.log import logger
from ...system.threads import start_thread
from ..output import Output, Route
from .log_files import LogFiles

MAX_BACKLOG = 1 << 20
"""In characters. Beyond it, workers wait for the console, as they would without an agent."""
STALL_TIMEOUT = 5.0
"""Once the console has taken nothing for this long, workers go on and their output is dropped."""
STORE_TIMEOUT = 10.0
_PIECE = 4096


class _Writer:
    """One destination, and the thread that waits for it."""

    def __init__(self) -> None:
        self.backlog, self.is_dropping = 0, False
        self._texts: deque[tuple[Callable[[str], None], str]] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._progressed_at = time.monotonic()
        self._thread = start_thread("console", self._run)

    @property
    def is_stuck(self) -> bool:
        return self.backlog > 0 and time.monotonic() - self._progressed_at > STALL_TIMEOUT

    def put(self, stream: TextIO, text: str) -> None:
        self.put_through(partial(self._write, stream), text)

    def put_through(self, write: Callable[[str], None], text: str) -> None:
        with self._changed:
            if not self.backlog:
                self._progressed_at, self.is_dropping = time.monotonic(), False
            self._texts.append((write, text))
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
                write, text = self._texts.popleft()
            with contextlib.suppress(OSError, ValueError):  # A closed console must not end the job.
                write(text)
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

    def __init__(self, output: Output, node_name: str) -> None:
        stdout = _Writer()
        self._writers = {"stdout": stdout, "stderr": stdout if _are_joined(sys.stdout, sys.stderr) else _Writer()}
        self.files = LogFiles(output)
        # A container that starts again has the same name.
        name = f"{node_name}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.log"
        self._own = Route(file=output.folder and os.path.join(output.folder, name))
        if self._own.file:
            self._writers["files"] = _Writer()

    def is_behind(self, name: str, route: Route) -> bool:
        names = [name] * route.is_shown + ["files"] * bool(route.file)
        writers = (self._writers[name] for name in names if name in self._writers)
        return any(writer.backlog > MAX_BACKLOG and not writer.is_stuck for writer in writers)

    def write(self, name: str, text: str) -> None:
        if self._takes_more(
            name, f"nothing reads {name}, so the workers' output to it is dropped until something does"
        ):
            self._writers[name].put(getattr(sys, name), text)

    def keep(self, route: Route, text: str) -> None:
        if route.file and text:
            if "files" not in self._writers:
                self._writers["files"] = _Writer()
            if self._takes_more("files", "the disk of the log files does not answer, so they lose output"):
                self._writers["files"].put_through(partial(self.files.append, route.file, route.is_bounded), text)

    def log(self, stream: TextIO, text: str) -> None:
        writer = self._writers["stderr"]
        if writer.backlog <= 4 * MAX_BACKLOG or not writer.is_stuck:
            writer.put(stream, text)
        self.keep(self._own, f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {text[text.index('[elastic]') :]}")

    def close(self) -> None:
        """Waits for as long as the readers make progress."""
        if files := self._writers.get("files"):
            files.close()
            (storing := start_thread("logs", self.files.store)).join(STORE_TIMEOUT)
            if storing.is_alive():
                logger.warning("the last log files are not stored, since that takes over %g s", STORE_TIMEOUT)
            self.files.close()
        for name in ("stdout", "stderr"):
            self._writers[name].close()

    def _takes_more(self, name: str, warning: str) -> bool:
        writer = self._writers[name]
        if writer.backlog <= MAX_BACKLOG or not writer.is_stuck:
            return True
        if not writer.is_dropping:
            writer.is_dropping = True
            logger.warning("%s", warning)
        return False


def _are_joined(a: TextIO, b: TextIO) -> bool:
    try:
        return os.path.sameopenfile(a.fileno(), b.fileno())
    except (AttributeError, OSError, ValueError):
        return True  # They are objects in this process, as in a notebook.
