"""Whether killed workers have freed their GPU memory, which can outlive them. It asks NVML, which starts no CUDA.

In a container NVML's process ids are the host's, and memory that is being freed may belong to no process. So this
compares what is in use with what was before the workers started.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil
import pynvml  # type: ignore[import-untyped]

from ...system.log import logger
from ...system.nvml import visible_gpus
from ...system.threads import in_thread, within

TOLERANCE = 256 << 20
"""Less than one CUDA context."""
RELEASE_POLL_INTERVAL = 0.05
NVML_TIMEOUT = 10.0
"""NVML does not answer while the driver is stuck."""


class GpuMemory:
    def __init__(self, visible_devices: str | None, held_by_standbys: Callable[[], Awaitable[int]]) -> None:
        self._visible, self._held_by_standbys = visible_devices, held_by_standbys
        self._handles: dict[str, Any] | None = None
        self._baseline: dict[str, int] = {}
        """Of the GPUs that are worth waiting for."""
        self._excess: dict[str, int] = {}

    @property
    def has_gpus(self) -> bool:
        return bool(self._handles)

    async def measure_baseline(self) -> None:
        self._baseline = await self._measure()

    async def is_free(self) -> bool:
        """Asked once the workers are gone. If so, what is in use now is the baseline for the next."""
        held = await self._held_by_standbys()
        used = {gpu: size for gpu, size in (await self._measure()).items() if gpu in self._baseline}
        self._excess = {gpu: more for gpu in used if (more := used[gpu] - self._baseline[gpu] - held) > TOLERANCE}
        if not self._excess and not held:
            self._baseline |= used
        return not self._excess

    async def until_free(self, deadline: float) -> None:
        while not await self.is_free():
            if time.monotonic() < deadline:
                await asyncio.sleep(RELEASE_POLL_INTERVAL)
                continue
            for gpu, size in self._excess.items():
                logger.warning(
                    "GPU %s still has %d MiB more in use than before the last round. Another program probably shares "
                    "it, so restarts no longer wait for its memory",
                    *(gpu, size >> 20),
                )
                del self._baseline[gpu]

    async def close(self) -> None:
        if self._handles is not None:
            with contextlib.suppress(pynvml.NVMLError, asyncio.TimeoutError):
                await within(NVML_TIMEOUT, in_thread("nvml", pynvml.nvmlShutdown))

    async def _measure(self) -> dict[str, int]:
        try:
            return await within(NVML_TIMEOUT, in_thread("nvml", self._read))
        except asyncio.TimeoutError:
            logger.warning("NVML gives no answer within %g s, so GPU memory is not waited for", NVML_TIMEOUT)
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            pass  # There are no GPUs.
        except pynvml.NVMLError as error:
            logger.warning("NVML fails, so GPU memory is not waited for: %s", error)
        return {}

    def _read(self) -> dict[str, int]:
        if self._handles is None:
            pynvml.nvmlInit()
            self._handles = {}  # So that NVML is shut down, whatever follows.
            self._handles = visible_gpus(self._visible)
        return {gpu: _unexplained_bytes(handle) for gpu, handle in self._handles.items()}


def _unexplained_bytes(handle: Any) -> int:
    """No worker is left when this is asked, so a process that is alive here is another tenant."""
    tenants = 0
    # Some containers may not list them, and an old driver lacks the call, which pynvml tells with no NVMLError.
    with contextlib.suppress(Exception):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        tenants = sum(process.usedGpuMemory or 0 for process in processes if psutil.pid_exists(process.pid))
    return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used) - tenants
