"""Trainers on pods that share no folder, with default options. `make frameworks` runs every case."""

import json
import os
from collections import Counter

import pytest
from servers import wait_for
from testbed import Job
from trainers import batches_taken, train

from flytekitplugins_elastic import Elastic


def cases(*each):
    """The first is in every run. Each costs a minute of imports, in pods that do not share them."""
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


@pytest.mark.parametrize(
    ("library", "variant"), cases(("transformers", "FSDP2"), ("transformers", "PEFT"), ("lightning", "FSDP2"))
)
def test_a_killed_worker_a_replaced_pod_and_a_retry(tmp_path, network, base, library, variant):
    options = options_of(library, base, size=44, variant=variant)
    expected = undisturbed(tmp_path, Elastic(nproc_per_node=2), library, options)
    inputs = {"folder": str(tmp_path), "library": library, "options": options}

    def attempt(number):
        paths = {"checkpointOutputPrefix": tmp_path / f"{number}", "prevCheckpointPrefix": tmp_path / f"{number - 1}"}
        task = train.with_config(Elastic(2, max_restarts=1))
        return Job.of_task(task, inputs, tmp_path / f"attempt-{number}", network, paths=paths)

    for name in ("3-1-worker", "hold-5", "10-0-worker"):
        (tmp_path / name).touch()
    with attempt(1) as job:
        job.start()
        wait_for(lambda: len(list(tmp_path.glob("held-5-*"))) == 2, job.logs)
        job.pods[0].kill()
        job.pods[0].wait()
        job.pods[1].wait_for_line("is gone")
        (tmp_path / "hold-5").unlink()
        job.start(0)
        assert "SIGKILL" in job.finish().error.message
        assert job.logs().count("resuming from step") >= 2
    with attempt(2) as job:
        job.start()
        assert json.loads(job.finish().text) == expected
        assert "in the blob store" in job.logs()
    assert Counter(step for step, *_ in batches_taken(tmp_path))[0] == 4, "it started afresh"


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
