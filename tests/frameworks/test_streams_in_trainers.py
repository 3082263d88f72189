"""Each library resumes a stream of `datasets` from its state, on real workers. test_streams.py has the permutations."""

import json
import re
from pathlib import Path

import programs
import pytest
from streamed import rows_read
from trainers import batches_taken, train

from flytekitplugins_elastic import Elastic

LONG = pytest.mark.long
# The Trainer's first epoch ends in step 76, with a batch of 3 rows for two ranks.
TRAINER = {"data": "datasets", "size": 607, "max_steps": 80, "logging_steps": 40}
UNSENT = {"accelerator_config": {"dispatch_batches": False}}


@pytest.mark.parametrize(
    ("library", "options"),
    [
        pytest.param("transformers", TRAINER, id="transformers"),
        pytest.param("transformers", TRAINER | {"dataloader_num_workers": 2}, marks=LONG, id="with workers"),
        pytest.param("transformers", TRAINER | UNSENT | {"max_steps": 74}, marks=LONG, id="each rank reads"),
        pytest.param(
            "lightning",
            {"data": "datasets, split", "size": 700, "max_epochs": -1, "max_steps": 80},
            marks=LONG,
            id="lightning",
        ),
        pytest.param("accelerate", {"data": "datasets", "size": 312}, marks=LONG, id="accelerate"),
        pytest.param("fabric", {"data": "datasets", "size": 160}, marks=LONG, id="fabric"),
    ],
)
def test_a_killed_worker_does_not_read_the_epoch_again(library, options, base, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ROWS_READ", str(tmp_path / "rows"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = options | ({"base": base} if library == "transformers" else {})
    task, runs = train.with_config(Elastic(nproc_per_node=2, max_restarts=1, start_method="fork")), []
    for name in ("undisturbed", "killed"):
        (folder := tmp_path / name).mkdir()
        if name == "killed":
            (folder / "70-1-worker").touch()
        result = task(folder=str(folder), library=library, options=json.dumps(options | {"every": 1}))
        runs.append((result, sorted({json.dumps(batch) for batch in batches_taken(folder)}), rows_read()))
    (*expected, rows), (*actual, rows_with_the_fault) = runs
    assert actual == expected
    assert rows < rows_with_the_fault < 1.5 * rows
    log = capfd.readouterr().err
    assert "the stream goes on from its state" in log
    assert "reading past" not in log


@LONG
def test_the_example(tmp_path):
    output = programs.run(Path(__file__).parents[2] / "examples/streaming.py", cwd=tmp_path)
    assert re.search(r"(?s)SIGKILL.*goes on from its state.*the resume is verified.*mean loss: [01]\.", output), output
