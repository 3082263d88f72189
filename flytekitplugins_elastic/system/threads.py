"""Threads, tasks and event loops that cannot die unnoticed.

Whatever is started here inherits its starter's context, and with it the handler that hears of a crash.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from .log import logger

T = TypeVar("T")

on_crash: ContextVar[Callable[[str, BaseException], None]] = ContextVar("on_crash")
"""Takes the name of what died, and its error. It is called from any thread."""

_tasks: set[asyncio.Task[Any]] = set()
"""A loop holds its tasks only weakly."""


def start_thread(name: str, target: Callable[..., object], *args: Any) -> threading.Thread:
    def run() -> None:
        try:
            target(*args)
        except BaseException as error:
            _report_crash(f"the {name} thread", error)

    thread = threading.Thread(target=copy_context().run, args=(run,), name=f"elastic-{name}", daemon=True)
    thread.start()
    return thread


def start_task(name: str, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    def ended(task: asyncio.Task[T]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report_crash(f"the {name} task", error)

    _tasks.add(task := asyncio.create_task(coroutine, name=name))
    task.add_done_callback(ended)
    return task


async def in_thread(name: str, function: Callable[..., T], *args: Any) -> T:
    """Unlike with `asyncio.to_thread`, a call that never returns keeps neither the loop nor the process from ending."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def call() -> None:
        try:
            done.set_result(function(*args))
        except Exception as error:
            done.set_exception(error)

    finished, on_loop = asyncio.Event(), loop_caller()
    done.add_done_callback(lambda _: on_loop(finished.set))
    start_thread(name, call)
    await finished.wait()
    return done.result()


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """As `asyncio.gather`, but the first error ends the others."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running)


async def within(seconds: float | None, awaitable: Awaitable[T]) -> T:
    """As `asyncio.wait_for`, which before Python 3.12 drops a cancellation that comes together with the result."""
    if seconds is None:
        return await awaitable
    task = asyncio.ensure_future(awaitable)
    try:
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise asyncio.TimeoutError
        return task.result()
    finally:
        task.cancel()


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await within(seconds, event.wait())
    return event.is_set()


def loop_caller(loop: asyncio.AbstractEventLoop | None = None) -> Callable[..., None]:
    """Gives a function by which any thread has this loop make a call. It does nothing once the loop is closed."""
    target, context = loop or asyncio.get_running_loop(), copy_context()

    def call(function: Callable[..., object], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):
            target.call_soon_threadsafe(function, *args, context=context)

    return call


class LoopThread:
    """An event loop on a thread of its own, since the thread that wants one may be running another."""

    def __init__(self, name: str) -> None:
        self._name, self._loop, self._closing = name, asyncio.new_event_loop(), asyncio.Event()
        self._loop.set_exception_handler(self._on_error)
        self.call = loop_caller(self._loop)
        self._thread = start_thread(name, self._run)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancels what is still running."""
        self.call(self._closing.set)
        self._thread.join(5)

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._closing.wait())
            while tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(tasks, timeout=0.1))

    def _on_error(self, _: object, details: dict[str, Any]) -> None:
        if "handle" in details and "exception" in details:
            _report_crash(f"the {self._name} loop", details["exception"])
        else:
            logger.debug("the %s loop says: %s", self._name, details)


def _report_crash(what: str, error: BaseException) -> None:
    if handler := on_crash.get(None):
        handler(what, error)
    else:
        logger.error("%s died", what, exc_info=error)
