"""Keeps a standby's set-up from disturbing the round that trains, and from building on what that round changes."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from ...system import pause
from .effects import audit_handlers, unaudited_calls
from .files import FileGuard
from .gpus import gpu_calls, measure_room
from .peers import PeerGuard
from .spies import Observer, Spies
from .variables import variable_reads


class Guard:
    """A standby worker installs one before the program starts, and lifts it when it is promoted.

    `wait(where)` tells the agent that the worker "has paused `where`", and returns once it is promoted. It is called
    at most once, in whichever of the program's threads pauses first, and nothing that it does is guarded.
    """

    def __init__(self, wait: Callable[[str], None]) -> None:
        self._wait, self._lifted = wait, threading.Event()
        self._first_to_pause, self._lifting = threading.Lock(), threading.RLock()
        self._thread = threading.local()
        self._files, self._peers = FileGuard(self._pause), PeerGuard(self._pause, self._lifted)
        self._spies, self._handlers = Spies(), dict[str, Callable[..., object]]()
        self._undo = contextlib.ExitStack()
        self._lost_lock: str | None = None

    def install(self) -> None:
        handlers, observe = self._handlers, self._observe

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and (handler := handlers.get(event)):  # Python never removes a hook, so this is all.
                observe(handler, *arguments)

        self._spy_on(gpu_calls(measure_room(), self._pause))
        self._spies.after_import("torch", self._guard_torch)
        self._spy_on(unaudited_calls(self._files, self._pause))
        self._spy_on(variable_reads(self._pause))
        handlers.update(audit_handlers(self._files, self._pause))
        sys.addaudithook(audit)
        pause.use(partial(observe, self._pause), observe)

    def stale_read(self) -> str | None:
        """Why this standby must not go on, or None. Any thread may ask. The answer holds once training has ended."""
        if self._lost_lock:
            return f"it had to give up its lock on {self._lost_lock} when it paused"
        was_inside, self._thread.is_inside = getattr(self._thread, "is_inside", False), True
        try:
            return self._files.reads.first_stale()
        finally:
            self._thread.is_inside = was_inside

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        """Around `stale_read` and `lift`. A thread that paused in between would give up its locks, and then go on."""
        with self._lifting:
            yield

    def lift(self) -> None:
        """Any thread may call it, and more than once. The variables must have their final values by then."""
        with self._lifting:
            self._handlers.clear()
            pause.use(None, None)
            self._spies.remove()
            self._undo.close()
            self._lifted.set()

    def remove_temporary_files(self) -> None:
        """Of a standby that is given up. It is killed, and so never gets to remove them itself."""
        self._observe(self._files.remove_own)

    def _guard_torch(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self._spy_on(self._peers.calls())
        # A program that never uses `checkpoint` would train a second time.
        hook = register_optimizer_step_pre_hook(lambda *_: self._observe(self._pause, "before its first step"))
        self._undo.callback(hook.remove)

    def _spy_on(self, calls: Iterable[tuple[str, str, Observer]]) -> None:
        for module, path, observer in calls:
            self._spies.on(module, path, partial(self._observe, observer))

    def _observe(self, observer: Callable[..., object], *arguments: Any) -> None:
        if getattr(self._thread, "is_inside", False) or self._lifted.is_set():
            return
        self._thread.is_inside = True
        try:
            observer(*arguments)
        finally:
            self._thread.is_inside = False

    def _pause(self, where: str) -> None:
        with self._lifting:
            if self._lifted.is_set():
                return
            self._lost_lock = self._files.give_up_locks() or self._lost_lock
        if self._first_to_pause.acquire(blocking=False):
            self._peers.tell_of_pause()
            self._wait(where)
            self.lift()
        self._lifted.wait()
