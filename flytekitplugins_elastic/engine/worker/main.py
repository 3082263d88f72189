"""A worker's life: take on the caller's surroundings, run the work, say how it went."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec

from ... import progress
from . import failures, interpreter, torch_workarounds, transport
from .wire import Descriptors, Surroundings, WorkerEvent

DUMP_STACKS = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
LINGER = 1.0
"""A rank that closed its sockets at once could fail a peer that is still in the last collective."""

extra_fds: Sequence[int] = ()
_events_fd: int | None = None


def remove_afterwards(*folders: str) -> None:
    """Has the agent remove what is empty of these folders once this worker has ended, however it ends."""
    tell(WorkerEvent("scratch", folders=folders))


def tell(event: WorkerEvent) -> None:
    assert _events_fd is not None, "only a worker has an agent"
    _flush()
    os.write(_events_fd, msgspec.json.encode(event) + b"\n")


def run(
    surroundings: Surroundings, descriptors: Descriptors, extra: Sequence[int], forked_from_caller: bool
) -> NoReturn:
    global extra_fds, _events_fd
    extra_fds, _events_fd, pid = extra, descriptors.events, os.getpid()
    try:
        _adopt(surroundings, descriptors)
        _reseed(keep_chosen_seed=forked_from_caller)
        progress.report_to(progress.ProgressCounter(descriptors.progress), lambda: tell(WorkerEvent("progress")))
        work = transport.load_work(descriptors.work, reimport_main=not forked_from_caller)
        torch_workarounds.apply()
        if surroundings.is_program:
            _run_program(work)
        elif surroundings.rank == 0:
            transport.dump_result(work(), descriptors.result)
        else:
            work()
    except BaseException as error:
        if os.getpid() != pid:  # The user's own fork has unwound to here.
            os._exit(failures.exit_status(error))
        failed_at, failure = time.monotonic(), failures.describe_exception(error, surroundings.rank, surroundings.host)
        with contextlib.suppress(Exception):  # The agent can do without: it has the description.
            transport.dump_result(error, descriptors.result)
        with contextlib.suppress(OSError):
            tell(WorkerEvent("failed", failure=failure, time=failed_at))
        _clean_up()
        os._exit(1)
    tell(WorkerEvent("returned"))
    _clean_up()
    tell(WorkerEvent("finished"))
    time.sleep(LINGER)
    os._exit(0)


def _run_program(work: Callable[[], object]) -> None:
    try:
        work()
    except SystemExit as ending:
        if failures.exit_status(ending):
            raise
    interpreter.join_threads()  # Its threads may be doing the real work.


def _adopt(surroundings: Surroundings, descriptors: Descriptors) -> None:
    for target, fd in enumerate((descriptors.stdin, descriptors.stdout, descriptors.stderr)):
        os.dup2(fd, target)
        os.close(fd)
    for fd in descriptors[descriptors._fields.index("events") :]:
        os.set_inheritable(fd, False)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    os.environ.clear()
    os.environ.update(surroundings.env)
    os.chdir(surroundings.cwd)
    sys.path[:], sys.argv[:] = surroundings.path, surroundings.argv
    for entry in sys.path:  # Not the whole cache: freeing it would copy thousands of shared pages.
        sys.path_importer_cache.pop(entry, None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2)
    signal.signal(DUMP_STACKS, _stand_still)
    faulthandler.register(DUMP_STACKS, descriptors.stacks, all_threads=True, chain=True)
    gc.enable()


def _stand_still(*_: object) -> None:
    """A hung worker that went on after its dump would move the ranks that have yet to make theirs."""
    while True:
        signal.pause()


def _reseed(keep_chosen_seed: bool) -> None:
    """A fork copies every generator, and ranks would draw the same numbers."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        # torch's own seeds have 53 random bits. People choose small ones.
        if not (keep_chosen_seed and torch.initial_seed() < 2**32):
            torch.default_generator.seed()
        if keep_chosen_seed and os.environ.get("OMP_NUM_THREADS", "").isdecimal():
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _clean_up() -> None:
    """What Python does at exit, less the second that it takes to tear torch down."""
    with contextlib.suppress(BaseException):
        interpreter.join_threads()
    with contextlib.suppress(BaseException):
        interpreter.run_exit_handlers()
        # Files that the user left open still hold what was written. Preloaded objects are frozen out of this list.
        for stream in gc.get_objects():
            if type(stream) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
    _flush()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
