"""A worker's life: take on the caller's surroundings, run the work, say how it went."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import msgspec

from ... import progress
from ...progress.counter import Cell, ProgressCounter
from ...system import cuda
from ...system.memory import read_all
from ..standby import promotion
from . import cold_start, ending, failures, torch_workarounds, transport, user_modules, watcher
from .imports import generators, hook, loader
from .imports.footprint import Footprint
from .imports.recorder import Recorder
from .wire import Descriptors, Surroundings, WorkerEvent

DUMP_STACKS = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
LINGER = 1.0
"""A rank that closed its sockets at once could fail a peer that is still in the last collective."""

extra_fds: Sequence[int] = ()
_events_fd: int | None = None
_events_lock = threading.RLock()


def remove_afterwards(*folders: str) -> None:
    """Has the agent remove what is empty of these folders once this worker has ended, however it ends."""
    tell(WorkerEvent("scratch", folders=folders))


def tell(event: WorkerEvent) -> None:
    assert _events_fd is not None, "only a worker has an agent"
    ending.flush_output()
    with _events_lock, open(_events_fd, "wb", closefd=False) as events:
        events.write(msgspec.json.encode(event) + b"\n")


def _tell_verdict(kind: progress.VerdictKind, step: int, text: str) -> None:
    tell(WorkerEvent(kind, step, verdict=text))


def main() -> NoReturn:
    """Where a worker that starts over comes in."""
    descriptors = Descriptors(*map(int, sys.argv[2:]))
    run(Surroundings.decode(read_all(descriptors.surroundings)), descriptors, (), forked_from_caller=False)


def run(
    surroundings: Surroundings, descriptors: Descriptors, extra: Sequence[int], forked_from_caller: bool
) -> NoReturn:
    global extra_fds, _events_fd
    extra_fds, _events_fd, pid = extra, descriptors.events, os.getpid()
    try:
        counter = ProgressCounter(descriptors.progress)
        _adopt(surroundings, descriptors, counter)
        generators.reseed(keep_chosen_seed=forked_from_caller)
        if forked_from_caller:
            _set_thread_count()
        progress.report_to(counter, lambda: tell(WorkerEvent("progress")), _tell_verdict)
        if surroundings.is_epilogue:
            transport.load_epilogue(descriptors.work)()
        else:
            if surroundings.is_standby:
                promotion.begin()
            if surroundings.rank >= 0:
                watcher.start(counter, tell, may_call_us=forked_from_caller)
            _work(surroundings, descriptors, forked_from_caller)
        ending.join_threads(tell)  # They may be doing the real work, or writing a file that the work has returned.
    except BaseException as error:
        if os.getpid() != pid:  # The user's own fork has unwound to here.
            os._exit(failures.exit_status(error))
        failed_at, failure = time.monotonic(), failures.describe_exception(error, surroundings.rank, surroundings.host)
        with contextlib.suppress(Exception):  # The agent can do without: it has the description.
            transport.dump_result(error, descriptors.result)
        with contextlib.suppress(OSError):
            tell(WorkerEvent("failed", failure=failure, time=failed_at))
        if surroundings.is_program:
            _call_excepthook(error)
        with contextlib.suppress(BaseException):
            ending.join_threads(tell)
        ending.clean_up(tell)
        with contextlib.suppress(OSError):
            tell(WorkerEvent("finished"))
        os._exit(1)
    tell(WorkerEvent("returned"))
    ending.clean_up(tell)
    tell(WorkerEvent("finished"))
    time.sleep(LINGER)
    os._exit(0)


def _work(surroundings: Surroundings, descriptors: Descriptors, forked_from_caller: bool) -> None:
    torch_workarounds.apply()
    if surroundings.rank >= 0:
        _watch_imports(surroundings, descriptors)
    if surroundings.is_standby:
        promotion.stand_by(extra_fds[0], lambda news: tell(WorkerEvent("standby", standby=news)))
    work = transport.load_work(descriptors.work, reimport_main=not forked_from_caller)
    if surroundings.is_program:
        work = partial(_run_program, work)
    value = work()
    cuda.wait_for_kernels()  # Queued collectives can fail yet, and other ranks need this one until they are done.
    progress.collect_gpu_values()
    if surroundings.rank == 0 and not surroundings.is_program:
        _dump_result(value, descriptors.result)


def _dump_result(value: object, fd: int) -> None:
    try:
        transport.dump_result(value, fd)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Another round would return the same.
        raise failures.UnpicklableResultError(error) from None


def _watch_imports(surroundings: Surroundings, descriptors: Descriptors) -> None:
    def on_mismatch(variable: str, library: str) -> None:
        # A standby's peers, promoted or not, have taken another way through the set-up than a new worker would.
        starts_over = cold_start.can_start_over() and not surroundings.is_standby
        tell(WorkerEvent("mismatch", variable=variable, library=library, starts_over=starts_over))
        if starts_over:
            cold_start.start_over(surroundings, descriptors)
        threading.Event().wait()  # The agent asks for a new round.

    def report(imports: list[Footprint]) -> None:
        with contextlib.suppress(UnicodeError, TypeError):  # What JSON cannot hold is not imported ahead.
            tell(WorkerEvent("imported", imports=imports))

    if loader.footprints:
        loader.guard.on_mismatch = on_mismatch
        hook.listen(loader.guard)
    if surroundings.tells_imports:
        hook.listen(Recorder(report, user_modules.own_packages))
    os.register_at_fork(after_in_child=partial(hook.stop_listening, None))


def _call_excepthook(error: BaseException) -> None:
    """Python's own would only print what the agent is about to."""
    if sys.excepthook is not sys.__excepthook__ and not isinstance(error, SystemExit):
        with contextlib.suppress(BaseException):
            sys.excepthook(type(error), error, error.__traceback__)


def _run_program(work: Callable[[], object]) -> None:
    sys.excepthook = sys.__excepthook__  # The front end's libraries may have set theirs.
    try:
        work()
    except SystemExit as error:
        if failures.exit_status(error):
            raise


def _adopt(surroundings: Surroundings, descriptors: Descriptors, counter: ProgressCounter) -> None:
    for target, fd in enumerate((descriptors.stdin, descriptors.stdout, descriptors.stderr)):
        if fd != target:
            os.dup2(fd, target)
            os.close(fd)
    for fd in descriptors.kept_by_the_worker:
        os.set_inheritable(fd, False)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    os.environ.clear()
    os.environ.update(surroundings.env)
    os.chdir(surroundings.cwd)
    sys.path[:] = [*surroundings.path, *(entry for entry in loader.added_to_path if entry not in surroundings.path)]
    sys.argv[:] = surroundings.argv
    for entry in sys.path:  # Not the whole cache: freeing it would copy thousands of shared pages.
        sys.path_importer_cache.pop(entry, None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2)
    signal.signal(DUMP_STACKS, partial(_stand_still, counter))
    faulthandler.register(DUMP_STACKS, descriptors.stacks, all_threads=True, chain=True)
    gc.enable()


def _stand_still(counter: ProgressCounter, *_: object) -> None:
    """A hung worker that went on after its dump would move the ranks that have yet to make theirs."""
    while counter.cells[Cell.IS_HALTED]:
        time.sleep(0.05)


def _set_thread_count() -> None:
    """The caller's torch has not read this worker's variable."""
    if (torch := sys.modules.get("torch")) and os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
