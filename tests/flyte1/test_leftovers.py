"""Files that an earlier round left in a returned directory."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from flytekit import FlyteDirectory, current_context, task
from test_directories import SEARCH_PATH, contents
from testbed import Job

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.engine.worker.leftovers import BEFORE_THE_JOB, Leftovers
from flytekitplugins_elastic.engine.worker.node_record import RecordedRound


def check(nodes, sizes=(4, 3), is_lost=True):
    """Each node's files, where a star marks those of the last round."""
    listings = [{name.rstrip("*"): 1 + name.endswith("*") for name in files.split()} for files in nodes]
    Leftovers(listings, {1: RecordedRound(1, 0, sizes[0], is_lost), 2: RecordedRound(2, 0, sizes[1], False)}).check(
        "out"
    )


def shared(files):
    return [files] * 3


@pytest.mark.parametrize(
    ("nodes", "sizes", "named"),
    [
        (["part-0*", "part-2 part-1*", "part-3 part-2*"], (4, 3), "the last round's: part-3. "),
        (shared("part-0* part-1* part-2* part-3"), (4, 3), "the last round's: part-3. "),
        (shared("r1/a* r2/a* r3/a* r4/a"), (4, 3), "the last round's: r4/a. "),
        (shared("__0_0.distcp* __3_0.distcp log_probs0.npy* log_probs3.npy"), (4, 3), "__3_0.distcp, log_probs3.npy"),
        (shared("p-00000-of-00003 p-00000-of-00004*"), (3, 4), "the last round's: p-00000-of-00003. "),
        (["step5-rank0 step9-rank0*", "step5-rank2 step9-rank1*", "step9-rank2*"], (4, 3), "step5-rank0, step5-rank2"),
        (["1f3a", "9c2e", "77b0*"], (3, 3), "is not whole. In an earlier round, nodes wrote 1f3a, 9c2e"),
    ],
)
def test_files_in_doubt_are_named(nodes, sizes, named):
    with pytest.raises(SetupError) as error:
        check(nodes, sizes)
    assert named in str(error.value)


@pytest.mark.parametrize(
    ("nodes", "sizes", "is_lost"),
    [
        (["epoch-0.pt epoch-1.pt epoch-2.pt* config.json", "config.json", ""], (4, 3), True),
        (shared("step5-rank0 step5-rank3 step9-rank0* best-0.3.pt best-0.2.pt* loss-90 loss-70*"), (4, 3), True),
        (["part-0*", "part-2 part-1*", "part-2*"], (3, 3), True),
        (["step5-rank0 step9-rank0*", "step5-rank1 step9-rank1*", "step9-rank2*"], (2, 3), False),
        (
            ["rank0.log* checkpoint-5/rng_0", "rank3.log checkpoint-5/rng_3", "events.out.tfevents.3 logs/a"],
            (4, 3),
            True,
        ),
    ],
)
def test_what_a_resumed_program_wrote_is_kept(nodes, sizes, is_lost):
    check(nodes, sizes, is_lost)
    if is_lost:  # The same job is refused for one file more, so the check has looked.
        with pytest.raises(SetupError, match="own-1, own-2"):
            check([f"{nodes[0]} own-1", f"{nodes[1]} own-2", nodes[2]], sizes)


def test_files_from_before_the_job_are_the_users():
    rounds = {1: RecordedRound(1, 0, 4, True), 2: RecordedRound(2, 0, 3, False)}
    Leftovers([{"part-0": 2, "part-3": BEFORE_THE_JOB}], rounds).check("out")
    with pytest.raises(SetupError, match="part-3"):  # A node that was there knows better than one that came later.
        Leftovers([{"part-0": 2, "part-3": BEFORE_THE_JOB}, {"part-3": 1}], rounds).check("out")


@task(task_config=Elastic(nnodes="1:3", max_restarts=3, rdzv_configs={"last_call_timeout": 300}))
def write_parts(nodes: int) -> FlyteDirectory:
    """Each round but one of that many nodes stands still, once it has written its parts."""
    (out := Path(current_context().working_directory, "out")).mkdir(exist_ok=True)
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    (out / f"part-{rank}").write_text(f"{rank} of {size}")
    dist.barrier()
    print(f"wrote {size} parts")
    time.sleep(600 * (size != nodes))
    return FlyteDirectory(out)


@pytest.mark.long
def test_a_part_of_a_larger_round_fails_the_job_at_once(tmp_path, network):
    env = {"PYTHONPATH": os.pathsep.join(SEARCH_PATH)}
    with Job.of_task(write_parts, {"nodes": 2}, tmp_path / "job", network, env) as job:
        job.start()
        job.pods[2].wait_for_line("wrote 3 parts")
        job.pods[1].kill()
        verdict = job.finish()
        assert job.pods[0].output.count("wrote 2 parts") == 1
    assert "beside the last round's: part-2. " in verdict.error.message and not verdict.recoverable


def test_a_node_that_is_left_alone_checks_too(tmp_path, network):
    env = {"PYTHONPATH": os.pathsep.join(SEARCH_PATH)}
    two = write_parts.with_config(Elastic("1:2", rdzv_configs={"last_call_timeout": 300}))
    with Job.of_task(two, {"nodes": 1}, tmp_path / "job", network, env) as job:
        job.start()
        job.pods[1].wait_for_line("wrote 2 parts")
        job.pods[0].kill()
        verdict = job.finish()
    assert "beside the last round's: part-1. " in verdict.error.message and not verdict.recoverable


def test_a_range_that_gets_one_node_returns_its_directory():
    one = write_parts.with_config(Elastic("1:2", rdzv_configs={"last_call_timeout": 0}))
    assert contents(one(nodes=1)) == {"part-0": "0 of 1"}


def test_a_newer_file_wins_and_an_earlier_rounds_own_stay(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")
    monkeypatch.chdir(tmp_path)

    @task(task_config=Elastic(nnodes=3, max_restarts=1))
    def write() -> FlyteDirectory:
        os.makedirs("out", exist_ok=True)
        dist.init_process_group("gloo")
        rank, restarts = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        Path("out", f"step-{restarts}-rank-{rank}").write_text("kept")
        Path("out", f"part-{(rank + restarts) % 3}").write_text(f"round {restarts}")
        dist.barrier()
        if not restarts and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        return FlyteDirectory("out")

    steps = {f"step-{step}-rank-{rank}": "kept" for step in range(2) for rank in range(3)}
    assert contents(write()) == steps | {f"part-{rank}": "round 1" for rank in range(3)}
    assert "different files" not in capfd.readouterr().err
