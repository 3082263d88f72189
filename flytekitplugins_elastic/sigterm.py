"""A container's process 1 ignores SIGTERM until it has a handler, and would sit out its pod's grace period.

flytekit loads this module through an entry point, before it downloads or imports the user's code.
"""

import os
import signal
import threading


def exit_on_sigterm() -> None:
    """Until an agent takes the signal over."""
    is_unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if os.getpid() == 1 and is_unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


if "PET_NNODES" in os.environ:  # Other tasks may share the image, and are left as they are.
    exit_on_sigterm()
