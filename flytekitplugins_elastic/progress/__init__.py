"""How a worker tells its agent that it makes progress: `heartbeat()`, `log_metrics()`, saves and resumes."""

from __future__ import annotations

import numbers
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ..system import cuda
from .counter import TRACE_SIZE, Cell, ProgressCounter

VerdictKind = Literal["verified", "inexact", "batch"]
"""The steps that a resume did again were the same, or they differed, or the global batch has changed."""

_reporting: tuple[ProgressCounter, Callable[[], None]] | None = None
_on_verdict: Callable[[VerdictKind, int, str], None] | None = None
_on_their_way: deque[tuple[str, int, Any, Any]] = deque()
"""Values that a GPU has yet to copy here, each with the event that follows its copy."""


def report_to(
    counter: ProgressCounter, on_first_beat: Callable[[], None], on_verdict: Callable[[VerdictKind, int, str], None]
) -> None:
    global _reporting, _on_verdict
    _reporting, _on_verdict = (counter, on_first_beat), on_verdict


def own_counter() -> ProgressCounter | None:
    return _reporting[0] if _reporting else None


def trace_memory() -> memoryview:
    return _reporting[0].trace if _reporting else memoryview(bytearray(TRACE_SIZE))


def tell_verdict(kind: VerdictKind, step: int, text: str) -> None:
    """On a resume, for the log and the report."""
    if _on_verdict:
        _on_verdict(kind, step, text)


def heartbeat() -> None:
    """Tells the agent that this worker makes progress. Outside an Elastic task it does nothing."""
    if _reporting is not None:
        counter, on_first_beat = _reporting
        counter.beat()
        if counter.beats == 1:
            on_first_beat()


def log_metrics(values: Mapping[str, Any], step: int) -> None:
    """Adds numbers or scalar tensors to the report's curves, and counts as a heartbeat. It never waits for a GPU."""
    if not (type(step) is int or isinstance(step, numbers.Integral)) or not 0 <= step < 2**53:
        raise ValueError(f"step={step!r} is not valid: use a whole number, 0 or more.")
    for name, value in values.items():
        if not isinstance(name, str):
            raise TypeError(f"log_metrics cannot use {name!r} as a name: use a text.")
        if type(value) is not float and not _is_scalar(value):
            what = f"{type(value).__name__} of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise TypeError(
                f"log_metrics cannot draw {name!r}, which is {what:.100}: pass a number or a scalar tensor."
            )
        if _reporting is None:
            continue
        if getattr(value, "is_cuda", False):
            _start_copy(name, step, value)
        else:
            _reporting[0].write(name, step, value.item() if hasattr(value, "item") else value)
    if _reporting is not None:
        _reporting[0].note_step(Cell.LOGGED_STEP, step)
        collect_gpu_values()
        heartbeat()


def scalars_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): value for name, value in values.items() if _is_scalar(value)}


def _is_scalar(value: Any) -> bool:
    if hasattr(value, "numel"):
        return bool(value.numel() == 1 and not value.is_complex())
    return isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and value.dtype.kind in "biuf")


def collect_gpu_values() -> None:
    while _reporting and _on_their_way and _on_their_way[0][3].query():
        name, step, value, _ = _on_their_way.popleft()
        _reporting[0].write(name, step, value.item())


def note_save(step: int) -> None:
    if _reporting is not None:
        _reporting[0].note_step(Cell.SAVED_STEP, step)
    heartbeat()


def keep_alive() -> None:
    """For a wait that is no hang. Unlike a heartbeat, it does not start the clock."""
    if _reporting is not None and _reporting[0].beats:
        _reporting[0].beat()


def _start_copy(name: str, step: int, value: Any) -> None:
    local = value.to_local() if hasattr(value, "to_local") else value  # A DTensor, such as FSDP's gradient norm.
    copy = local.detach().to("cpu", non_blocking=True)
    _on_their_way.append((name, step, copy, cuda.record_event(local.device)))
