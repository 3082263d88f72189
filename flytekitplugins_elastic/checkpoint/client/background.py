"""Copies weights and the optimizer's state during the next forward and backward pass.

Nothing is assumed about when a tensor changes. It is left for later only if it kept its mark up to the optimizer's step
the last time, and the save counts only if it still has the mark once it is copied.
"""

from __future__ import annotations

import ctypes
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...system import cuda
from ...system.log import logger
from ..format import cow
from ..format.messages import SMALL_PART

WORTH_A_THREAD = 2 << 20

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each target, with its source."""


class BackgroundCopy:
    def __init__(self) -> None:
        self.seconds_waited = 0.0
        self.is_lost = False
        """The last save did not count."""
        self._marked: dict[torch.UntypedStorage, tuple[torch.Tensor, cow.Mark | None]] = {}
        self._lasts: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self._running: Future[bool] | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._is_hooked = False

    def choose(self, tensors: Sequence[torch.Tensor], indices: Iterable[int]) -> set[int]:
        """Those of the indices whose copy can wait."""
        large = {i: tensors[i] for i in indices if tensors[i].nbytes > SMALL_PART and _is_plain(tensors[i])}
        if sum(tensor.nbytes for tensor in large.values()) < WORTH_A_THREAD:
            return set()
        if not self._is_hooked:
            self._is_hooked = True
            register_optimizer_step_pre_hook(torch.compiler.disable(_hook_for(weakref.ref(self))))
        later = set()
        for index, tensor in large.items():
            if self._lasts.get(storage := tensor.untyped_storage(), True):
                self._marked[storage] = tensor.detach(), (mark := cow.mark(tensor))
                if mark and storage in self._lasts:
                    later.add(index)
        return later

    def start(self, copies: Copies, end: Callable[[bool], None]) -> None:
        """`end` runs on the thread, and is told whether the copies are of the state that was saved."""
        marked = [self._marked[source.untyped_storage()] for _, source in copies]
        wait_for_gpus = cuda.copy_beside([pair for pair in copies if pair[1].is_cuda])
        # By address, since torch's copy would take the threads that training uses.
        spans = [(to.data_ptr(), cow.address_of(source), source.nbytes) for to, source in copies if source.is_cpu]

        def copy(_held: Copies) -> bool:
            is_whole = False
            try:
                for span in spans:
                    ctypes.memmove(*span)
                wait_for_gpus()
                is_whole = all(cow.has_mark(*each) for each in marked)
            finally:
                end(is_whole)
            return is_whole

        self._thread = self._thread or ThreadPoolExecutor(1, "flyte-elastic-save")
        self._running = self._thread.submit(copy, copies)

    def finish(self, is_stepping: bool = False) -> None:
        """Before the optimizer's step, and before any other use of checkpoints."""
        if running := self._running:
            began, self._running, self.is_lost = time.perf_counter(), None, True
            self.is_lost = not running.result()
            self.seconds_waited += time.perf_counter() - began
            if self.is_lost:
                logger.info("a save is skipped, since a tensor changed while it was copied: it is now copied at once")
        while self._marked:
            storage, marked = self._marked.popitem()
            self._lasts[storage] = cow.has_mark(*marked)
            if self._lasts[storage] and not is_stepping:  # With no step that waits, nothing may be left for later.
                del self._lasts[storage]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _hook_for(reference: weakref.ref[BackgroundCopy]) -> Callable[..., Any]:
    def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (background := reference()) is None:
            return None
        if (closure := kwargs.get("closure")) is None:
            return background.finish(is_stepping=True)

        def passes() -> Any:  # Lightning's forward and backward pass run inside the step.
            loss = closure()
            background.finish(is_stepping=True)
            return loss

        return args, kwargs | {"closure": passes}

    return before_step
