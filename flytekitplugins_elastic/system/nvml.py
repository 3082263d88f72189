"""This process's GPUs as NVML knows them, which starts no CUDA. Call `pynvml.nvmlInit` first."""

from __future__ import annotations

from typing import Any

import pynvml  # type: ignore[import-untyped]


def visible_gpus(visible: str | None) -> dict[str, Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES, whose entries are indices, the starts of UUIDs, or MIG devices."""
    every = {str(index): index for index in range(pynvml.nvmlDeviceGetCount())}
    found = {}
    for name in every if visible is None else (entry.strip() for entry in visible.split(",")):
        if name in every:
            found[name] = pynvml.nvmlDeviceGetHandleByIndex(every[name])
        elif name.startswith("MIG-"):
            found[name] = pynvml.nvmlDeviceGetHandleByUUID(name)
        elif name.startswith("GPU-"):
            for handle in map(pynvml.nvmlDeviceGetHandleByIndex, every.values()):
                if pynvml.nvmlDeviceGetUUID(handle).startswith(name):
                    found[name] = handle
        else:
            break  # As CUDA does.
    return found
