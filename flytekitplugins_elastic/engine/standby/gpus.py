"""How far a standby may go on a GPU that training uses. NVML tells, which starts no CUDA."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import Any

from .spies import Observer, SpiedCall

CONTEXT = 2 << 30
"""A context with a communicator takes 0.5 to 1.6 GB."""
SMALL_TENSORS = 256 << 20
MARGIN = 0.1
"""Of a GPU's memory, left for training to grow into."""


class GpuRoom(IntEnum):
    NONE = 0
    FOR_A_CONTEXT = 1
    AMPLE = 2


def room_on(total: int, used: int, is_exclusive: bool, workers: int) -> GpuRoom:
    """Set-up takes no more than training has, since training has been through the same set-up."""
    free = total - used - MARGIN * total
    if is_exclusive or free < workers * (CONTEXT + SMALL_TENSORS):
        return GpuRoom.NONE
    return GpuRoom.AMPLE if free >= used + workers * CONTEXT else GpuRoom.FOR_A_CONTEXT


def measure_room() -> GpuRoom:
    """Of the fullest GPU, since the program has yet to pick its own."""
    import pynvml  # type: ignore[import-untyped]

    from ...system.nvml import visible_gpus

    try:
        pynvml.nvmlInit()
        handles = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")).values()
        workers = -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // max(1, len(handles)))
        rooms = []
        for handle in handles:
            memory, mode = pynvml.nvmlDeviceGetMemoryInfo(handle), pynvml.nvmlDeviceGetComputeMode(handle)
            rooms.append(room_on(memory.total, memory.used, mode != pynvml.NVML_COMPUTEMODE_DEFAULT, workers))
        return min(rooms, default=GpuRoom.NONE)
    except Exception:  # There is no driver, or pynvml tells of an old one with no NVMLError.
        return GpuRoom.NONE
    finally:
        with contextlib.suppress(Exception):
            pynvml.nvmlShutdown()


def gpu_calls(room: GpuRoom, pause: Callable[[str], None]) -> Iterator[tuple[str, str, Observer]]:
    """The arguments of `Spies.on`."""
    allocated = 0

    def allocate(devices: Iterable[object], tensors: Callable[[], Iterable[Any]]) -> None:
        nonlocal allocated
        if any(map(_means_a_gpu, devices)):
            allocated += sum(each.numel() * each.element_size() for each in tensors() if not each.is_cuda)
            if allocated > SMALL_TENSORS:
                pause("before its first large allocation, for lack of room on a GPU")

    def make(name: str, call: SpiedCall) -> None:
        torch = sys.modules["torch"]
        device = torch.get_default_device() if call.kwargs.get("device") is None else call.kwargs["device"]
        options = {"dtype": call.kwargs.get("dtype"), "device": "meta"}
        options |= {key: call.kwargs[key] for key in ("size", "fill_value") if key in call.kwargs}
        allocate([device], lambda: [getattr(torch, name)(*call.args, **options)])

    for module, name in (
        ("torch.cuda", "mem_get_info"),
        ("torch.accelerator", "get_memory_info"),
        ("pynvml", "nvmlDeviceGetMemoryInfo"),
    ):
        yield module, name, lambda _: pause("where it reads a GPU's free memory")
    if room is GpuRoom.NONE:
        yield "torch.cuda", "_lazy_init", lambda _: pause("before it starts CUDA, for lack of room on a GPU")
    if room is GpuRoom.FOR_A_CONTEXT:
        yield (
            "torch",
            "Tensor.to",
            lambda call: allocate([*call.args[1:2], call.kwargs.get("device")], lambda: call.args[:1]),
        )
        yield "torch", "Tensor.cuda", lambda call: allocate(["cuda"], lambda: call.args[:1])
        yield "torch.nn", "Module.to_empty", lambda call: allocate([call.kwargs.get("device")], call.args[0].parameters)
        for name in ("empty", "zeros", "ones", "full", "rand", "randn"):
            yield "torch", name, partial(make, name)


def _means_a_gpu(value: object) -> bool:
    """An index, a name, a device, or a tensor whose device is meant."""
    return type(value) is int or str(getattr(value, "device", value)).startswith("cuda")
