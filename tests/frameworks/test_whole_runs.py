"""The best model and the logs outlive a killed worker, a replaced pod and a retry, on pods that share no folder."""

import json
import os

import pytest
from servers import wait_for
from testbed import Job
from whole_run import run_on_pods

from flytekitplugins_elastic import Elastic

LIBRARIES = ["lightning", "transformers"]


@pytest.mark.parametrize("library", LIBRARIES if os.environ.get("ALL_FRAMEWORKS") else LIBRARIES[:1])
def test_the_best_model_and_the_logs_are_those_of_an_undisturbed_run(library, tmp_path, network, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "undisturbed").mkdir()
    on_one_node = run_on_pods.with_config(Elastic(nproc_per_node=2, start_method="fork"))
    expected = json.loads(on_one_node(library=library, folder=str(tmp_path / "undisturbed")))
    (folder := tmp_path / "killed").mkdir()
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")

    def attempt(number):
        paths = {"checkpointOutputPrefix": tmp_path / f"{number}", "prevCheckpointPrefix": tmp_path / f"{number - 1}"}
        task, inputs = run_on_pods.with_config(Elastic(2, max_restarts=1)), {"library": library, "folder": str(folder)}
        return Job.of_task(task, inputs, tmp_path / f"attempt-{number}", network, paths=paths)

    # The best model is that of step 4 under Transformers, and of step 6 under Lightning.
    for name in ("kill-3-1", "hold-7", "kill-8-0"):
        (folder / name).touch()
    with attempt(1) as job:
        job.start()
        wait_for(lambda: len(list(folder.glob("held-7-*"))) == 2, job.logs)
        job.pods[0].kill()
        job.pods[0].wait()
        job.pods[1].wait_for_line("is gone")
        (folder / "hold-7").unlink()
        job.start(0)
        assert "SIGKILL" in job.finish().error.message
        assert "the resume is verified" in job.logs()
    with attempt(2) as job:
        job.start()
        assert json.loads(job.finish().text) == expected
        assert "in the blob store" in job.logs()
    assert len(list(folder.glob("disk-*"))) == 5
    assert (len(expected["logs"]["tensorboard"]), expected["every rank has the best"]) == (1, True)
