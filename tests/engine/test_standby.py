"""Standby workers as real processes. What they may do before they pause is tested in `tests/standby`."""

import contextlib
import json
import logging
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from flytekit import task
from learner import learn, steps_taken
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic, checkpoint, heartbeat
from flytekitplugins_elastic.engine.agent import standby_group
from flytekitplugins_elastic.engine.protocol import standby_leader
from flytekitplugins_elastic.engine.standby import pacing
from flytekitplugins_elastic.system.log import logger

READY = "the standby workers take"


class Cues(logging.Handler):
    """Acts as the agent of a local run logs each of some lines, in order."""

    def __init__(self):
        super().__init__()
        self.lines, self._cues = [], []

    def on(self, text, action):
        self._cues.append((text, action))

    def emit(self, record):
        self.lines.append(record.getMessage())
        if self._cues and self._cues[0][0] in self.lines[-1]:
            self._cues.pop(0)[1]()

    def about_rounds(self):
        return [line for line in self.lines if re.match(r"round \d+ starts (from|without)", line)]


@pytest.fixture
def cues(monkeypatch):
    monkeypatch.setattr(standby_leader, "START_DELAY", 0.01)
    logger.addHandler(handler := Cues())
    yield handler
    logger.removeHandler(handler)


@pytest.mark.parametrize(
    ("nodes", "workers", "sharded"),
    [(1, 2, False), (3, 1, True), pytest.param(1, 2, True, marks=pytest.mark.long)],
    ids=["DDP on one node", "FSDP2 on three", "FSDP2 on one"],
)
def test_two_faults_change_no_bit(tmp_path, cues, nodes, workers, sharded):
    (calm := tmp_path / "calm").mkdir()
    expected = learn.with_config(Elastic(nproc_per_node=nodes * workers))(folder=str(calm), steps=40, sharded=sharded)
    for step, rank in ((3, 1), (20, 0)):
        (tmp_path / f"hold-{step}").touch()
        (tmp_path / f"{step + 2}-{rank}-worker").touch()
        cues.on(READY, (tmp_path / f"hold-{step}").unlink)
    config = Elastic(nodes, workers, max_restarts=2, standby=True)
    assert learn.with_config(config)(folder=str(tmp_path), steps=40, sharded=sharded) == expected
    assert cues.about_rounds() == [f"round {number} starts from standby workers" for number in (2, 3)]
    ready = next(line for line in cues.lines if READY in line)
    assert re.fullmatch(
        rf"{READY} [1-9][\d,]* MiB of memory: ranks? 0(-1)? paused at its first use of checkpoint", ready
    )


@task(task_config=Elastic(nproc_per_node=2, max_restarts=1, standby=True))
def fail_once(folder: str, fault: str = "a fault", trouble: str = "") -> str:
    """The first round saves a step, and fails once the file `go` is there."""
    began, rank, root = time.time(), int(os.environ["RANK"]), Path(folder)
    rate = (root / "rate").read_text() if (root / "rate").exists() else ""
    print(f"set-up of {os.getpid()}")
    heartbeat()
    if trouble and rank == 1 and Path("/proc/self/oom_score_adj").read_text().strip() == "1000":
        raise RuntimeError(trouble)
    dist.init_process_group("gloo")
    if checkpoint.load() is None:
        checkpoint.save({"step": 1}, step=1)
        while not (root / "go").exists() or rank == 0:
            heartbeat()
            time.sleep(0.02)
        raise RuntimeError(fault)
    dist.barrier()
    score = Path("/proc/self/oom_score_adj").read_text()
    seen = {"pid": os.getpid(), "began": began, "rate": rate, "score": score}
    return json.dumps(seen | {"restarts": os.environ["TORCHELASTIC_RESTART_COUNT"]})


def standbys():
    def is_expendable(process):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{process.pid}/oom_score_adj").read_text().strip() == "1000"

    return [process for process in psutil.Process().children(recursive=True) if is_expendable(process)]


def test_a_promoted_worker_is_an_ordinary_one(tmp_path, cues, capfd):
    waiting = []
    cues.on(READY, lambda: (waiting.extend(standbys()), (tmp_path / "go").touch()))
    config = Elastic(nproc_per_node=2, max_restarts=1, standby=True, log_dir=tmp_path / "logs")
    seen = json.loads(fail_once.with_config(config)(folder=str(tmp_path)))
    assert seen["pid"] in [process.pid for process in waiting]
    assert (seen["restarts"], seen["score"]) == ("1", Path("/proc/self/oom_score_adj").read_text())
    assert capfd.readouterr().out.count(f"[rank 0] set-up of {seen['pid']}\n") == 1
    assert next(tmp_path.glob("logs/*/round-2/rank-0.log")).read_text() == f"set-up of {seen['pid']}\n"


def test_a_file_that_has_changed_is_read_again(tmp_path, cues, capfd):
    (tmp_path / "rate").write_text("0.1")
    cues.on(READY, lambda: ((tmp_path / "rate").write_text("0.25"), (tmp_path / "go").touch()))
    assert json.loads(fail_once(folder=str(tmp_path)))["rate"] == "0.25"
    (line,) = cues.about_rounds()
    assert re.match(rf"round 2 starts without standby workers: .* is stale: {tmp_path}/rate has changed", line)
    assert capfd.readouterr().out.count("set-up of") == 4, "a discarded standby has been heard"
    assert not standbys()


def test_a_file_that_changes_at_the_last_moment_costs_a_round_and_no_restart(tmp_path, cues):
    (tmp_path / "rate").write_text("0.1")
    cues.on(READY, (tmp_path / "go").touch)
    cues.on("round 2 starts from standby workers", lambda: (tmp_path / "rate").write_text("0.25"))
    seen = json.loads(fail_once(folder=str(tmp_path)))
    assert (seen["rate"], seen["restarts"]) == ("0.25", "1")
    assert re.match(r"round 3 starts without standby workers: .* is stale", cues.about_rounds()[1])


def test_standbys_that_keep_failing_are_given_up_and_cost_nothing(tmp_path, cues):
    cues.on("this round gets no more", (tmp_path / "go").touch)
    assert json.loads(fail_once(folder=str(tmp_path), trouble="no room"))["restarts"] == "1"
    assert sum("standby workers are discarded" in line for line in cues.lines) == standby_leader.MAX_FAILURES
    (line,) = cues.about_rounds()
    assert re.fullmatch(r"round 2 starts without .*: the standby for rank 1 on \S+ raised RuntimeError: no room", line)


def test_a_killed_standby_is_replaced_and_its_pause_is_no_hang(tmp_path, cues, monkeypatch):
    monkeypatch.setattr(standby_group, "CHECK_TIMEOUT", 60)
    cues.on(READY, lambda: standbys()[0].send_signal(signal.SIGKILL))
    cues.on(READY, (tmp_path / "go").touch)
    fail_once(folder=str(tmp_path))
    assert any("new ones follow" in line and "killed by SIGKILL" in line for line in cues.lines)
    assert cues.about_rounds() == ["round 2 starts from standby workers"]


def test_standbys_go_when_memory_is_short(tmp_path, cues, monkeypatch):
    cues.on(READY, lambda: monkeypatch.setattr(pacing, "memory_use", lambda: (95 << 20, 100 << 20)))
    cues.on("this round gets no more", (tmp_path / "go").touch)
    fail_once(folder=str(tmp_path))
    assert cues.about_rounds() == [
        "round 2 starts without standby workers: memory is short: 95 MiB of 100 MiB are in use"
    ]


def test_no_standby_outlives_a_gpu_error(tmp_path, cues):
    cues.on(READY, (tmp_path / "go").touch)
    fail_once(folder=str(tmp_path), fault="CUDA error: an illegal memory access was encountered")
    assert cues.about_rounds() == [
        "round 2 starts without standby workers: the fault was a GPU error or a lack of memory"
    ]


def test_training_goes_on_while_a_pod_joins_and_while_one_is_evicted(tmp_path, network):
    config = Elastic("2:3", rdzv_configs={"last_call_timeout": 0}, standby=True)
    inputs = {"folder": str(tmp_path), "steps": 10**6, "sharded": True, "pause": 0.1}
    env = {"FLYTE_ELASTIC_GRACE_SECONDS": "150"}

    def trains_with(size, after):
        return wait_for(lambda: [step for step, n in steps_taken(tmp_path) if n == size and step > after][1:], job.logs)

    with Job.of_task(learn.with_config(config), inputs, tmp_path / "job", network, env) as job:
        job.start(0, 1)
        step = trains_with(2, after=0)[-1]
        job.start(2)
        step = trains_with(3, after=step)[-1]
        job.pods[0].terminate()  # It has the store, and leads.
        trains_with(2, after=step)
        assert job.pods[0].wait() == 143
        for number in (1, 2):
            assert "without standby" not in (log := job.pods[number].output), job.logs()
            assert log.count(READY) == 2 and log.count("starts from standby workers") == 2, job.logs()
    steps = [step for step, _ in steps_taken(tmp_path)]
    assert len(steps) - len(set(steps)) <= 2, "more than the step under way was lost"
