"""What Python does at exit, less the second that it takes to tear torch down. A long wait says what it is for."""

from __future__ import annotations

import _thread
import contextlib
import gc
import io
import sys
import threading
from collections.abc import Callable, Iterator

from ..protocol.texts import MAX_MESSAGE, list_names, shorten
from . import interpreter
from .wire import WorkerEvent

FIRST_EXIT_REMINDER = 5.0

Tell = Callable[[WorkerEvent], None]


def join_threads(tell: Tell) -> None:
    with _reminding(tell, _name_threads):
        interpreter.join_threads()


def clean_up(tell: Tell) -> None:
    with contextlib.suppress(BaseException):
        with _reminding(tell, lambda: "its exit handlers or child processes"):
            interpreter.run_exit_handlers()
        # Files that the user left open still hold what was written. Preloaded objects are frozen out of this list.
        for stream in gc.get_objects():
            if type(stream) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
    flush_output()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _name_threads() -> str:
    names = [repr(each.name) for each in threading.enumerate() if not each.daemon and each != threading.main_thread()]
    return f"its non-daemon thread{'s' * (len(names) > 1)} {list_names(names)}" if names else "its threads"


@contextlib.contextmanager
def _reminding(tell: Tell, describe: Callable[[], str]) -> Iterator[None]:
    """Ever more seldom, since a program's threads may work for days."""
    is_over = threading.Event()

    def remind() -> None:
        pause = FIRST_EXIT_REMINDER
        while not is_over.wait(pause):
            tell(WorkerEvent("waiting", awaited=shorten(describe(), MAX_MESSAGE)))
            pause *= 4

    _thread.start_new_thread(remind, ())
    try:
        yield
    finally:
        is_over.set()
