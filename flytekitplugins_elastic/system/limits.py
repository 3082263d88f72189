"""The CPUs and memory that this container may use, which can be far less than the machine has."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            counts.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return min(counts)


def cpu_throttlings() -> int:
    """How often this container has been held up by its CPU limit."""
    counts = (_words(group / "cpu.stat") for group in _groups("cpu"))
    return sum(int(words[words.index("nr_throttled") + 1]) for words in counts if "nr_throttled" in words)


def free_memory() -> int:
    """Bytes that can still be used before the kernel kills something."""
    used, limit = memory_use()
    return limit - used


def memory_use() -> tuple[int, int]:
    """The bytes in use and their limit, for whichever limit is nearest. The page cache does not count."""
    machine = psutil.virtual_memory()
    amounts = [(machine.total - machine.available, machine.total)]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
            amounts.append((int(used[0]) - cache, int(limit[0])))
    return min(amounts, key=lambda amount: amount[1] - amount[0])


def oom_kills() -> int:
    """How many of this container's processes the kernel has killed for lack of memory."""
    for group in _groups("memory"):
        if "oom_kill" in (words := _words(group / "memory.events") or _words(group / "memory.oom_control")):
            return int(words[words.index("oom_kill") + 1])
    return 0


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 and 2: any of them may hold the limit."""
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root, relative = CGROUPS / controllers, Path(path.lstrip("/"))
            yield from (root / group for group in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
