"""What a node with GPUs does around its workers. The workers are real, and NVML reads files that they write."""

import asyncio
import os
import pickle
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
import torch.distributed as dist
from flytekit import task
from servers import wait_for
from test_causes import get_stuck, stuck_at_exit

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.engine.agent import group
from flytekitplugins_elastic.engine.agent.gpu_memory import GpuMemory
from flytekitplugins_elastic.engine.protocol import leader

WAITING = "waiting: this node's last workers have yet to free their GPU memory"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Two of them. Each file in a GPU's folder is a GiB in use, and one named by a number is listed as that process."""
    folders = [tmp_path / f"gpu-{index}" for index in range(2)]
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(folders),
        "nvmlDeviceGetHandleByIndex": folders.__getitem__,
        "nvmlDeviceGetUUID": lambda folder: f"GPU-{folder.name[-1]}abc",
        "nvmlDeviceGetMemoryInfo": lambda folder: SimpleNamespace(used=len(os.listdir(folder)) << 30),
        "nvmlDeviceGetComputeRunningProcesses": lambda folder: [
            SimpleNamespace(pid=int(name), usedGpuMemory=1 << 30) for name in os.listdir(folder) if name.isdigit()
        ],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    for folder in folders:
        folder.mkdir()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return folders


@pytest.fixture
def once_it_waits(caplog):
    threads = []

    def start(function):
        threads.append(threading.Thread(target=lambda: (wait_for(lambda: WAITING in caplog.text, WAITING), function())))
        threads[-1].start()

    yield start
    for thread in threads:
        thread.join()


@task(task_config=Elastic(max_restarts=2))
def allocate(gpu: str, failures: int) -> list[str]:
    found, restarts = sorted(os.listdir(gpu)), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    Path(gpu, f"round-{restarts}").touch()
    if restarts < failures:
        os.kill(os.getpid(), 9)
    return found


def test_the_next_round_waits_for_memory_that_outlives_its_worker_and_the_end_does_not(gpus, once_it_waits):
    (gpus[0] / "tenant").touch()
    once_it_waits((gpus[0] / "round-0").unlink)
    began = time.monotonic()
    assert allocate(gpu=str(gpus[0]), failures=1) == ["tenant"]
    assert time.monotonic() - began < leader.GPU_RELEASE_TIMEOUT


def test_a_gpu_whose_use_keeps_growing_is_waited_for_once(gpus, monkeypatch, caplog):
    monkeypatch.setattr(leader, "GPU_RELEASE_TIMEOUT", 0.3)
    assert allocate(gpu=str(gpus[0]), failures=2) == ["round-0", "round-1"]
    assert caplog.text.count("GPU 0 still has 1024 MiB more in use") == caplog.text.count("still has") == 1


def test_a_worker_that_is_slow_to_die_does_not_get_its_node_excluded(gpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(group, "KILL_TIMEOUT", 0.1)

    def hold():
        with stuck_at_exit(tmp_path):
            wait_for(lambda: WAITING in caplog.text or "excluded" in caplog.text, "the wait")

    (holder := threading.Thread(target=hold)).start()
    assert get_stuck.with_config(Elastic(max_restarts=1))(folder=str(tmp_path)) == 1
    holder.join()
    assert WAITING in caplog.text and "excluded" not in caplog.text


@pytest.mark.parametrize(
    ("visible", "user", "is_free"),
    [
        (None, "unlisted", False),
        ("1", "unlisted", False),
        ("GPU-1a", "unlisted", False),
        ("1", "99999999", False),  # A process that is gone, or has that number only on the host.
        ("1", "1", True),
        ("0", "unlisted", True),
        ("GPU-0a", "unlisted", True),
        ("", "unlisted", True),
    ],
)
def test_only_memory_that_may_be_a_workers_is_waited_for(gpus, visible, user, is_free):
    async def ask():
        await (memory := GpuMemory(visible, held_by_standbys(0))).measure_baseline()
        (gpus[1] / user).touch()
        return await memory.is_free()

    assert asyncio.run(ask()) is is_free


def held_by_standbys(size):
    return lambda: asyncio.sleep(0, size)


def test_a_standbys_memory_is_neither_waited_for_nor_taken_for_granted(gpus):
    async def ask():
        sizes = [1 << 40, 0]
        await (memory := GpuMemory("0", lambda: asyncio.sleep(0, sizes.pop(0)))).measure_baseline()
        (gpus[0] / "unlisted").touch()
        return await memory.is_free(), await memory.is_free()

    assert asyncio.run(ask()) == (True, False)


def test_a_driver_that_is_too_old_to_list_processes_is_still_waited_for(gpus, monkeypatch):
    def too_old(_):
        raise pynvml.NVMLLibraryMismatchError  # It is no NVMLError.

    async def ask():
        await (memory := GpuMemory("0", held_by_standbys(0))).measure_baseline()
        (gpus[0] / "unlisted").touch()
        return await memory.is_free()

    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", too_old)
    assert asyncio.run(ask()) is False


def test_nccls_watchdog_waits_for_seconds_and_a_users_own_trace_size_is_kept(monkeypatch):
    @task(task_config=Elastic())
    def recorded() -> list[int]:
        dist.init_process_group("gloo")
        for _ in range(9):
            dist.all_reduce(torch.ones(1))
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        return [len(entries), int(os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"])]

    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "5")
    entries, milliseconds = recorded()
    assert entries == 5
    assert 4 * milliseconds < 5000
