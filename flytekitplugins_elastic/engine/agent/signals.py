"""Turns SIGINT and SIGTERM into exceptions while a task runs, and puts the caller's handlers back."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Terminated(SystemExit):
    """SIGTERM. As a `SystemExit` it passes through flytekit, which then writes nothing."""


def _terminate(number: int, _: object) -> NoReturn:
    signal.signal(number, lambda *_: None)  # A second one must not cut the grace period short.
    raise Terminated(128 + number)


@contextmanager
def raising_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # flytekit's own SIGINT handler exits with 1.
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.SIGTERM: signal.signal(signal.SIGTERM, _terminate),
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
