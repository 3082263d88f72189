"""DeepSpeed's ZeRO on its CPU accelerator and gloo. `make long` has every stage under both libraries."""

import json
import os
from collections import Counter

import pytest
import versions
from zero import train

from flytekitplugins_elastic import Elastic

LONG = pytest.mark.long
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}
OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 4}},
}
CASES = {
    "transformers, stage 3": ("transformers", 3, {}),
    "transformers, stage 2, bf16": ("transformers", 2, {"config": BF16 | OWN_OPTIMIZER}),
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
    assert steps["1"] == steps["5"] < steps["3"]
