"""Every call that this package makes to CUDA.

Each names its device. A program need not call `set_device`, and a call without one would then make a context on GPU 0.
torch is imported on first use, since the program may have variables to set before that.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .log import logger

if TYPE_CHECKING:
    import torch

_FOR_EVERY_GPU = 1
"""cudaHostRegisterPortable."""


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()  # Unlike is_available(), this leaves CUDA unstarted.


def is_initialized() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def has_started() -> bool:
    """Whether this process has used CUDA in any way, after which its forks cannot."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return is_initialized()  # torch's builds for other GPUs have other drivers.
    # `is_available()` starts the driver, and torch keeps no note of that. Until then, the driver refuses every call.
    return is_initialized() or not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def gpus_in_use() -> list[torch.device]:
    """Those on which this process has had tensors, with the fullest first."""
    if not is_initialized():
        return []
    import torch

    reserved = {index: torch.cuda.max_memory_reserved(index) for index in range(count_gpus())}
    return [torch.device("cuda", index) for index in sorted(reserved, key=lambda i: -reserved[i]) if reserved[index]]


def reserved_bytes() -> int | None:
    """The most that torch has held on any one GPU. None if this process has not started CUDA."""
    if not is_initialized():
        return None
    return max((int(sys.modules["torch"].cuda.max_memory_reserved(gpu)) for gpu in gpus_in_use()), default=0)


def wait_for_kernels() -> None:
    for gpu in gpus_in_use():
        sys.modules["torch"].cuda.synchronize(gpu)


def pin(memory: torch.Tensor, gpu: torch.device) -> Callable[[], None]:
    """Lets GPUs write to this host memory directly, about four times as fast. The result undoes that."""
    import torch

    runtime = torch.cuda.cudart()
    with torch.cuda.device(gpu):
        status = int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _FOR_EVERY_GPU))
    if status:
        logger.warning("checkpoint memory cannot be pinned (CUDA error %d), so saves will be slower", status)
        # CUDA keeps the error for the next kernel's launch, and torch has no other way to clear it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=gpu)
        return lambda: None

    def unpin() -> None:
        with torch.cuda.device(gpu):
            runtime.cudaHostUnregister(memory.data_ptr())

    return unpin


def record_event(gpu: torch.device) -> Any:
    """It is complete once the copies and kernels that have been queued so far are."""
    import torch

    return torch.cuda.current_stream(gpu).record_event()


def wait_for_copies(gpus: Iterable[torch.device]) -> None:
    for event in [record_event(gpu) for gpu in gpus]:
        event.synchronize()


def copy_beside(copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
    """Fills host tensors from GPUs, after the kernels queued so far and beside later ones. The result waits."""
    import torch

    events = []
    for gpu in dict.fromkeys(source.device for _, source in copies):
        (stream := _side_stream(gpu)).wait_event(record_event(gpu))
        with torch.cuda.stream(stream), torch.inference_mode():
            for target, source in (pair for pair in copies if pair[1].device == gpu):
                target.copy_(source, non_blocking=True)
        events.append(stream.record_event())

    def wait() -> None:
        for event in events:
            event.synchronize()

    return wait


@functools.cache
def _side_stream(gpu: torch.device) -> Any:
    return sys.modules["torch"].cuda.Stream(gpu)


def has_graphs() -> bool:
    """Whether the program holds a CUDA graph, whose replays write to tensors without torch's knowledge."""
    kind = sys.modules["torch"].cuda.CUDAGraph
    return _has_instances(kind, sys.getrefcount(kind))


@functools.lru_cache(1)
def _has_instances(kind: type, _references: int) -> bool:
    """Each instance refers to its class, so the search is repeated only when the count of references changes."""
    return any(issubclass(type(each), kind) for each in gc.get_referrers(kind))


def generator_states() -> list[torch.Tensor]:
    """Of every GPU, which needs no context. They start at this worker's own, which may be another after a restart."""
    return [sys.modules["torch"].cuda.get_rng_state(index) for index in _from_own_gpu()] if is_initialized() else []


def set_generator_states(states: Sequence[torch.Tensor]) -> None:
    import torch

    for index, state in zip(_from_own_gpu() if states else (), states, strict=False):
        torch.cuda.set_rng_state(state, index)


def _from_own_gpu() -> list[int]:
    count, own = count_gpus(), int(os.environ.get("LOCAL_RANK", 0))
    return [(own + ahead) % count for ahead in range(count)]
