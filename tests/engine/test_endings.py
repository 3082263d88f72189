"""However a worker ends, what it is writing gets as long as under torchrun, and nothing else is waited for."""

import asyncio
import os
import shlex
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import programs
import pytest
import torch
import torch.distributed as dist
from flytekit import task
from servers import wait_for

from flytekitplugins_elastic import Elastic, ElasticScript, WorkerFailedError, heartbeat, resumable
from flytekitplugins_elastic.engine.agent.group import Group
from flytekitplugins_elastic.system import limits

SAVES_WHEN_SIGNALLED = """
    import os, signal, sys, time

    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with open("state", "w", buffering=1) as file:
            print("begun", file=file)
            time.sleep(1)
            print("whole", file=file)
        sys.exit(143)

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        sys.exit(open("state").read() != "begun\\nwhole\\n")
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, save)
        open("ready", "w").close()
        time.sleep(1000)
    while not os.path.exists("ready"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", ["script", "shell"])
def test_a_scripts_handler_finishes_its_file_when_a_peer_is_killed(tmp_path, form):
    program = {"script": programs.write(tmp_path / "train.py", SAVES_WHEN_SIGNALLED, "")}
    if form == "shell":
        (shell := tmp_path / "train.sh").write_text(f"#!/bin/sh\n{shlex.quote(sys.executable)} train.py\nexit $?\n")
        shell.chmod(0o755)
        program = {"executable": str(shell)}
    ElasticScript("train", **program, task_config=Elastic(nproc_per_node=2, max_restarts=1))()
    assert Path("state").read_text() == "begun\nwhole\n"


def test_after_a_hang_no_node_starts_before_a_handler_has_saved(tmp_path):
    @task(task_config=Elastic(nnodes=2, hang_timeout=1, max_restarts=1))
    def train(folder: str) -> None:
        state, asked = Path(folder, "state"), []
        if restarts():
            assert state.read_text() == "whole"
            return
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        dist.init_process_group("gloo")
        dist.barrier()
        heartbeat()
        while not asked:
            time.sleep(0.01)
        time.sleep(1)
        state.write_text("whole")

    train(folder=str(tmp_path))


def test_lightnings_handler_is_waited_for_unless_it_is_alone_under_resumable(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLYTE_ELASTIC_GRACE_SECONDS", "1")

    @task(task_config=Elastic(nproc_per_node=3))
    def train(folder: str) -> None:
        import lightning

        rank = os.environ["RANK"]

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

            def training_step(self, batch):
                time.sleep(0.5)  # The worker looks at its handler 25 times a second.
                dist.barrier()
                dist.broadcast = lambda *_, **__: None  # The handler's, which fails on either rank as rank 2 is dead.
                Path(folder, rank).touch()
                time.sleep(1000)

        if rank == "1":
            signal.signal(signal.SIGTERM, lambda *_: None)
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_steps=1)
        if rank == "2":
            threading.Thread(target=kill_this_worker, args=(folder,), daemon=True).start()
        resumable(trainer).fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))

    with pytest.raises(WorkerFailedError, match="rank 2 .* SIGKILL"):
        train(folder=str(tmp_path))
    waited_for = [rank for rank in range(3) if f"rank {rank} has had 1 s for its signal handler" in caplog.text]
    assert waited_for == [1]


def kill_this_worker(folder):
    while not all(Path(folder, rank).exists() for rank in "012"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def test_threads_are_waited_for_and_named_after_a_crash_and_after_a_return(tmp_path, caplog):
    @task(task_config=Elastic(max_restarts=1))
    def train(folder: str) -> str:
        def write():
            while restarts() and not Path(folder, "go on").exists():
                time.sleep(0.01)
            time.sleep(0.5)
            Path(folder, f"file-{restarts()}").write_text("whole")

        threading.Thread(target=write, name="writer").start()
        assert restarts()
        return Path(folder, "file-0").read_text()

    def answer():
        wait_for(lambda: "waits for its non-daemon thread 'writer'" in caplog.text, "the reminder")
        (tmp_path / "go on").touch()

    threading.Thread(target=answer, daemon=True).start()
    assert (train(folder=str(tmp_path)), (tmp_path / "file-1").read_text()) == ("whole", "whole")


def test_a_kill_after_the_return_is_a_failure_and_blames_memory_only_on_evidence(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/pod\n")
    (tmp_path / "pod").mkdir()
    (events := tmp_path / "pod/memory.events").write_text("oom 9\noom_kill 3\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")

    @task(task_config=Elastic())
    def train(kills: int) -> None:
        def die():
            threading.main_thread().join()
            events.write_text(f"oom 9\noom_kill {kills}\n")
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=die).start()

    for kills in (3, 4):
        with pytest.raises(WorkerFailedError, match="was killed by SIGKILL") as caught:
            train(kills=kills)
        assert ("ran out of memory" in str(caught.value)) == (kills == 4)


def test_a_round_that_stops_before_its_workers_are_placed_places_none():
    class SlowPreloader:
        has_placed = False

        async def place(self, specs):
            await is_ready.wait()
            self.has_placed = True
            return []

    async def stop_at_once():
        group = Group(preloader, None, print, journal=None)
        group.start([], has_epilogue=False, traces={}, standbys=None)
        await asyncio.sleep(0)
        group.ask_to_end(signal.SIGTERM)
        assert await group.end(0, 0)
        is_ready.set()
        await asyncio.sleep(0)

    preloader, is_ready = SlowPreloader(), asyncio.Event()
    asyncio.run(stop_at_once())
    assert not preloader.has_placed


def test_ctrl_c_reaches_a_script_as_under_torchrun(tmp_path):
    source = """
        import time
        try:
            print("training")
            time.sleep(1000)
        except KeyboardInterrupt:
            time.sleep(1)
            print("saved")
    """
    with programs.Program("flyte-elastic", "run", programs.write(tmp_path / "train.py", source, "")) as program:
        program.read_until("training")
        program.process.send_signal(signal.SIGINT)
        assert "saved" in program.finish(status=130)


@pytest.mark.long
def test_an_evicted_node_uploads_while_a_handler_runs_and_the_flag_bounds_the_handler(tmp_path):
    source = """
        import glob, signal, sys, time
        from flytekitplugins_elastic import checkpoint

        def save(*_):
            checkpoint.save(99, step=99)
            while not glob.glob("steps/**/step-*99-*", recursive=True):
                time.sleep(0.1)
            print("uploaded")
            sys.exit()

        checkpoint.save(1, step=1)
        signal.signal(signal.SIGTERM, save)
        print("training")
        time.sleep(1000)
    """
    script = programs.write(tmp_path / "train.py", source, "")
    for flag, expected in (("--checkpoint-path=steps", "uploaded"), ("--shutdown-timeout=1", "has had 1 s for its")):
        with programs.Program("flyte-elastic", "run", flag, script) as program:
            program.read_until("training")
            program.process.terminate()
            assert expected in program.finish(status=143)
        shutil.rmtree(tmp_path / "steps", ignore_errors=True)


def test_ctrl_c_while_the_command_loads_exits_with_130(tmp_path):
    script = programs.write(tmp_path / "train.py", "import time; time.sleep(1000)", "")
    with programs.Program("flyte-elastic", "run", script, env={"PYTHONPROFILEIMPORTTIME": "1"}) as program:
        program.read_until("flytekitplugins_elastic.launcher")
        program.process.send_signal(signal.SIGINT)
        assert "Traceback" not in program.finish(status=130)
        program.assert_nothing_is_left()
