"""Asks hung workers where they are. faulthandler answers even from inside native code."""

from __future__ import annotations

import asyncio
import linecache
import os
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from ...progress.counter import Cell, ProgressCounter
from ...system.memory import read_all
from ..protocol.messages import Stack
from ..protocol.texts import MAX_STACK, shorten
from ..worker.main import DUMP_STACKS
from .process import Process

ANSWER_TIMEOUT = 3.0
MAX_FRAMES = 12

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OUR_CALLERS = tuple(str(Path(__file__).parents[2] / package) + os.sep for package in ("engine", "flyte1", "flyte2"))


async def collect_stacks(workers: Sequence[tuple[Process, ProgressCounter]]) -> tuple[Stack, ...]:
    stopped = [_is_stopped(process) for process, _ in workers]
    for process, progress in workers:
        progress.cells[Cell.IS_ASKED] = progress.cells[Cell.IS_HALTED] = 1
        process.send_signal(DUMP_STACKS)
        process.send_signal(signal.SIGCONT)  # A stopped process answers first thing when it wakes.
    # A signal handler cannot announce that it has finished, so its file is read until it stops growing.
    deadline = time.monotonic() + ANSWER_TIMEOUT
    dumps: list[bytes] = []
    while time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        earlier, dumps = dumps, [read_all(process.stacks) for process, _ in workers]
        # The thread that tells a worker's collectives needs the GIL, and a worker that has made none may lack it.
        is_told = all(process.collectives is not None or not each.cells[Cell.POLLS] for process, each in workers)
        if all(dumps) and dumps == earlier and is_told:
            break
    texts = [_main_thread(dump.decode(errors="replace")) for dump in dumps]
    return tuple(
        Stack((process.spec.rank,), process.spec.host, text, progress.beats, was_stopped, process.collectives or ())
        for (process, progress), text, was_stopped in zip(workers, texts, stopped, strict=True)
    )


def _is_stopped(process: Process) -> bool:
    try:
        return process.pid is not None and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _main_thread(dump: str) -> str:
    """faulthandler lists the main thread last, and its innermost frame first."""
    frames = []
    for path, line, function in _FRAME.findall(dump.strip().rpartition("\n\n")[2]):
        if path.startswith(_OUR_CALLERS):
            break
        frames.append(f'  File "{path}", line {line}, in {function}\n    {linecache.getline(path, int(line)).strip()}')
    if len(frames) > MAX_FRAMES:
        frames[MAX_FRAMES // 2 : -MAX_FRAMES // 2] = ["  [...]"]
    return shorten("\n".join(reversed(frames)), MAX_STACK) or "  (no answer)"
