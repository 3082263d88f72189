"""A job that loses and gains nodes ends as one that always had them all. `make frameworks` runs every case."""

import importlib
import json
import os

import held
import pytest
from matrix.job import IMPORTED_LATER

from flytekitplugins_elastic import Elastic

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = {
    "transformers": ("transformers", {}),
    "lightning": ("lightning", {}),
    "own loop": ("own", {}),
    "transformers, FSDP2": ("transformers", {"variant": "FSDP2"}),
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


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(library, options, nnodes, nodes, stop_at=-1, **config):
        for module in IMPORTED_LATER.get(library, ()):
            importlib.import_module(module)
        monkeypatch.setenv("FLYTE_ELASTIC_LOCAL_NODES", str(nodes))
        config |= {"checkpoint_path": str(tmp_path / str(nnodes).replace(":", "-")), "may_change": ["nodes", "stop_at"]}
        task = held.train.with_config(
            Elastic(nnodes, start_method="fork", rdzv_configs={"last_call_timeout": 0}, **config)
        )
        inputs = {"folder": str(tmp_path), "library": library, "options": json.dumps(options)}
        inputs |= {"nodes": nodes, "stop_at": stop_at}
        if stop_at < 0:
            return json.loads(task(**inputs))
        with pytest.raises(Exception, match="raised StoppedError"):
            task(**inputs)

    return run


@pytest.mark.parametrize("name", CASES if os.environ.get("ALL_FRAMEWORKS") else [*CASES][:3])
def test_the_number_of_nodes_changes_only_rounding(name, run, capfd):
    expected = run(*CASES[name], 3, nodes=3)
    run(*CASES[name], "1:3", nodes=2, stop_at=1)
    run(*CASES[name], "1:3", nodes=1, stop_at=3)
    actual = run(*CASES[name], "1:3", nodes=2)
    for key in expected:
        assert actual[key] == pytest.approx(expected[key], abs=1e-5), key
    output = capfd.readouterr().err
    assert output.count("resuming from step") == 2
    assert "the global batch has changed" not in output
