"""Training that is disturbed ends where undisturbed training does."""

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
def test_killed_workers_and_nodes_leave_the_weights_bit_identical(tmp_path, caplog, sharded):
    config, inputs = Elastic(2, 2, max_restarts=10), {"steps": 50, "sharded": sharded, "pause": 0.02}
    expected = undisturbed(tmp_path, config, **inputs)
    chance = random.Random(1)
    for index, step in enumerate(range(4, 46, 7)):
        step += chance.randrange(3)
        fault = f"{step}-{chance.randrange(2, 4)}-node" if index % 2 else f"{step}-{chance.randrange(4)}-worker"
        (tmp_path / (f"save-{fault}" if index % 3 else fault)).touch()
    assert json.loads(learn.with_config(config)(folder=str(tmp_path), **inputs)) == expected
    assert not list(tmp_path.glob("*-*-*"))
    assert caplog.text.count("resuming from step") == caplog.text.count(" in memory") >= 6


@pytest.mark.parametrize("sharded", [pytest.param(False, marks=pytest.mark.long), True], ids=["DDP", "FSDP2"])
def test_a_changing_world_size_changes_the_weights_by_rounding_alone(tmp_path, network, sharded):
    inputs = {"steps": 30, "sharded": sharded, "dropout": 0.0, "pause": 0.0}
    expected = undisturbed(tmp_path, Elastic(nproc_per_node=2), **inputs)
    options = {"rdzv_configs": {"last_call_timeout": 0}, "checkpoint_path": "{inputs.folder}/run"}
    task, env = learn.with_config(Elastic("1:2", 2, **options)), {"FLYTE_ELASTIC_LOG_LEVEL": "DEBUG"}
    with Job.of_task(task, {"folder": str(tmp_path), **inputs}, tmp_path / "job", network, env) as job:
        holds = [tmp_path / "hold-7", tmp_path / "hold-16"]
        for hold in holds:
            hold.touch()
        job.start(0)
        wait_for(lambda: len(list(tmp_path.glob("held-7-*"))) == 2, job.logs)
        job.start(1)
        job.pods[0].wait_for_line("4 workers on 2 nodes")
        holds[0].unlink()
        wait_for(lambda: len(list(tmp_path.glob("held-16-*"))) == 4, job.logs)
        if sharded:
            job.pods[0].wait_for_line("step 15 is on two nodes")
        job.pods[1].kill() if sharded else job.pods[1].terminate()
        job.pods[0].wait_for_line("round 3 starts")
        holds[1].unlink()
        actual = json.loads(job.finish().text)
        assert "resuming from step 15 in memory" in job.pods[0].output
    assert len(list(tmp_path.glob("run/step-000000000029-*/manifest.json"))) == 1
    assert steps_taken(tmp_path) == [(step, 4 if 7 <= step < 16 else 2) for step in range(30)]
    torch.testing.assert_close(torch.tensor(actual["weights"]), torch.tensor(expected["weights"]))


def test_shards_outlive_the_eviction_of_all_pods_and_a_final_failure(tmp_path, network):
    expected = undisturbed(tmp_path, Elastic(nproc_per_node=2), steps=12, sharded=True)
    inputs = {"folder": str(tmp_path), "steps": 12, "sharded": True, "dropout": 0.2, "pause": 0.0}
    with Minio(tmp_path, network.address) as minio:
        bucket = minio.new_bucket()

        def attempt(number, config):
            paths = {"checkpointOutputPrefix": f"{bucket}/{number}", "prevCheckpointPrefix": f"{bucket}/{number - 1}"}
            folder = tmp_path / f"attempt-{number}"
            env = minio.flyte_env | {
                "OMP_NUM_THREADS": "1"
            }  # A node's only worker would get more, and round otherwise.
            job = Job.of_task(learn.with_config(config), inputs, folder, network, env, paths)
            job.start()
            return job

        (tmp_path / "hold-4").touch()
        with attempt(1, Elastic(2)) as job:
            wait_for(lambda: len(list(tmp_path.glob("held-4-*"))) == 2, job.logs)
            job.pods[0].terminate()
            job.pods[1].wait_for_line("got SIGTERM and is gone")
            job.pods[1].terminate()
            assert ([pod.wait() for pod in job.all_pods], job.stored_files) == ([143, 143], [])
        (tmp_path / "hold-4").unlink()
        (tmp_path / "8-0-worker").touch()
        with attempt(2, Elastic(nproc_per_node=2)) as job:
            assert "SIGKILL" in job.finish().error.message
            assert f"resuming from step 3 in the blob store, at {bucket}/1/elastic/step-" in job.logs()
        with attempt(3, Elastic(nproc_per_node=2)) as job:
            assert json.loads(job.finish().text) == expected
    assert len(steps_taken(tmp_path)) <= 14
