"""Training that is disturbed ends where undisturbed training does."""

import itertools
import json
import random

import pytest
import torch
from learner import learn, steps_taken
from servers import Minio, wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic


def undisturbed(folder, config, **inputs):
    (folder / "calm").mkdir()
    return json.loads(learn.with_config(config)(folder=str(folder / "calm"), **inputs))


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_killed_workers_and_nodes_leave_the_weights_bit_identical(tmp_path, monkeypatch, sharded):
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_INTERVAL", "0.2")
    config, inputs = Elastic(2, 2, max_restarts=10), {"steps": 50, "sharded": sharded, "pause": 0.02}
    expected = undisturbed(tmp_path, config, **inputs)
    chance = random.Random(1)
    for index, step in enumerate(range(4, 46, 7)):
        step += chance.randrange(3)
        fault = f"{step}-{chance.randrange(2, 4)}-node" if index % 2 else f"{step}-{chance.randrange(4)}-worker"
        (tmp_path / (f"save-{fault}" if index % 3 else fault)).touch()
    assert json.loads(learn.with_config(config)(folder=str(tmp_path), **inputs)) == expected
    assert not list(tmp_path.glob("*-*-*"))
    steps = [step for step, _ in steps_taken(tmp_path)]
    if not sharded:  # A lost node's shards come from the blob store, which is further behind.
        assert all(later >= earlier for earlier, later in itertools.pairwise(steps)), "more than a step was lost"


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_a_changing_world_size_changes_the_weights_by_rounding_alone(tmp_path, network, sharded):
    inputs = {"steps": 30, "sharded": sharded, "dropout": 0.0, "pause": 0.0}
    expected = undisturbed(tmp_path, Elastic(nproc_per_node=2), **inputs)
    task = learn.with_config(Elastic("1:2", 2, rdzv_configs={"last_call_timeout": 0}))
    env = {"FLYTE_ELASTIC_UPLOAD_INTERVAL": "0.2"}
    with Job.of_task(task, {"folder": str(tmp_path), **inputs}, tmp_path / "job", network, env) as job:
        holds = [tmp_path / "hold-7", tmp_path / "hold-16"]
        for hold in holds:
            hold.touch()
        job.start(0)
        wait_for(lambda: (6, 2) in steps_taken(tmp_path), job.logs)
        job.start(1)
        job.pods[0].wait_for_line("4 workers on 2 nodes")
        holds[0].unlink()
        wait_for(lambda: list(tmp_path.glob("job/checkpoints/elastic/step-*15-*/manifest.json")), job.logs)
        job.pods[1].kill()
        job.pods[0].wait_for_line("round 3 starts")
        holds[1].unlink()
        actual = json.loads(job.finish().text)
        assert ("resuming from step 15 in the blob store" in job.pods[0].output) == sharded
    assert steps_taken(tmp_path) == [(step, 4 if 7 <= step < 16 else 2) for step in range(30)]
    torch.testing.assert_close(torch.tensor(actual["weights"]), torch.tensor(expected["weights"]))


def test_sigterm_and_a_final_failure_flush_for_the_next_attempt(tmp_path, network):
    expected = undisturbed(tmp_path, Elastic(), steps=12)
    inputs = {"folder": str(tmp_path), "steps": 12, "sharded": False, "dropout": 0.2, "pause": 0.1}
    with Minio(tmp_path, network.address) as minio:
        bucket = minio.new_bucket()

        def attempt(number):
            paths = {"checkpointOutputPrefix": f"{bucket}/{number}", "prevCheckpointPrefix": f"{bucket}/{number - 1}"}
            job = Job.of_task(learn, inputs, tmp_path / f"attempt-{number}", network, minio.flyte_env, paths)
            job.start()
            return job

        (tmp_path / "hold-4").touch()
        with attempt(1) as job:
            wait_for(lambda: (3, 1) in steps_taken(tmp_path), job.logs)
            job.pods[0].terminate()
            assert (job.pods[0].wait(), job.stored_files) == (143, [])
        (tmp_path / "hold-4").unlink()
        (tmp_path / "8-0-worker").touch()
        with attempt(2) as job:
            assert "SIGKILL" in job.finish().error.message
        with attempt(3) as job:
            assert json.loads(job.finish().text) == expected
    assert len(steps_taken(tmp_path)) <= 14
