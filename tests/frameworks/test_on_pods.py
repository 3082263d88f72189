"""Trainers on pods that share no folder, with default options. `make frameworks` runs every case."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from servers import wait_for
from testbed import Job
from trainers import batches_taken, train
from whole_run import run_on_pods

from flytekitplugins_elastic import Elastic


def cases(*each):
    """The first is in every run."""
    return each if os.environ.get("ALL_FRAMEWORKS") else each[:1]


@pytest.fixture(autouse=True)
def separate_folders(monkeypatch):
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def options_of(library, base, **options):
    """Steps that are long beside a save, as real ones are."""
    return json.dumps({"pause": 0.05, **options} | ({"base": base} if library == "transformers" else {}))


def undisturbed(folder, config, library, options):
    (folder / "calm").mkdir()
    options = json.dumps(json.loads(options) | {"pause": 0})
    return json.loads(train.with_config(config)(folder=str(folder / "calm"), library=library, options=options))


def after_faults_and_a_retry(task, inputs, network, replaced_at, failed_at):
    """A worker is killed in step 3, then a pod is replaced, and then a second kill fails the attempt."""
    folder, task = Path(inputs["folder"]), task.with_config(Elastic(2, max_restarts=1))

    def attempt(number):
        paths = {"checkpointOutputPrefix": folder / f"{number}", "prevCheckpointPrefix": folder / f"{number - 1}"}
        return Job.of_task(task, inputs, folder / f"attempt-{number}", network, paths=paths)

    for name in ("3-1-worker", f"hold-{replaced_at}", f"{failed_at}-0-worker"):
        (folder / name).touch()
    with attempt(1) as job:
        job.start()
        wait_for(lambda: len(list(folder.glob(f"held-{replaced_at}-*"))) == 2, job.logs)
        job.pods[0].kill()
        job.pods[0].wait()
        job.pods[1].wait_for_line("is gone")
        (folder / f"hold-{replaced_at}").unlink()
        job.start(0)
        assert "SIGKILL" in job.finish().error.message
        assert job.logs().count("resuming from step") >= 2
        assert "the resume is verified" in job.logs()
    with attempt(2) as job:
        job.start()
        result = json.loads(job.finish().text)
        assert "in the blob store" in job.logs()
    return result


@pytest.mark.parametrize(
    ("library", "variant"), cases(("transformers", "FSDP2"), ("transformers", "PEFT"), ("lightning", "FSDP2"))
)
def test_a_killed_worker_a_replaced_pod_and_a_retry(tmp_path, network, base, library, variant):
    options = options_of(library, base, size=44, variant=variant)
    expected = undisturbed(tmp_path, Elastic(nproc_per_node=2), library, options)
    inputs = {"folder": str(tmp_path), "library": library, "options": options}
    assert after_faults_and_a_retry(train, inputs, network, replaced_at=5, failed_at=10) == expected
    assert Counter(step for step, *_ in batches_taken(tmp_path))[0] == 4, "it started afresh"


@pytest.mark.parametrize("library", cases("lightning", "transformers"))
def test_the_best_model_and_the_logs_are_those_of_an_undisturbed_run(tmp_path, network, library):
    for name in ("undisturbed", "killed"):
        (tmp_path / name).mkdir()
    on_one_node = run_on_pods.with_config(Elastic(nproc_per_node=2, start_method="fork"))
    expected = json.loads(on_one_node(library=library, folder=str(tmp_path / "undisturbed")))
    inputs = {"folder": str(tmp_path / "killed"), "library": library}
    # The best model is that of step 4 under Transformers, and of step 6 under Lightning.
    assert after_faults_and_a_retry(run_on_pods, inputs, network, replaced_at=7, failed_at=8) == expected
    assert len(list(tmp_path.glob("killed/disk-*"))) == 5
    assert (len(expected["logs"]["tensorboard"]), expected["every rank has the best"]) == (1, True)


@pytest.mark.parametrize(
    ("library", "variant", "nodes"),
    cases(("accelerate", "", 3), ("lightning", "", 3), ("fabric", "", 2)),
)
def test_killed_workers_and_nodes(tmp_path, base, library, variant, nodes):
    """With three ranks, the order in which DDP adds gradients up shows in the weights."""
    options = options_of(library, base, size=48, **({"variant": variant} if variant else {}))
    expected = undisturbed(tmp_path, Elastic(nproc_per_node=nodes), library, options)
    for name in ("3-0-worker", "7-1-node"):
        (tmp_path / name).touch()
    task = train.with_config(Elastic(nodes, max_restarts=1))
    assert json.loads(task(folder=str(tmp_path), library=library, options=options)) == expected
    assert not list(tmp_path.glob("*-*-*"))


@pytest.mark.parametrize("library", cases("lightning", "transformers"))
def test_a_batch_that_follows_the_nodes_trains_on_every_sample(tmp_path, network, base, library):
    epochs = {"num_train_epochs": 1} if library == "transformers" else {"max_epochs": 1}
    options = options_of(library, base, size=100, hold_batch=False, **epochs)
    inputs = {"folder": str(tmp_path), "library": library, "options": options}
    task = train.with_config(Elastic("1:3", rdzv_configs={"last_call_timeout": 0}))
    holds = [tmp_path / "hold-5", tmp_path / "hold-9"]
    for hold in holds:
        hold.touch()
    with Job.of_task(task, inputs, tmp_path / "job", network) as job:
        job.start(0)
        wait_for((tmp_path / "held-5-0").exists, job.logs)
        job.start(1, 2)
        job.pods[0].wait_for_line("3 workers on 3 nodes")
        holds[0].unlink()
        wait_for(lambda: len(list(tmp_path.glob("held-9-*"))) == 3, job.logs)
        job.pods[0].kill()
        job.pods[1].wait_for_line("2 workers on 2 nodes")
        holds[1].unlink()
        steps = json.loads(job.finish().text)["steps"]
    taken = batches_taken(tmp_path)
    last_size = {step: size for step, size, _, _ in taken}
    kept = {(step, rank, *samples) for step, size, rank, samples in taken if size == last_size[step]}
    seen = Counter(sample for _, _, *samples in kept for sample in samples)
    assert (set(last_size.values()), len(last_size)) == ({1, 2, 3}, steps)
    assert set(seen) == set(range(100))
    assert seen.total() - 100 <= 2 * (3 + 2) + 2 * 2, "a batch for each rank at each change, and the last one's padding"
