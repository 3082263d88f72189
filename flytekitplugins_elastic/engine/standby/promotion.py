"""A standby worker's side of its life: it tells the agent where it has paused, answers its checks, and is promoted."""

from __future__ import annotations

import _thread
import json
import os
import threading
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ...system import cuda
from .guard import Guard

_put_off: list[Callable[[], object]] | None = None
"""None unless this process is a standby."""
_lock = threading.Lock()


class StandbyNews(Struct, frozen=True, omit_defaults=True):
    kind: Literal["paused", "checked", "stale", "promoted"]
    text: str = ""
    """Where it has paused, or why it is stale."""
    gpu_bytes: int | None = None
    """None if it has not started CUDA."""


def encode_order(variables: dict[str, str] | None = None) -> bytes:
    """With the variables that differ in its round, it promotes the standby. Without, it only has it checked."""
    return json.dumps(variables).encode() + b"\n"


def begin() -> None:
    """From here until its promotion, this process is a standby."""
    global _put_off
    _put_off = []


def once_in_a_round(function: Callable[[], object]) -> None:
    """Calls it now, or in a standby, just before the program goes on."""
    with _lock:
        if _put_off is not None:
            return _put_off.append(function)
    function()


def stand_by(orders: int, tell: Callable[[StandbyNews], None]) -> None:
    """Guards the program that this process is about to run. A thread takes the agent's orders from a pipe."""
    is_promoted = threading.Event()

    def wait(where: str) -> None:
        if not is_promoted.is_set():
            tell(StandbyNews("paused", where, cuda.reserved_bytes()))
            is_promoted.wait()

    def promote(variables: dict[str, str]) -> None:
        global _put_off
        os.environ.update(variables)
        tell(StandbyNews("promoted"))  # First, since a program that has not paused may replace this process at once.
        guard.lift()
        with _lock:
            for function in _put_off or ():
                function()
            _put_off = None
        is_promoted.set()

    def take_orders() -> None:
        with lines:
            for variables in map(json.loads, lines):
                with guard.deciding():
                    if not (why := guard.stale_read()) and variables is not None:
                        return promote(variables)
                tell(StandbyNews("stale", why) if why else StandbyNews("checked", gpu_bytes=cuda.reserved_bytes()))
        guard.remove_temporary_files()  # It has been discarded.
        os._exit(0)

    def serve() -> None:
        try:
            take_orders()
        except Exception as error:  # The agent would otherwise wait for a worker that never goes on.
            os.write(2, f"cannot be promoted: {error!r}\n".encode(errors="replace"))
            os._exit(1)

    os.set_inheritable(orders, False)
    lines = open(orders, "rb")  # noqa: SIM115
    guard = Guard(wait)
    _thread.start_new_thread(serve, ())  # `threading` does not list it, so the program finds only its own.
    guard.install()
