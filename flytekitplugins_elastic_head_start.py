"""Starts the warm process as `python workflow.py` begins, so that its imports run beside the script's.

A script imports the plugin after torch and flytekit, which is too late. So a .pth file calls `start` before the first
line of any script. This module stands outside the package and imports next to nothing, since other scripts load it too.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from socket import socket
    from subprocess import Popen

_CALLS_A_TASK = (b"flytekitplugins_elastic", b"Elastic(", b"__main__")
_NEEDS_ANOTHER_PROCESS = (b"start_method", b"preload", b".flyte2")
# The script's folder takes the place of the working directory, as it does for the script.
_CODE = (
    "import sys; sys.path[:] = [entry or sys.argv[1] for entry in sys.path]; "
    "from flytekitplugins_elastic.flyte1.head_start import main; main()"
)

_unclaimed: list[tuple[Popen[bytes], socket]] = []


def start() -> None:
    try:
        if not _unclaimed and _is_worthwhile(sys.argv[0]):  # A virtual environment reads its .pth files twice.
            _launch(os.path.realpath(sys.argv[0]))
    except OSError:
        pass  # Python, or the task's call, meets the same error and reports it.


def take() -> tuple[Popen[bytes], socket] | None:
    return _unclaimed.pop() if _unclaimed else None


def _is_worthwhile(script: str) -> bool:
    options = set(sys.orig_argv[1 : -len(sys.argv)])  # Most of them change where modules come from.
    is_a_worker = "LOCAL_RANK" in os.environ
    if os.environ.get("FLYTE_ELASTIC_HEAD_START") == "0" or is_a_worker or options - {"-u"}:
        return False
    if not os.path.isfile(script):  # A pipe can be read only once.
        return False
    with open(script, "rb") as file:
        text = file.read()
    return all(word in text for word in _CALLS_A_TASK) and not any(word in text for word in _NEEDS_ANOTHER_PROCESS)


def _launch(script: str) -> None:
    import atexit
    from socket import socketpair
    from subprocess import DEVNULL, Popen

    ours, theirs = socketpair()
    with theirs:
        process = Popen(
            [sys.executable, "-u", "-c", _CODE, os.path.dirname(script), str(theirs.fileno()), script],
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    _unclaimed.append((process, ours))
    atexit.register(_stop)
    os.register_at_fork(after_in_child=_unclaimed.clear)


def _stop() -> None:
    for process, control in _unclaimed:
        process.kill()
        process.wait()
        control.close()
