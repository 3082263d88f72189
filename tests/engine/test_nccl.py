"""What only NCCL does: its calls enqueue, and the GPU gets to them later. Its recorder and its groups are stand-ins."""

import ctypes
import json
import os
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.engine.worker.nccl_timeout import set_default_nccl_timeout
from flytekitplugins_elastic.system import cuda


def recorder(positions=lambda: (2, -1, 1), entries=()):
    def dump(with_entries, only_active):
        names = (f"last_{stage}_collective" for stage in ("enqueued", "started", "completed"))
        status = dict(zip(names, map(str, positions()), strict=True))
        return json.dumps({"pg_status": {"0": status}, "entries": entries})

    return dump


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_slow_gpu_is_named_only_by_the_gpus_own_timing(is_timed, tmp_path, monkeypatch, caplog):
    """Rank 0 keeps in step with its GPU, as a rank that logs does, and the others run ahead. GPU 2 is the slow one."""
    monkeypatch.setenv("FLYTE_ELASTIC_EVENTS", str(events := tmp_path / "run.jsonl"))

    @task(task_config=Elastic(nproc_per_node=3), enable_deck=True)
    def train() -> None:
        rank, deadline = int(os.environ["RANK"]), time.monotonic() + (60 if is_timed else 9)

        def positions():
            step, part = divmod(time.monotonic() / 0.2, 1)
            has_started = part > (0.95 if rank == 2 else 0.1)
            enqueued = step + (has_started and part > 0.95 if rank == 0 and not is_timed else 2)
            return int(enqueued), int(step + has_started) if is_timed else -1, int(step)

        torch._C._distributed_c10d._dump_nccl_trace_json = recorder(positions)
        while time.monotonic() < deadline and "is a straggler" not in events.read_text():
            time.sleep(0.1)

    train()
    found = [json.loads(line).get("straggler") for line in events.read_text().splitlines()]
    assert [each["rank"] for each in found if each] == [2] * is_timed
    assert caplog.text.count("stragglers are not looked for") == (not is_timed)


def test_the_default_time_out_replaces_those_of_libraries_and_not_the_users():
    @task(task_config=Elastic())
    def timeouts() -> list[int]:
        c10d, found = sys.modules["torch.distributed.distributed_c10d"], []
        make_group = c10d._new_process_group_helper

        def with_gloo(size, rank, ranks, backend, *args, **options):
            return make_group(size, rank, ranks, dist.Backend("gloo"), *args, **options)

        c10d._new_process_group_helper = with_gloo
        set_default_nccl_timeout(timedelta(seconds=7))
        calls = ("nccl", 1800), ("nccl", 600), ("nccl", 0), ("cpu:gloo,cuda:nccl", 0), ("nccl", 99), ("gloo", 1800)
        for backend, seconds in calls:
            dist.init_process_group(backend, timeout=timedelta(seconds=seconds) or None)
            found.append(dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds)
            dist.destroy_process_group()
        return found

    assert timeouts() == [7, 7, 7, 7, 99, 1800]


def test_fork_is_refused_once_the_driver_has_started(monkeypatch):
    """`torch.cuda.is_available()` leaves `is_initialized()` false."""

    @task(task_config=Elastic(start_method="fork"))
    def train() -> None: ...

    def library(name, *args, load=ctypes.CDLL, **options):
        return driver if name == "libcuda.so.1" else load(name, *args, **options)

    driver = SimpleNamespace(cuDeviceGetCount=lambda count: 3)  # CUDA_ERROR_NOT_INITIALIZED
    monkeypatch.setattr(ctypes, "CDLL", library)
    assert not cuda.has_started(), "importing torch may load the driver"
    driver.cuDeviceGetCount = lambda count: 0
    with pytest.raises(Exception, match="has used CUDA"):
        train()
