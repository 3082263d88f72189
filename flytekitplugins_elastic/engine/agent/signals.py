"""Hands SIGINT and SIGTERM to the agent while a task runs, and puts the caller's handlers back."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..protocol.node_io import Evicted, Interrupted


@contextmanager
def signals_as_events(post: Callable[[Evicted | Interrupted], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: post(Interrupted())),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: post(Evicted())),
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
