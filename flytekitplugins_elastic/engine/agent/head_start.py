"""Hands a warm process that started with the script over to the first call, if it is the one that the call would start.

The process states its guess in one line, and makes its imports. The call claims it by sending its own stdout and
stderr. From then on it is a warm process like any other.
"""

from __future__ import annotations

import gc
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass

from ...log import logger
from ...sockets import is_readable
from ..worker import supervisor, warm
from .premises import Premises, first_difference

PATIENCE = 60
"""Seconds for which it can be claimed. A script that only registers or watches tasks then gets the memory back."""
GUESS_TIMEOUT = 5


@dataclass(frozen=True)
class HeadStart:
    process: subprocess.Popen[bytes]
    control: socket.socket
    premises: Premises


def serve(control: socket.socket, premises: Premises) -> None:
    """In the new process."""
    gc.disable()
    with warm.then_exit():
        supervisor.die_with_parent()
        caller_pid, deadline = os.getppid(), time.monotonic() + PATIENCE
        guess = {"premises": asdict(premises), "outline": _outline(premises), "deadline": deadline}
        control.sendall(json.dumps(guess).encode() + b"\n")
        trouble = warm.load(premises.required, premises.preload)
        if is_readable(control, max(0, deadline - time.monotonic()) + 1):  # A claim may be on its way.
            for stream, fd in zip((1, 2), socket.recv_fds(control, 1, 2)[1], strict=True):
                os.dup2(fd, stream)
                os.close(fd)
            warm.serve(control, caller_pid, trouble)


def claim(wanted: Premises) -> HeadStart | None:
    """In the caller. Which variables matter is known only once the process is ready, so that check remains."""
    starter = sys.modules.get("flytekitplugins_elastic_head_start")
    if not (started := starter and starter.take()):
        return None
    process, control = started
    try:
        control.settimeout(GUESS_TIMEOUT)
        with control.makefile("rb") as lines:
            guess = json.loads(lines.readline())
        control.settimeout(None)
        if differing := first_difference(guess["outline"], _outline(wanted)):
            reason = f"{differing} differs"
        elif time.monotonic() > guess["deadline"]:
            reason = f"the first call came after {PATIENCE} s"
        else:
            socket.send_fds(control, [b"c"], [1, 2])
            return HeadStart(process, control, Premises(**guess["premises"]))
    except (OSError, ValueError):
        reason = "it does not answer"
    log_replacement(reason)
    process.kill()
    process.wait()
    control.close()
    return None


def log_replacement(reason: str) -> None:
    logger.info("the warm process that started with this script is replaced, since %s", reason)


def _outline(premises: Premises) -> dict[str, object]:
    """What can be compared without waiting for the imports."""
    cwd, packages = os.getcwd(), [name.partition(".")[0] for name in premises.required]
    return {
        **premises.traits,
        "OMP_NUM_THREADS": premises.env.get("OMP_NUM_THREADS"),
        "the working directory": cwd,
        "sys.path": [str(entry) for entry in sys.path if entry != cwd],  # flytekit adds that entry for each task.
        **{f"the location of {name}": getattr(importlib.util.find_spec(name), "origin", None) for name in packages},
    }
