"""The plugin's logger. flytekit's would not do: `pyflyte run` silences it."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TextIO

log_writer: ContextVar[Callable[[TextIO, str], None]] = ContextVar("log_writer")
"""Set in an agent, whose lines must not wait for the console's reader."""


class _CurrentStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since notebooks and pytest replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        with contextlib.suppress(OSError, ValueError):  # A closed console must not end the job.
            erase = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress bar may be on this line.
            log_writer.get(_write)(sys.stderr, f"{erase}[elastic] {label}{self.format(record)}\n")


def _write(stream: TextIO, text: str) -> None:
    stream.write(text)
    stream.flush()


logger = logging.getLogger("flytekitplugins_elastic")
logger.addHandler(_CurrentStderr())
logger.setLevel(getattr(logging, os.environ.get("FLYTE_ELASTIC_LOG_LEVEL", "INFO").upper(), logging.INFO))
logger.propagate = False
