"""A job that loses and gains nodes ends as one that always had them all. `make frameworks` runs every case."""

import importlib
import json
import os
import shutil
from pathlib import Path

import held
import pytest
import trainers
from matrix.job import IMPORTED_LATER

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.report import reporter

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = {
    "transformers, a loss that asks for the world size": ("transformers", {"variant": "own loss"}),
    "lightning": ("lightning", {}),
    "transformers": ("transformers", {}),
    "own loop": ("own", {}),
    "transformers, FSDP2": ("transformers", {"variant": "FSDP2"}),
    "transformers, SFT": ("transformers", {"variant": "SFT"}),
    "transformers, a mean loss": ("transformers", {"variant": "mean", "gradient_accumulation_steps": 1}),
    "transformers, each rank's tokens": ("transformers", {"average_tokens_across_devices": False}),
    "transformers, a stream": ("transformers", {"variant": "stream", "max_steps": 7}),
    "transformers, workers": (
        "transformers",
        {"dataloader_num_workers": 2, "dataloader_drop_last": True, "max_steps": 6},
    ),
    "transformers, split batches": (
        "transformers",
        {
            "accelerator_config": {"split_batches": True, "use_seedable_sampler": False},
            "per_device_train_batch_size": 6,
        },
    ),
    "transformers, by length": ("transformers", {"train_sampling_strategy": "group_by_length"}),
    "lightning, FSDP2": ("lightning", {"variant": "FSDP2"}),
    "lightning, scheduled accumulation": ("lightning", {"variant": "scheduled", "max_epochs": 3}),
    "lightning, a weighted sampler": ("lightning", {"variant": "weighted", "limit_train_batches": 3, "max_epochs": 3}),
    "lightning, workers": ("lightning", {"loader": {"num_workers": 2, "persistent_workers": True}}),
    "accelerate": ("own", {"variant": "accelerate", "num_workers": 2}),
    "fabric": ("own", {"variant": "fabric"}),
}


def some(cases, count):
    return cases if os.environ.get("ALL_FRAMEWORKS") else [*cases][:count]


def forked(library, nnodes, **config):
    """From this process, which spares each job the imports."""
    for module in IMPORTED_LATER.get(library, ()):
        importlib.import_module(module)
    return Elastic(nnodes, start_method="fork", rdzv_configs={"last_call_timeout": 0}, **config)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(library, options, nnodes, nodes, stop_at=-1, **config):
        monkeypatch.setenv("FLYTE_ELASTIC_LOCAL_NODES", str(nodes))
        config |= {"checkpoint_path": str(tmp_path / str(nnodes).replace(":", "-")), "may_change": ["nodes", "stop_at"]}
        task = held.train.with_config(forked(library, nnodes, **config))
        inputs = {"folder": str(tmp_path), "library": library, "options": json.dumps(options)}
        inputs |= {"nodes": nodes, "stop_at": stop_at}
        if stop_at < 0:
            return json.loads(task(**inputs))
        with pytest.raises(Exception, match="raised StoppedError"):
            task(**inputs)

    return run


@pytest.mark.parametrize("name", some(CASES, 3))
def test_the_number_of_nodes_changes_only_rounding(name, run, capfd):
    expected = run(*CASES[name], 3, nodes=3)
    jobs = [(3, 1), (2, 2), (1, 4)] if os.environ.get("ALL_FRAMEWORKS") else [(3, 1), (2, 4)]
    for nodes, stop_at in jobs:
        run(*CASES[name], "1:3", nodes, stop_at)
    actual = run(*CASES[name], "1:3", nodes=3)
    for key in expected:
        assert actual[key] == pytest.approx(expected[key], abs=1e-5), key
    output = capfd.readouterr().err
    assert output.count("resuming from step") == len(jobs)
    assert "the global batch has changed" not in output


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        ("lightning", {}),
        # In an epoch's short last batch, TRL counts the tokens of only some ranks.
        ("transformers", {"variant": "SFT", "dataloader_drop_last": True, "gradient_accumulation_steps": 1}),
    ],
    ids=["lightning", "transformers"],
)
def test_nodes_that_have_several_workers(case, run):
    """In a step of one batch, two of the four ranks repeat a micro-batch."""
    expected = run(*case, 3, nodes=3, nproc_per_node=2)
    run(*case, "1:3", nodes=1, stop_at=1, nproc_per_node=2)
    actual = run(*case, "1:3", nodes=2, nproc_per_node=2)
    for key in expected:
        assert actual[key] == pytest.approx(expected[key], abs=1e-5), key


@pytest.mark.parametrize("library", some(["lightning", "transformers"], 1))
def test_a_run_that_an_older_release_stored_goes_on_with_the_held_batch(library, base, tmp_path, capfd):
    """It had one rank, and had trained 4 of the 8 samples of its second epoch in its third step."""
    shutil.copytree(Path(__file__).parents[1] / "data" / f"resumable-{library}", tmp_path / "run")
    options = {"transformers": {"base": base, "variant": "PEFT"}, "lightning": {"variant": "small"}}[library]
    task = trainers.train.with_config(forked(library, "1:2", checkpoint_path=str(tmp_path / "run")))
    task(folder=str(tmp_path), library=library, options=json.dumps(options | {"size": 8}))
    steps = [step for step, _, _, samples in trainers.batches_taken(tmp_path) for _ in samples]
    assert steps == [3] * 4 + ([4] * 8 if library == "lightning" else [])
    assert "warning: the global batch has changed from 4 to 8 samples" in capfd.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_kills_change_nothing_while_the_batch_is_held(library, base, tmp_path, capfd):
    """On two of three ranks, with dropout and random loading. A step has three passes, and the last has two."""
    options = json.dumps({"size": 30} | ({"base": base} if library == "transformers" else {}))
    task = trainers.train.with_config(forked(library, "2:3", max_restarts=3))
    expected = task(folder=str(tmp_path), library=library, options=options)
    for name in ("2-1-worker", "3-0-worker", "5-1-worker"):
        (tmp_path / name).touch()
    assert task(folder=str(tmp_path), library=library, options=options) == expected
    output = capfd.readouterr().err
    assert "the resume is verified" in output and "the resume is not exact" not in output


REFUSED = [
    ("lightning", {"variant": "stream"}, "a stream under Lightning"),
    ("transformers", {"variant": "exchanges"}, "a loss that both reads the number of ranks and exchanges values"),
    ("lightning", {"variant": "exchanges"}, "a loss that both reads the number of ranks and exchanges values"),
    ("lightning", {"variant": "two"}, "several training loaders"),
    ("lightning", {"variant": "manual"}, "manual optimization"),
    ("lightning", {"variant": "mixes"}, "an on_train_batch_start that changes the batch"),
    ("lightning", {"use_distributed_sampler": False}, "a RandomSampler that is not sharded"),
    ("transformers", {"train_sampling_strategy": "batch_rebalance"}, "train_sampling_strategy"),
    (
        "transformers",
        {"variant": "stream", "max_steps": 2, "accelerator_config": {"dispatch_batches": False}},
        "a stream under dispatch_batches=False",
    ),
]


@pytest.mark.parametrize(("library", "options", "what"), some(REFUSED, 2))
def test_what_cannot_be_held_is_refused_while_all_nodes_are_there(library, options, what, run):
    with pytest.raises(Exception, match=f"cannot hold the global batch with {what}.*hold_batch=False"):
        run(library, options, "1:2", nodes=2)


@pytest.mark.parametrize("library", some(["lightning", "transformers"], 1))
def test_a_batch_that_follows_the_nodes_is_in_the_log_and_the_report(library, run, capfd, monkeypatch):
    run(library, {"hold_batch": False}, "1:3", nodes=2, stop_at=1)
    pages, render = [], reporter.render
    monkeypatch.setattr(reporter, "render", lambda *parts: pages.append(render(*parts)) or pages[-1])
    assert run(library, {"hold_batch": False}, "1:3", nodes=1)["steps"] == 1 + 5 + 7
    text = "the global batch has changed from 8 to 4 samples in each step"
    assert f"warning: {text}" in capfd.readouterr().err
    assert text in pages[-1]
