import asyncio
import os
import signal
import time

import programs
import pytest
import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic, ElasticScript, WorkerFailedError, checkpoint, heartbeat
from flytekitplugins_elastic.engine.agent import group


def sleep():
    time.sleep(1000)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def wrong_collective():
    dist.recv(torch.zeros(1), src=0)


def wait_as_under_nccl():
    """The call only enqueues, and the rank then waits outside torch.distributed."""
    work = dist.all_reduce(torch.zeros(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)


def test_the_flight_recorder_finds_the_rank_that_no_stack_would():
    @task(task_config=Elastic(nnodes=2, nproc_per_node=2, hang_timeout=3))
    def train() -> None:
        dist.init_process_group("gloo")
        dist.barrier()
        heartbeat()
        if dist.get_rank() == 0:  # Alone at its line, as a rank that logs is.
            wait_as_under_nccl()
        (wait_as_under_nccl if dist.get_rank() == 1 else sleep)()

    with pytest.raises(WorkerFailedError, match="rank 2 on node-1 made no progress") as caught:
        train()
    text = str(caught.value)
    assert "Collective 2 of the default group: ranks 0-1 entered all_reduce; ranks 2-3 did not enter it." in text
    assert all(f"{who} (most recent call last)" in text for who in ("rank 0", "rank 1", "ranks 2-3"))


def training(fault, max_restarts=0):
    @task(task_config=Elastic(nnodes=2, nproc_per_node=2, hang_timeout=3, max_restarts=max_restarts))
    def train() -> int:
        dist.init_process_group("gloo")
        for step in range(3):
            dist.all_reduce(torch.zeros(1))
            heartbeat()
            if (step, dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 2, "0"):
                fault()
        return int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    return train


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [(sleep, "stuck outside any collective"), (stop, "its process was stopped"), (wrong_collective, "odd one out")],
)
def test_the_stuck_rank_is_named_with_every_ranks_stack(fault, verdict):
    with pytest.raises(WorkerFailedError, match="rank 2 on node-1 made no progress for hang_timeout=3 s") as caught:
        training(fault)()
    stuck, _, waiting = str(caught.value).partition("ranks 0-1, 3 (most recent call last):")
    assert verdict in stuck
    assert f"in {fault.__name__}" in stuck
    assert "dist.all_reduce(torch.zeros(1))" in waiting


def test_a_node_that_is_slow_to_take_its_stacks_finds_its_ranks_where_they_hung(monkeypatch):
    async def late(workers, collect=group.collect_stacks):
        await asyncio.sleep(2)
        return await collect(workers)

    monkeypatch.setattr(group, "collect_stacks", late)  # Node 0 is this process.
    with pytest.raises(WorkerFailedError, match=r"(?s)was stopped.*ranks 0-1, 3 \(most.*dist.all_reduce"):
        training(stop)()


def test_a_hang_costs_one_restart():
    assert training(sleep, max_restarts=2)() == 1


def test_the_clock_starts_with_the_first_progress_and_saves_count(capsys):
    @task(task_config=Elastic(hang_timeout=2))
    def slow() -> int:
        dist.init_process_group("gloo")
        dist.barrier()  # It starts no clock in a program that reports its own progress.
        time.sleep(2.5)
        for step in range(25):
            checkpoint.save(step, step=step)
            time.sleep(0.1)
        return step

    assert slow() == 24
    assert "hang_timeout does not apply to rank 0 yet" in capsys.readouterr().err


def test_finished_collectives_are_an_unedited_scripts_progress(tmp_path):
    source = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(40):
            dist.all_reduce(torch.zeros(1))
            time.sleep(1000 if (step, dist.get_rank()) == (29, 1) else 0.1)
    """
    script = programs.write(tmp_path / "train.py", source, "")
    with pytest.raises(
        WorkerFailedError, match="(?s)rank 1 .* made no progress.*Collective 31 .* rank 1 did not enter"
    ):
        ElasticScript("train", script=script, task_config=Elastic(nproc_per_node=2, hang_timeout=2))()
