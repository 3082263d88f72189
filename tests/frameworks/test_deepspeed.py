"""DeepSpeed's ZeRO on its CPU accelerator and gloo. `make long` has every stage under both libraries."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import programs
import pytest
import torch
import versions
from servers import wait_for
from testbed import Job
from zero import train

from flytekitplugins_elastic import Elastic

pytestmark = pytest.mark.cold  # Transformers looks for DeepSpeed as it is imported.
LONG = pytest.mark.long
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}
OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 4}},
}
CASES = {
    "transformers, stage 3": ("transformers", 3, {}),
    "transformers, stage 2, bf16": ("transformers", 2, {"config": BF16 | OWN_OPTIMIZER, "warmup_steps": 4}),
    "transformers, stage 1": ("transformers", 1, {"config": BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}}),
    "transformers, stage 3, PEFT": ("transformers", 3, {"peft": True, "config": BF16 | OFFLOAD}),
    "accelerate, stage 1": ("accelerate", 1, {}),
    "accelerate, stage 2": ("accelerate", 2, {"config": OFFLOAD}),
    "accelerate, stage 3": ("accelerate", 3, {}),
    "accelerate, stage 2, fp16": (
        "accelerate",
        2,
        {"config": {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}},
    ),
}


@pytest.fixture(autouse=True)
def with_deepspeed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(folder := versions.install("deepspeed")), prepend=os.pathsep)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def inputs_of(folder, base, library, stage, options):
    folder.mkdir(exist_ok=True)
    options = options | ({"base": base} if library == "transformers" else {})
    return {"folder": str(folder), "library": library, "stage": stage, "options": json.dumps(options)}


@pytest.mark.parametrize("name", [pytest.param(name, marks=LONG) for name in CASES])
def test_a_killed_worker_changes_no_bit(name, tmp_path, base):
    """The undisturbed run is DeepSpeed's own, without `resumable`."""
    library, stage, options = CASES[name]
    task = train.with_config(Elastic(nproc_per_node=2, max_restarts=1))
    expected = task(**inputs_of(tmp_path / "plain", base, library, stage, options | {"plain": True}))
    (tmp_path / "kill-3-1").touch()
    assert task(**inputs_of(tmp_path, base, library, stage, options)) == expected
    steps = Counter((tmp_path / "steps").read_text().split())
    assert not (tmp_path / "kill-3-1").exists()
    assert steps["1"] == steps["5"], "it has not started over"


@pytest.mark.parametrize(
    ("stage", "to_the_end"), [(3, False), pytest.param(3, True, marks=LONG), pytest.param(2, True, marks=LONG)]
)
def test_the_node_that_is_left_has_all_of_the_state(stage, to_the_end, tmp_path, network, base):
    """It has the lost node's part only as a second copy, and the two parts become one."""
    inputs = inputs_of(tmp_path, base, "transformers", stage, {"dropout": 0})
    for name in ("note-1", "note-2", "note-3", "note-4", "hold-4"):
        (tmp_path / name).touch()
    with Job.of_task(train.with_config(Elastic("1:2")), inputs, tmp_path / "job", network) as job:
        job.start()
        wait_for(lambda: len(list(tmp_path.glob("held-4-2-*"))) == 2 or job.pods[0].ended_at, job.logs, timeout=250)
        assert not job.pods[0].ended_at, job.logs()
        job.pods[0].kill()
        job.pods[1].wait_for_line("1 worker on 1 node")
        (tmp_path / "hold-4").unlink()
        assert json.loads(job.finish().text)["steps"] == 6
        assert "in the blob store" not in job.logs()
    step = min(path.name.split("-")[1] for path in tmp_path.glob("state-*-1-0"))
    before, after = (torch.load(tmp_path / f"state-{step}-{size}-0") for size in (2, 1))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    if to_the_end:  # The global batch was held, so the end differs only by rounding.
        task = train.with_config(Elastic(nproc_per_node=2))
        task(**inputs_of(tmp_path / "whole", base, "transformers", stage, {"dropout": 0}))
        actual, expected = (torch.load(folder / "final-0") for folder in (tmp_path, tmp_path / "whole"))
        moments = [name for name in expected if name.startswith("exp_avg")]
        torch.testing.assert_close(*({name: each[name] for name in moments} for each in (actual, expected)))


@LONG
def test_a_retry_reads_every_nodes_part_from_the_blob_store(tmp_path, network):
    undisturbed = train.with_config(Elastic(nproc_per_node=2))
    expected = undisturbed(**inputs_of(tmp_path / "plain", None, "accelerate", 3, {"plain": True}))
    (tmp_path / "kill-3-1").touch()
    inputs = inputs_of(tmp_path, None, "accelerate", 3, {})
    for number in (1, 2):
        paths = {"checkpointOutputPrefix": tmp_path / f"{number}", "prevCheckpointPrefix": tmp_path / f"{number - 1}"}
        with Job.of_task(train.with_config(Elastic(2)), inputs, tmp_path / f"job{number}", network, paths=paths) as job:
            job.start()
            verdict, logs = job.finish(), job.logs()
    assert verdict.text == expected
    assert "in the blob store" in logs


@LONG
@pytest.mark.parametrize(
    ("nnodes", "stage", "options", "words"),
    [
        ("1:2", 2, {"config": {"train_batch_size": 8}}, "a number as DeepSpeed's train_batch_size"),
        ("1:2", 2, {"has_backend": False}, "each rank takes itself for the only one"),
        (1, 0, {}, "use ZeRO stage 1, 2 or 3"),
        (1, 2, {"optim": "adafactor"}, "the optimizer Adafactor under DeepSpeed"),
    ],
)
def test_what_would_not_be_exact_is_refused_before_training(nnodes, stage, options, words, tmp_path, base):
    with pytest.raises(Exception, match=words):
        train.with_config(Elastic(nnodes))(**inputs_of(tmp_path, base, "transformers", stage, options))
    assert not (tmp_path / "steps").exists()


@LONG
def test_the_example(tmp_path):
    output = programs.run(Path(__file__).parents[2] / "examples/with_deepspeed.py", cwd=tmp_path)
    assert re.search(r"(?s)starting at step 0.*SIGKILL.*starting at step [1-9].*final loss: 0\.", output), output
