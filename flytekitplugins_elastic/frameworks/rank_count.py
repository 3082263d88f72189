"""Shows a loss the number of ranks that the job has at its full size, whether it asks torch or its library.

A loss that is divided by the tokens of the whole step is multiplied by that number, to undo DDP's mean. Code that
exchanges values needs the ranks that are there instead. Of a program that does both, we cannot tell which it means.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import re
import threading
from collections.abc import Iterator
from typing import Any

from torch.distributed import distributed_c10d

from .global_batch import cannot_hold, full_size
from .patches import Method, wrapped

_TRAINERS = ("transformers.trainer.", "trl.trainer.")
"""They multiply the loss by the number, and gather without it."""
_LIBRARIES = (
    *("torch.", "torchmetrics.", "accelerate.", "deepspeed.", "transformers.", "flytekitplugins_elastic."),
    *("lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_utilities."),
)
"""They need it for their collectives."""
_GETTERS = ("get_world_size", "world_size", "num_processes")
_NAMES_THE_NUMBER = re.compile("world_?size|num_(processes|ranks|replicas)", re.IGNORECASE)
_COLLECTIVES = ("all_", "reduce", "broadcast", "gather", "scatter")
_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_RELAYS = (
    *("torch.distributed.distributed_c10d.", "torch.distributed.c10d_logger.", "torch.distributed.nn."),
    *("torch.autograd.function.", "typing_extensions.", "accelerate.accelerator.", "accelerate.utils.operations."),
    *(
        f"{package}.{part}."
        for package in _LIGHTNING
        for part in ("core.module", "strategies", "utilities.distributed")
    ),
    "lightning_utilities.",
)
"""They make a collective on their caller's behalf."""


class RankCount:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._thread = stack, 0
        self._has_read = self._has_exchanged = False
        stack.enter_context(wrapped(distributed_c10d, "_get_group_size", self._size_of_group))
        stack.enter_context(wrapped(distributed_c10d, "_rank_not_in_group", self._note_a_use_of_a_group))

    def watch_accelerate(self, accelerator: Any) -> None:
        from accelerate.state import AcceleratorState, PartialState

        for method in ("gather", "reduce"):  # On a single rank, they do not reach torch.
            self._stack.enter_context(wrapped(accelerator, method, self._note_an_exchange))
        for state in (PartialState, AcceleratorState):
            state.num_processes = property(self._processes_of, lambda each, n: vars(each).update(num_processes=n))
            self._stack.callback(delattr, state, "num_processes")

    def watch_lightning(self, strategy: Any) -> None:
        self._stack.enter_context(wrapped(strategy.cluster_environment, "world_size", lambda ask: self._answer(ask())))

    @contextlib.contextmanager
    def showing(self, is_shown: bool) -> Iterator[None]:
        """To this thread alone."""
        before, self._thread = self._thread, threading.get_ident() if is_shown else 0
        try:
            yield
        finally:
            self._thread = before

    def _size_of_group(self, get_group_size: Method, group: Any) -> int:
        size: int = get_group_size(group)
        return self._answer(size) if group is None or group is distributed_c10d.GroupMember.WORLD else size

    def _processes_of(self, state: Any) -> int:
        if "num_processes" not in vars(state):
            raise AttributeError("num_processes")
        return self._answer(vars(state)["num_processes"])

    def _answer(self, present: int) -> int:
        if self._thread != threading.get_ident():
            return present
        module = next(module for module, function in callers() if function not in _GETTERS)
        if module.startswith(_TRAINERS):
            return full_size(present)
        if module.startswith(_LIBRARIES):
            return present
        self._has_read = True
        self._refuse_both(module)
        return full_size(present)

    def _note_a_use_of_a_group(self, rank_not_in_group: Method, group: Any) -> Any:
        """Each of torch's collectives begins with that check, under whatever name it was imported."""
        if self._thread == threading.get_ident() and next(callers())[1].startswith(_COLLECTIVES):
            return self._note_an_exchange(rank_not_in_group, group)
        return rank_not_in_group(group)

    def _note_an_exchange(self, exchange: Method, *args: Any, **options: Any) -> Any:
        if self._thread == threading.get_ident():
            module = next(module for module, _ in callers() if not module.startswith(_RELAYS))
            self._has_exchanged |= not module.startswith(_TRAINERS + _LIBRARIES)
            self._refuse_both(module)
        return exchange(*args, **options)

    def _refuse_both(self, module: str) -> None:
        if self._has_read and self._has_exchanged:
            cannot_hold(
                f"a loss that both reads the number of ranks and exchanges values between them, as in {module[:-1]}"
            )


def refuse_a_kept_number(loss: Any) -> None:
    """We cannot change what a loss has kept from earlier or takes from the environment, and know it only by name."""
    values: dict[str, Any] = {}
    if isinstance(loss, functools.partial):
        loss, values = loss.func, dict(loss.keywords)
    owner, function = getattr(loss, "__self__", loss), getattr(loss, "forward", loss)
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or f"{function.__module__}.".startswith(_TRAINERS + _LIBRARIES):
        return
    code = function.__code__
    places = {"LOAD_GLOBAL": function.__globals__, "LOAD_ATTR": getattr(owner, "__dict__", {})}
    for each in dis.get_instructions(code):
        if each.opname in places and each.argval in places[each.opname]:
            values[each.argval] = places[each.opname][each.argval]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    kept = [name for name, value in values.items() if type(value) is int and _NAMES_THE_NUMBER.search(name)]
    if name := next(iter(kept), "WORLD_SIZE" if "WORLD_SIZE" in code.co_consts else ""):
        cannot_hold(f"a loss that takes the number of ranks from {name}, and not from dist.get_world_size() each time")


def callers() -> Iterator[tuple[str, str]]:
    """From the nearest outside this package, each as its module, with a dot at the end, and its function."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not (module := f"{frame.f_globals.get('__name__')}.").startswith(f"{__package__}."):
            yield module, frame.f_code.co_name
