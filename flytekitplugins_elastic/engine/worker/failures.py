"""Turns an exception or an exit status into a `Failure` that other nodes can read."""

from __future__ import annotations

import os
import re
import signal
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from ..protocol.messages import Failure
from ..protocol.texts import MAX_MESSAGE, MAX_NAME, MAX_TRACE, shorten

OUR_CODE = str(Path(__file__).parents[2]) + os.sep
_COLLECTIVE_TROUBLE = re.compile(
    r"gloo|nccl|process group watchdog|closed by peer|reset by peer|Dist(Network|Store|Backend)Error", re.I
)
_OWN_TROUBLE = re.compile(
    r"(?i:(cuda|hip) (error|failure)|out of memory|nvlink error|invalid (usage|argument).*NCCL version)|\b(ECC|Xid)\b"
    r"|nccl(UnhandledCudaError|InvalidUsage|InvalidArgument)|creating shared memory segment"
    r"|NCCL built in|no GPUs found"
)
"""NCCL also reports what has gone wrong with a rank's own GPU, memory or call, and that is a cause."""
_EXCEPTION_LINE = re.compile(r"^(?:\[rank\d+\]: )?[\w.]+(?:Error|Exception)\b")
_NATIVE_LOG_LINE = re.compile(r"\[[IW]\d+ [\d:.]+ | NCCL (INFO|WARN) ")
OUT_OF_MEMORY = "It ran out of memory: raise the task's memory limit, or use less."


class SetupError(Exception):
    """The task cannot start as it is written. Its message is all that the user needs."""


class UnguardedCall(BaseException):
    """A `SetupError` that the script's own `except Exception` cannot swallow."""


class UnpicklableResultError(SetupError):
    def __init__(self, error: Exception) -> None:
        super().__init__(
            f"rank 0 returned a value that cannot be sent to the task's caller: {error}. Return plain data, tensors, "
            "modules or files."
        )


class Recoverable(Exception):  # noqa: N818
    """Wraps an exception after which the whole task is worth trying again."""


def describe_exception(error: BaseException, rank: int | None, host: str) -> Failure:
    now = time.time()
    recoverable = isinstance(error, Recoverable)
    error = unwrap(error)
    if isinstance(error, SetupError | UnguardedCall):
        return Failure("setup", shorten(str(error), MAX_MESSAGE), now)
    texts = [shorten(repr(link), MAX_TRACE) for link in _chain(error) if isinstance(link, RuntimeError)]
    symptom = _is_symptom(*reversed(texts))
    if isinstance(error, SystemExit):
        message = f"called sys.exit({error.code!r})" + ("" if exit_status(error) else " instead of returning")
        message = shorten(message, MAX_MESSAGE)
        return Failure("exit", message, now, host, rank, trace=_trace(error), symptom=symptom)
    return Failure(
        kind="exception",
        message=shorten("".join(traceback.format_exception_only(error)).partition(": ")[2].strip(), MAX_MESSAGE),
        time=now,
        host=host,
        rank=rank,
        type_module=shorten(str(type(error).__module__), MAX_NAME),
        type_name=shorten(type(error).__qualname__, MAX_NAME),
        trace=_trace(error),
        recoverable=recoverable,
        symptom=symptom,
    )


def describe_exit(
    status: int, rank: int, host: str, output: str, abort_reason: str, is_program: bool, has_oom_kill: bool = False
) -> Failure:
    if status >= 0:
        message = f"exited with status {status}" + ("" if is_program else " before the task's function returned")
    else:
        known = -status in signal.Signals.__members__.values()
        name = signal.Signals(-status).name if known else f"signal {-status}"
        hints = {"SIGKILL": OUT_OF_MEMORY * has_oom_kill, "SIGBUS": "This often means that /dev/shm or a disk is full."}
        message = f"was killed by {name}. {hints.get(name, '')}".strip()
    # NCCL's watchdog aborts the survivors, and a program only shows its exception as text.
    evidence = _last_error(output) if is_program and status > 0 else ""
    if status == -signal.SIGABRT and abort_reason:
        message, evidence = f"{message} {abort_reason}", abort_reason
    return Failure("exit", message, time.time(), host, rank, output=output, symptom=_is_symptom(evidence))


def unwrap(error: BaseException) -> BaseException:
    return error.args[0] if isinstance(error, Recoverable) else error


def exit_status(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code if isinstance(code, int) else int(code is not None)


def _chain(error: BaseException) -> Iterator[BaseException]:
    link: BaseException | None = error
    for _ in range(10):
        if link is not None:
            yield link
            link = link.__cause__ or link.__context__


def _trace(error: BaseException) -> str:
    """The traceback without our frames, and without the message, which is shown first."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [f for f in summary.stack if not f.filename.startswith((OUR_CODE, "<frozen "))]
    text = "".join(summary.format()).removesuffix("".join(summary.format_exception_only()))
    return shorten(text.rstrip(), MAX_TRACE)


def _last_error(output: str) -> str:
    """Without NCCL's log lines, since it warns at every exit that skips `destroy_process_group()`."""
    lines = [line for line in output.splitlines() if not _NATIVE_LOG_LINE.search(line)]
    starts = [index for index, line in enumerate(lines) if _EXCEPTION_LINE.match(line)]
    return "\n".join(lines[starts[-1] if starts else -3 :])


def _is_symptom(*errors: str) -> bool:
    """Of errors that led to each other, the earliest that tells anything decides."""
    for text in errors:
        if _OWN_TROUBLE.search(text):
            return False
        if _COLLECTIVE_TROUBLE.search(text):
            return True
    return False
