"""Restarts, and the error that the caller gets."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import flytekit
import psutil
import pytest
import torch.distributed as dist
from flytekit import task
from flytekit.exceptions.user import FlyteRecoverableException, FlyteUserRuntimeException

from flytekitplugins_elastic import Elastic, WorkerFailedError
from flytekitplugins_elastic.engine.agent.environment import node_environment


class DivergedError(Exception):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")


def rank():
    return int(os.environ["RANK"])


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def failure_of(fault, config=None, victim=1):
    @task(task_config=config or Elastic(nproc_per_node=2))
    def train():
        dist.init_process_group("gloo")
        dist.barrier()
        if rank() == victim:
            fault()
        dist.barrier()

    with pytest.raises(WorkerFailedError) as caught:
        train()
    return caught.value


def divide():
    return 1 / 0


@pytest.mark.parametrize("config", [Elastic(nproc_per_node=2), Elastic(nnodes=2)], ids=["one node", "two nodes"])
def test_the_error_is_the_first_cause(config):
    began = time.time()
    error = failure_of(divide, config)
    assert isinstance(error, FlyteUserRuntimeException)
    assert not isinstance(error, FlyteRecoverableException)
    assert f"rank 1 on {error.host} raised ZeroDivisionError: division by zero" in str(error)
    assert "return 1 / 0" in str(error)
    assert "flytekitplugins_elastic" not in str(error)
    assert (type(error.__cause__), str(error.__cause__)) == (ZeroDivisionError, "division by zero")
    assert began < error.timestamp < time.time()
    assert error.timestamp % 1


def test_the_cause_wins_even_when_its_symptom_is_reported_first():
    def slow_to_unwind():
        dist.destroy_process_group()
        threading.Event().wait(0.3)
        raise KeyError("the real one")

    assert isinstance(failure_of(slow_to_unwind, Elastic(nnodes=2)).__cause__, KeyError)


def test_an_exception_that_cannot_be_unpickled_keeps_its_type():
    def diverge():
        raise DivergedError(3, 1e9)

    cause = failure_of(diverge).__cause__
    assert (type(cause), str(cause)) == (DivergedError, "loss 1000000000.0 at step 3")


def test_a_recoverable_error_stays_recoverable():
    def flake():
        raise FlyteRecoverableException("try again")

    error = failure_of(flake)
    assert isinstance(error, FlyteRecoverableException)
    assert isinstance(error.__cause__, FlyteRecoverableException)
    assert "try again" in str(error)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL."),
        (lambda: ctypes.string_at(0), "was killed by SIGSEGV"),
        (lambda: os._exit(0), "exited with status 0 before the task's function returned"),
        (lambda: sys.exit(0), "called sys.exit(0) instead of returning"),
    ],
)
def test_a_worker_that_does_not_return_is_explained(fault, message):
    error = failure_of(fault)
    assert error.rank == 1
    assert message in str(error)


def test_a_result_that_cannot_be_pickled_is_rank_zeros_error():
    @task(task_config=Elastic(nproc_per_node=2, max_restarts=3))
    def lock() -> int:
        assert not restarts(), "another round would return the same"
        return threading.Lock() if rank() == 0 else 0

    with pytest.raises(WorkerFailedError, match="rank 0 returned .* cannot pickle"):
        lock()


@pytest.mark.parametrize("config", [{"nproc_per_node": 4}, {"nnodes": 2, "nproc_per_node": 2}])
def test_every_restart_recovers_whichever_worker_is_last_back(config):
    @task(task_config=Elastic(**config, max_restarts=8))
    def train() -> int:
        if rank() == restarts() % 4:
            threading.Event().wait(0.1)
        dist.init_process_group("gloo")
        dist.barrier()
        if restarts() < 8 and rank() == restarts() // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        return restarts()

    assert train() == 8


def test_restarts_run_out():
    def count():
        raise ValueError(f"after {restarts()} restarts")

    assert "after 2 restarts" in str(failure_of(count, Elastic(nproc_per_node=2, max_restarts=2)))


def test_a_restarted_worker_reads_flytes_checkpoint():
    @task(task_config=Elastic(nproc_per_node=2, max_restarts=2))
    def train() -> str:
        checkpoint = flytekit.current_context().checkpoint
        so_far = checkpoint.read() or b""
        if rank() == 0 and restarts() < 2:
            assert checkpoint.prev_exists() == bool(so_far)
            checkpoint.write(so_far + b"x")
            raise RuntimeError("again")
        return so_far.decode()

    assert train() == "xx"


def test_no_child_of_a_worker_outlives_the_task():
    @task(task_config=Elastic(nproc_per_node=2))
    def leave_a_daemon() -> int:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return int(subprocess.check_output("setsid sleep 1000 >/dev/null 2>&1 & echo $!", shell=True))

    assert not psutil.pid_exists(leave_a_daemon())


def test_a_kernel_that_fails_after_the_function_has_returned_fails_the_worker():
    @task(task_config=Elastic())
    def enqueue() -> int:
        import torch

        def synchronize(device):
            raise RuntimeError(f"a queued kernel failed on GPU {device}")

        vars(torch.cuda).update(is_initialized=lambda: True, device_count=lambda: 2, synchronize=synchronize)
        torch.cuda.max_memory_reserved = lambda device: device
        return 1

    with pytest.raises(WorkerFailedError, match="a queued kernel failed on GPU cuda:1"):
        enqueue()


def test_the_nccl_mode_that_can_spoil_a_checkpoint_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    assert node_environment(1, {})["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert "may hold weights from unreduced gradients" in caplog.text
