"""Standby workers as real processes. What they may do before they pause is tested with the guards."""

import asyncio
import json
import logging
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import programs
import psutil
import pytest
import torch.distributed as dist
from flytekit import FlyteDirectory, task
from learner import learn, steps_taken
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic, checkpoint, heartbeat
from flytekitplugins_elastic.engine.agent.standby_group import StandbyGroup
from flytekitplugins_elastic.engine.protocol import standby_leader
from flytekitplugins_elastic.engine.standby import pacing
from flytekitplugins_elastic.system.log import logger
from flytekitplugins_elastic.system.pause import began_as_standby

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
    [pytest.param(1, 2, False, marks=pytest.mark.long), (3, 1, True), pytest.param(1, 2, True, marks=pytest.mark.long)],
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
    if trouble and rank == 1 and began_as_standby():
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


def standbys(agent=None):
    return list(filter(programs.is_standby, psutil.Process(agent).children(recursive=True)))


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


@pytest.mark.long
def test_a_killed_standby_is_replaced(tmp_path, cues):
    cues.on(READY, lambda: standbys()[0].send_signal(signal.SIGKILL))
    cues.on(READY, (tmp_path / "go").touch)
    fail_once(folder=str(tmp_path))
    assert any("new ones follow" in line and "killed by SIGKILL" in line for line in cues.lines)
    assert cues.about_rounds() == ["round 2 starts from standby workers"]


@pytest.mark.long
def test_standbys_that_fail_as_their_round_starts_are_not_left_behind(tmp_path, cues, monkeypatch):
    async def promote_too_late(group, *arguments):
        frozen, killed = standbys()
        frozen.suspend()
        killed.kill()
        while not group.is_discarded:
            await asyncio.sleep(0)
        await promote(group, *arguments)

    promote = StandbyGroup.promote
    monkeypatch.setattr(StandbyGroup, "promote", promote_too_late)
    cues.on(READY, (tmp_path / "go").touch)
    try:
        assert json.loads(fail_once(folder=str(tmp_path)))["restarts"] == "1"
        assert not standbys()
    finally:
        for process in standbys():
            process.kill()


@pytest.mark.long
def test_many_restarts_leave_nothing_behind(tmp_path, cues):
    """Every other round starts from standbys, and in the others they have gone stale."""

    @task(task_config=Elastic(nproc_per_node=2, max_restarts=8, standby=True))
    def fail_often() -> None:
        os.path.exists(tmp_path / "setting")
        if began_as_standby():
            scratch = tempfile.mkdtemp(dir=tmp_path / "scratch")
        dist.init_process_group("gloo")
        checkpoint.load()
        if began_as_standby():
            os.rmdir(scratch)
        if (restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) < 8:
            checkpoint.save({}, step=restarts)
            wait_for((tmp_path / f"go-{restarts}").exists, "standbys")
            raise RuntimeError

    def count_and_fail():
        agent, number = psutil.Process(), len(counts)
        counts.append((agent.num_fds(), len(agent.children(recursive=True)), len(agent.net_connections())))
        if number % 2:
            (tmp_path / "setting").write_text(number * "x")
        (tmp_path / f"go-{number}").touch()

    counts = []
    (tmp_path / "scratch").mkdir()
    for _ in range(8):
        cues.on(READY, count_and_fail)
    fail_often()
    assert ["from standby" in line for line in cues.about_rounds()] == [True, False] * 4
    assert all(min(each[4:]) <= max(each[:4]) for each in zip(*counts, strict=True)), counts
    assert not standbys() and not os.listdir(tmp_path / "scratch")


@pytest.mark.long
def test_standbys_go_when_memory_is_short(tmp_path, cues, monkeypatch):
    cues.on(READY, lambda: monkeypatch.setattr(pacing, "memory_use", lambda: (95 << 20, 100 << 20)))
    cues.on("this round gets no more", (tmp_path / "go").touch)
    fail_once(folder=str(tmp_path))
    assert cues.about_rounds() == [
        "round 2 starts without standby workers: memory is short: 95 MiB of 100 MiB are in use"
    ]


@pytest.mark.long
def test_no_standby_outlives_a_gpu_error(tmp_path, cues):
    cues.on(READY, (tmp_path / "go").touch)
    fail_once(folder=str(tmp_path), fault="CUDA error: an illegal memory access was encountered")
    assert cues.about_rounds() == [
        "round 2 starts without standby workers: the fault was a GPU error or a lack of memory"
    ]


@pytest.mark.long
def test_a_pause_is_no_hang_and_a_hang_after_it_is_found(tmp_path, cues):
    @task(task_config=Elastic(max_restarts=2, standby=True, hang_timeout=3))
    def hang_twice() -> int:
        heartbeat()
        checkpoint.load()
        if (restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) == 2:
            return restarts
        time.sleep(1)
        if not restarts:
            checkpoint.save({}, step=1)
        while not restarts and not (tmp_path / "go").exists():
            heartbeat()
            time.sleep(0.02)
        (tmp_path / f"hung-{restarts}").touch()
        return time.sleep(1000)

    cues.on(READY, (tmp_path / "go").touch)
    assert hang_twice() == 2
    assert cues.about_rounds()[0] == "round 2 starts from standby workers"
    assert (tmp_path / "hung-1").exists(), "it was taken for hung as it was promoted"


def test_a_standby_gives_way_until_it_is_promoted(tmp_path, cues, monkeypatch):
    """It is promoted in the middle of its set-up, and as it is stopped."""

    @task(task_config=Elastic(max_restarts=1, standby=True))
    def slow_set_up() -> list[int]:
        while programs.is_standby(psutil.Process()):
            time.sleep(0.01)
        if checkpoint.load() is None:
            checkpoint.save({}, step=1)
            wait_for(lambda: any(each.status() == psutil.STATUS_STOPPED for each in standbys(agent)), "its stop")
            raise RuntimeError
        return [os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)]

    agent = os.getpid()
    monkeypatch.setattr(pacing, "_is_every_core_busy", lambda: bool(standbys()))
    monkeypatch.setattr(pacing, "STOP_TIME", 1000)
    assert slow_set_up() == [os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)]
    assert cues.about_rounds() == ["round 2 starts from standby workers"]


@pytest.mark.long
def test_output_directories_get_the_files_of_promoted_workers(tmp_path, cues, monkeypatch):
    @task(task_config=Elastic(nnodes=2, max_restarts=1, standby=True))
    def write() -> FlyteDirectory:
        dist.init_process_group("gloo")
        if checkpoint.load() is None:
            checkpoint.save({}, step=1)
            wait_for((tmp_path / "go").exists, "standbys")
            raise RuntimeError
        os.makedirs("model")
        Path(f"model/rank-{dist.get_rank()}").touch()
        return FlyteDirectory("model")

    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")
    monkeypatch.chdir(tmp_path)
    cues.on("paused at its first use of checkpoint", (tmp_path / "go").touch)
    assert sorted(os.listdir(write().download())) == ["rank-0", "rank-1"]
    assert cues.about_rounds() == ["round 2 starts from standby workers"]


SCRIPT = """
    import os, time
    from flytekitplugins_elastic import checkpoint

    if checkpoint.load() is None:
        checkpoint.save({}, step=1)
        while not os.path.exists("go"):
            time.sleep(0.02)
        raise SystemExit(3)
    print("restarts:", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.mark.parametrize(
    "method", ["warm", *(pytest.param(each, marks=pytest.mark.long) for each in ("spawn", "fork"))]
)
def test_the_command_line_has_standbys_too(tmp_path, method):
    script = programs.write(tmp_path / "train.py", SCRIPT, "")
    command = "flyte-elastic", "run", "--standby", "--max-restarts=1", f"--start-method={method}", str(script)
    with programs.Program(*command, cwd=tmp_path) as program:
        program.read_until(READY)
        (tmp_path / "go").touch()
        assert re.search(r"(?s)round 2 starts from standby workers.*restarts: 1", program.finish())
        program.assert_nothing_is_left()


@pytest.mark.long
def test_flyte_2_has_standbys_too(tmp_path):
    source = """
        import os, time
        import flyte
        from flytekitplugins_elastic import checkpoint
        from flytekitplugins_elastic.flyte2 import Elastic

        env = flyte.TaskEnvironment("train", plugin_config=Elastic(standby=True))

        @env.task
        def train() -> str:
            if checkpoint.load() is None:
                checkpoint.save({}, step=1)
                while not os.path.exists("go"):
                    time.sleep(0.02)
                raise ValueError
            return os.environ["TORCHELASTIC_RESTART_COUNT"]

        if __name__ == "__main__":
            flyte.init()
            print("restarts:", flyte.run(train).outputs()[0])
    """
    env = {"DO_NOT_TRACK": "1", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    with programs.Program(programs.write(tmp_path / "wf.py", source, ""), env=env, cwd=tmp_path) as program:
        assert "paused at its first use of checkpoint" in program.read_until(READY)
        (tmp_path / "go").touch()
        assert re.search(r"(?s)round 2 starts from standby workers.*restarts: 1", program.finish())


@pytest.mark.long
def test_the_static_backend_has_standbys_too(tmp_path, network, monkeypatch):
    """Its ranks go against the pods' numbers. A worker fails, a pod is replaced, and a worker fails again."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (calm := tmp_path / "calm").mkdir()
    expected = learn.with_config(Elastic(nproc_per_node=2))(folder=str(calm), steps=40)
    for name in ("hold-3", "5-1-worker", "hold-12", "hold-20", "22-0-worker"):
        (tmp_path / name).touch()

    def start(number):
        host, _, port = network.endpoint("job-worker-1").rpartition(":")
        launcher = {"PET_MASTER_ADDR": host, "PET_MASTER_PORT": port, "PET_RDZV_ENDPOINT": None}
        job.start(number, env=launcher | {"PET_NODE_RANK": str(1 - number)})

    def wait_at(step, *counts):
        wait_for(lambda: len([*tmp_path.glob(f"held-{step}-*")]) == 2, job.logs)
        wait_for(lambda: all(job.pods[n].output.count(READY) >= count for n, count in enumerate(counts)), job.logs)

    config = Elastic(2, max_restarts=2, rdzv_backend="static", standby=True)
    inputs = {"folder": str(tmp_path), "steps": 40}
    with Job.of_task(learn.with_config(config), inputs, tmp_path / "job", network) as job:
        start(1)
        start(0)
        wait_at(3, 1, 1)
        (tmp_path / "hold-3").unlink()
        wait_at(12, 2, 2)
        job.pods[0].kill()
        job.pods[0].wait()
        job.pods[1].wait_for_line("is gone")
        (tmp_path / "hold-12").unlink()
        start(0)
        wait_at(20, 1, 3)
        (tmp_path / "hold-20").unlink()
        assert job.finish().text == expected
        rounds = re.findall(r"round \d starts (from|without) standby", job.pods[1].output)
        assert rounds == ["from", "without", "from"], job.logs()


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
