"""Faults that a plain restart cannot mend: a broken node, a stuck worker, a container that keeps dying."""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
import time

import pytest
import torch.distributed as dist
from flytekit import task
from flytekit.exceptions.user import FlyteRecoverableException
from servers import wait_for

from flytekitplugins_elastic import Elastic, ElasticScript, WorkerFailedError, checkpoint
from flytekitplugins_elastic.engine.agent.life_record import LifeRecord
from flytekitplugins_elastic.engine.worker.failures import describe_exception, describe_exit


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


@pytest.fixture
def three_nodes(monkeypatch, tmp_path):
    monkeypatch.setenv("FLYTE_ELASTIC_LOCAL_NODES", "3")
    monkeypatch.setenv("FLYTE_ELASTIC_EVENTS", str(tmp_path / "events.jsonl"))


def test_a_broken_node_is_excluded(three_nodes, tmp_path, capsys):
    @task(task_config=Elastic("2:3", max_restarts=5), enable_deck=True)
    def train() -> list[int]:
        if os.environ["RANK"] == "2":
            raise RuntimeError("uncorrectable ECC error")
        dist.init_process_group("gloo")
        return [dist.get_world_size(), restarts()]

    assert train() == [2, 2]
    verdict = "node-2 is excluded: the first cause was on node-2 twice running"
    assert verdict in capsys.readouterr().err
    assert verdict in (tmp_path / "events.html").read_text()


def test_a_node_whose_job_makes_progress_is_not_excluded(three_nodes):
    @task(task_config=Elastic("2:3", max_restarts=3))
    def train() -> int:
        dist.init_process_group("gloo")
        checkpoint.save({}, step=restarts())
        dist.barrier()
        if dist.get_rank() == 2 and restarts() < 3:
            raise RuntimeError("bad luck")
        dist.barrier()
        return dist.get_world_size()

    assert train() == 3


def test_a_bug_that_follows_the_job_ends_it(three_nodes, tmp_path):
    @task(task_config=Elastic("2:3", max_restarts=5))
    def train(folder: str) -> None:
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            with open(f"{folder}/sizes", "a") as sizes:
                sizes.write(os.environ["WORLD_SIZE"])
            raise KeyError("the last rank's bug")
        time.sleep(1000)

    with pytest.raises(WorkerFailedError, match="rank 1 on node-1 raised KeyError"):
        train(folder=str(tmp_path))
    assert (tmp_path / "sizes").read_text() == "332222"


@contextlib.contextmanager
def stuck_at_exit(folder):
    """A tracer holds the worker that names itself in `folder`, as a driver would, past any signal."""
    seize, stop_at_exit, is_over = 0x4206, 0x40, threading.Event()

    def trace():
        pid = int(wait_for(lambda: next(folder.glob("pid-*"), None), "the worker").name.removeprefix("pid-"))
        assert ctypes.CDLL(None).ptrace(seize, pid, None, ctypes.c_void_p(stop_at_exit)) == 0
        (folder / "held").touch()
        is_over.wait()  # A tracer lets go as it ends.

    (tracer := threading.Thread(target=trace)).start()
    try:
        yield
    finally:
        is_over.set()
        tracer.join()


@task(task_config=Elastic())
def get_stuck(folder: str) -> int:
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    with open(f"{folder}/runs", "a") as runs:
        runs.write("x" * is_last)
    if not restarts() and is_last:
        open(f"{folder}/pid-{os.getpid()}", "w").close()
        while not os.path.exists(f"{folder}/held"):
            time.sleep(0.01)
        raise RuntimeError("the device fell off the bus")
    dist.init_process_group("gloo")
    return dist.get_world_size()


def test_a_worker_that_sigkill_cannot_end_keeps_the_cause(tmp_path, capsys):
    with stuck_at_exit(tmp_path), pytest.raises(WorkerFailedError, match="fell off the bus") as caught:
        get_stuck.with_config(Elastic(2))(folder=str(tmp_path))
    assert not isinstance(caught.value, FlyteRecoverableException)
    assert (tmp_path / "runs").read_text() == "x"
    assert "is gone" not in capsys.readouterr().err


def test_the_job_goes_on_without_a_stuck_node(three_nodes, tmp_path, capsys):
    with stuck_at_exit(tmp_path):
        assert get_stuck.with_config(Elastic("2:3", max_restarts=1))(folder=str(tmp_path)) == 2
    assert "node-2 is excluded: node-2 has a worker that SIGKILL does not end" in capsys.readouterr().err


WATCHDOG = (
    "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with exception: [Rank 0] Watchdog "
    "caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE) ran for 600001 milliseconds"
)


def abort_as_the_watchdog(what):
    frames = "".join(f"frame #{number}: <unknown function> + 0x1098ec\n" for number in range(60))
    sys.stderr.write(
        f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {what}\n{frames}"
    )
    os.kill(os.getpid(), signal.SIGABRT)


@pytest.mark.parametrize(
    ("what", "other_fails", "error"),
    [
        (WATCHDOG, True, "rank 1 on node-1 raised KeyError"),
        (
            WATCHDOG,
            False,
            f"rank 0 on node-0 was killed by SIGABRT. what(): {WATCHDOG}\nNo rank had an error of its own",
        ),
        ("Process group watchdog thread terminated with exception: CUDA error: illegal access", True, "illegal access"),
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 'ECC error'", True, "Cuda failure 'ECC error'"),
    ],
    ids=["a symptom", "alone", "its own kernel", "its own GPU"],
)
def test_an_abort_by_nccls_watchdog(what, other_fails, error):
    @task(task_config=Elastic(nnodes=2))
    def train() -> None:
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 0:
            abort_as_the_watchdog(what)
        with contextlib.suppress(RuntimeError):
            dist.barrier()  # It fails once rank 0 has died.
        time.sleep(0.3 if other_fails else 1000)
        raise KeyError("the real cause")

    with pytest.raises(WorkerFailedError, match=re.escape(error)):
        train()


def nccl_error(summary, detail, last_error):
    """As torch's C10D_NCCL_CHECK words it."""
    where = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3690"
    return f"{where}, {summary}, NCCL version 2.27.5\n{detail}\nLast error:\n{last_error}"


def cuda_failure(what):
    summary = "unhandled cuda error (run with NCCL_DEBUG=INFO for details)"
    return nccl_error(summary, "ncclUnhandledCudaError: Call to CUDA function failed.", f"Cuda failure '{what}'")


ECC = cuda_failure("uncorrectable ECC error encountered")
PEER_EXITED = nccl_error(
    "remote process exited or there was a network error",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    "socketProgress: Connection closed by remote peer",
)
EXIT_WARNING = (
    "[rank0]:[W101 12:00:00.000000000 ProcessGroupNCCL.cpp:1524] Warning: WARNING: destroy_process_group() was not "
    "called before program exit, which can leak resources."
)


def test_the_node_whose_gpu_fails_inside_nccl_is_excluded(three_nodes, capsys):
    @task(task_config=Elastic("2:3", max_restarts=2))
    def train() -> int:
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_world_size() == 2:
            return restarts()
        if dist.get_rank() < 2:
            raise dist.DistBackendError(PEER_EXITED)
        with contextlib.suppress(RuntimeError):
            dist.barrier()  # It fails once a peer has, so the cause is the last to be raised.
        raise dist.DistBackendError(ECC)

    assert train() == 2
    assert "node-2 is excluded: the first cause was on node-2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "is_symptom"),
    [
        (ECC, False),
        (cuda_failure("out of memory"), False),
        (cuda_failure("uncorrectable NVLink error detected during the execution"), False),
        (nccl_error("invalid usage", "ncclInvalidUsage: This usually reflects ...", "Duplicate GPU detected"), False),
        (nccl_error("unhandled system error", "ncclSystemError", "Error while creating shared memory segment"), False),
        ("Distributed package doesn't have NCCL built in", False),
        (nccl_error("unhandled system error", "ncclSystemError", "socketStartConnect: Connection refused"), True),
        (PEER_EXITED, True),
        (WATCHDOG, True),
    ],
    ids=["ECC", "memory", "NVLink", "usage", "shm", "build", "refused", "peer", "time-out"],
)
def test_nccls_errors_are_told_apart_in_every_form(text, is_symptom):
    error, ending = dist.DistBackendError(text), SystemExit(1)
    ending.__context__ = error
    printed = "".join(f"[rank0]: {line}\n" for line in f"torch.distributed.DistBackendError: {text}".splitlines())
    failures = (
        describe_exception(error, 0, "node"),
        describe_exception(ending, 0, "node"),
        describe_exit(-signal.SIGABRT, 0, "node", "", f"what(): {text}", is_program=False),
        describe_exit(1, 0, "node", printed + EXIT_WARNING, "", is_program=True),
    )
    assert [failure.symptom for failure in failures] == [is_symptom] * 4


def test_what_nccl_says_after_a_failure_does_not_make_it_a_symptom():
    for last_words in ("KeyError: 'label'", "no such data set"):
        assert not describe_exit(1, 0, "node", f"{last_words}\n{EXIT_WARNING}", "", is_program=True).symptom
    in_clean_up = dist.DistBackendError(PEER_EXITED)
    in_clean_up.__context__ = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert not describe_exception(in_clean_up, 0, "node").symptom


def test_a_programs_error_is_found_above_its_native_frames(tmp_path):
    frames = "".join(f"frame #{number}: <unknown function> + 0x1098ec\n" for number in range(60))
    (tmp_path / "stderr").write_text(f"torch.distributed.DistBackendError: {PEER_EXITED}\n{frames}")
    (program := tmp_path / "program").write_text(f"#!/bin/sh\ncat {tmp_path}/stderr >&2\nexit 1\n")
    program.chmod(0o755)
    with pytest.raises(WorkerFailedError, match="(?s)no node is blamed.*remote process exited"):
        ElasticScript("program", executable=str(program), task_config=Elastic())()


def test_an_abort_by_nccls_monitor_blames_no_node():
    @task(task_config=Elastic())
    def train() -> None:
        sys.stderr.write(
            "[rank0]:[F710 18:08:32.707469047 ProcessGroupNCCL.cpp:1725] [PG ID 0 PG GUID 0(default_pg) Rank 0] "
            "Terminating the process after attempting to dump debug info, due to collective timeout or exception.\n"
        )
        os.abort()

    with pytest.raises(WorkerFailedError, match="due to collective timeout or exception.\n.*no node is blamed"):
        train()


def test_only_deaths_with_no_newer_step_add_up(tmp_path):
    async def live(step=None, is_killed=True):
        record = LifeRecord(str(tmp_path / "record"))
        if step is not None:
            record.saved(step)
        if not is_killed:
            record.close()
        return record.defect is not None

    def verdicts(*lives):
        return [asyncio.run(live(*life)) for life in lives]

    assert not any(verdicts(*[(step,) for step in range(6)])), "each life saves a newer step"
    assert verdicts((5,), (3,), (), (None, False)) == [False, False, True, True]
    assert not any(verdicts(*[(None, False)] * 4)), "an evicted pod removes its record"


def test_containers_that_keep_dying_are_excluded_while_the_minimum_allows(new_job):
    script, job = new_job("1:2")
    job.restarts_pods = True

    def run_out_of_memory(deaths, *numbers):
        """The kernel kills the whole container, and the kubelet starts it again."""
        script.wait_for_events("out of memory", deaths)
        for pod in [job.pods[number] for number in numbers]:
            pod.kill()

    for number in range(2):
        (script.folder / f"out-of-memory-job-worker-{number}").touch()
    job.start()
    run_out_of_memory(2, 0, 1)
    run_out_of_memory(4, 0, 1)
    run_out_of_memory(6, 1)
    job.pods[0].wait_for_line("job-worker-1 is excluded: job-worker-1 has died 3 times with no newer step saved")
    run_out_of_memory(7, 0)
    verdict = job.finish()
    pattern = (
        r"job-worker-\d has died 3 times with no newer step saved\. It last used [1-9][\d,]* MiB of [1-9][\d,]* MiB"
    )
    assert re.search(pattern, verdict.error.message)
    assert (verdict.recoverable, len(script.events("out of memory"))) == (False, 7)


def test_a_local_run_keeps_the_node_that_gets_its_result(monkeypatch):
    monkeypatch.setenv("FLYTE_ELASTIC_LOCAL_NODES", "3")

    @task(task_config=Elastic(nnodes="2:3", max_restarts=2))
    def size() -> str:
        assert os.environ["RANK"] != "0" or os.environ["TORCHELASTIC_RESTART_COUNT"] == "2"
        return os.environ["WORLD_SIZE"]

    assert size() == "3"
