"""A worker's life: take on the caller's surroundings, run the work, say how it went."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import io
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec

from ... import progress
from . import failures, transport
from .wire import Descriptors, Surroundings, WorkerEvent

DUMP_STACKS = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
LINGER = 1.0
"""A rank that closed its sockets at once could fail a peer that is still in the last collective."""

extra_fds: Sequence[int] = ()


def run(request: Surroundings, files: Descriptors, extra: Sequence[int], forked_from_caller: bool) -> NoReturn:
    global extra_fds
    extra_fds, pid = extra, os.getpid()

    def tell(note: WorkerEvent) -> None:
        _flush()
        os.write(files.notes, msgspec.json.encode(note) + b"\n")

    try:
        _adopt(request, files)
        _reseed(keep_chosen_seed=forked_from_caller)
        progress.report_to(progress.ProgressCounter(files.progress), lambda: tell(WorkerEvent("progress")))
        work = transport.load_work(files.work, reimport_main=not forked_from_caller)
        _keep_process_groups_of_ddp()
        if request.is_program:
            _run_program(work)
        elif request.rank == 0:
            transport.dump_result(work(), files.result)
        else:
            work()
    except BaseException as error:
        if os.getpid() != pid:  # The user's own fork has unwound to here.
            os._exit(failures.exit_status(error))
        failure = failures.describe_exception(error, request.rank, request.host)
        with contextlib.suppress(Exception):  # The agent can do without: it has the description.
            transport.dump_result(error, files.result)
        with contextlib.suppress(OSError):
            tell(WorkerEvent("failed", failure=failure))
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
    threading._shutdown()  # type: ignore[attr-defined]  # Its threads may be doing the real work.


def _adopt(request: Surroundings, files: Descriptors) -> None:
    for target, fd in enumerate((files.stdin, files.stdout, files.stderr)):
        os.dup2(fd, target)
        os.close(fd)
    for fd in (files.notes, files.request, files.work, files.result, files.progress, files.stacks):
        os.set_inheritable(fd, False)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    os.environ.clear()
    os.environ.update(request.env)
    os.chdir(request.cwd)
    sys.path[:], sys.argv[:] = request.path, request.argv
    for entry in sys.path:  # Not the whole cache: freeing it would copy thousands of shared pages.
        sys.path_importer_cache.pop(entry, None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2)
    signal.signal(DUMP_STACKS, _stand_still)
    faulthandler.register(DUMP_STACKS, files.stacks, all_threads=True, chain=True)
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


def _keep_process_groups_of_ddp() -> None:
    """Avoids a deadlock in torch that ends many a function with `destroy_process_group()`.

    DDP then holds the group's last reference. Freeing it joins gloo's threads with the GIL held,
    while one of them may still need the GIL to free the last gradient.
    """
    import torch

    kept = set()

    def keep(parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel):
            kept.add(vars(parent).get("process_group"))

    torch.nn.modules.module.register_module_module_registration_hook(keep)


def _clean_up() -> None:
    """What Python does at exit, less the second that it takes to tear torch down."""
    with contextlib.suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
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
