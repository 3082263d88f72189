"""The plugin's logger. flytekit's would not do: `pyflyte run` silences it."""

import logging
import os
import sys


class _CurrentStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since notebooks and pytest replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        try:
            erase = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress bar may be on this line.
            sys.stderr.write(f"{erase}[elastic] {label}{self.format(record)}\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # A closed console must not end the job.


logger = logging.getLogger("flytekitplugins_elastic")
logger.addHandler(_CurrentStderr())
logger.setLevel(getattr(logging, os.environ.get("FLYTE_ELASTIC_LOG_LEVEL", "INFO").upper(), logging.INFO))
logger.propagate = False
