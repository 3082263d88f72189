"""The private steps of Python's own start and exit, which a forked worker has to take by itself."""

from __future__ import annotations

import atexit
import threading


def begin_afresh() -> None:
    """In a fork of the caller: makes this thread the main one, and forgets the caller's exit handlers."""
    thread = threading.current_thread()
    thread.name, thread._daemonic = "MainThread", False  # type: ignore[attr-defined]
    atexit._clear()


def join_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
