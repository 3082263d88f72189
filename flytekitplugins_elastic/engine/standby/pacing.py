"""Keeps standby workers out of the way of those that train, in ways that can be undone without any privilege.

A nice value or SCHED_IDLE would be simpler, but a container's user cannot take either back, and a promoted worker
would train at that priority for good. So standbys are stopped and continued instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from pathlib import Path

from ...system.limits import cpu_throttlings, memory_use

RUN_TIME, STOP_TIME = 0.05, 0.15
MEMORY_RESERVE = 0.1
"""The share of the memory limit that has to stay free."""
FIRST_TO_BE_KILLED = "1000"


async def give_way(send_signal: Callable[[int], None]) -> None:
    """Leaves the standbys a quarter of the time while no core is free, or the container is at its CPU limit."""
    while True:
        throttlings = cpu_throttlings()
        await asyncio.sleep(RUN_TIME)
        if cpu_throttlings() > throttlings or _is_every_core_busy():
            send_signal(signal.SIGSTOP)
            await asyncio.sleep(STOP_TIME)
            send_signal(signal.SIGCONT)


def memory_shortage() -> str:
    used, limit = memory_use()
    return f"{used >> 20:,} MiB of {limit >> 20:,} MiB are in use" if limit - used < MEMORY_RESERVE * limit else ""


def set_expendable(pid: int, is_expendable: bool) -> None:
    """Whether the kernel kills this process first when memory runs out."""
    with contextlib.suppress(OSError):
        score = FIRST_TO_BE_KILLED if is_expendable else Path("/proc/self/oom_score_adj").read_text()
        Path(f"/proc/{pid}/oom_score_adj").write_text(score)


def _is_every_core_busy() -> bool:
    try:
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except OSError:
        return False
    return runnable - 1 > (os.cpu_count() or 1)  # This thread is one of them.
