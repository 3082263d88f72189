"""Fails when a private name changes that `resumable` would otherwise pass over in silence. The rest raise."""

import inspect
from pathlib import Path

import datasets
import torchmetrics
import transformers
import trl
from lightning.pytorch import callbacks
from matrix.transformers_cases import Tokenizer
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins_elastic.frameworks import generators, lightning_checkpoint, repeats, transformers_trainer


def test_what_lightnings_callbacks_leave_out_of_their_state():
    made = {"ModelCheckpoint": callbacks.ModelCheckpoint(), "ThroughputMonitor": callbacks.ThroughputMonitor(len)}
    for kind, names in lightning_checkpoint._UNSAVED.items():
        assert set(names) <= vars(made[kind]).keys()


def test_the_counts_of_torchmetrics():
    assert set(repeats.COUNTS) <= vars(torchmetrics.RunningMean()).keys()


def test_the_buffer_by_which_trls_trainers_that_generate_are_known():
    for name in ("grpo", "rloo", "distillation"):
        source = (Path(trl.__file__).parent / "trainer" / f"{name}_trainer.py").read_text()
        assert "self._buffered_inputs = None" in source


def test_the_counters_of_transformers():
    source = inspect.getsource(transformers.Trainer)
    assert [name for name in transformers_trainer._COUNTERS if f"self.{name} = " not in source] == []


def test_the_owner_of_a_collators_generator():
    assert generators._OWNER in vars(transformers.DataCollatorForLanguageModeling(Tokenizer(), seed=1))


def test_a_loaders_persistent_iterator():
    assert {"_iterator", "_initial_iter_for_state_dict"} <= vars(StatefulDataLoader([1])).keys()


def test_the_stages_of_a_stream_of_datasets():
    stream = datasets.Dataset.from_dict({"x": [1]}).to_iterable_dataset()
    assert stream._starting_state_dict is None
    assert len(datasets.interleave_datasets([stream, stream])._ex_iterable.ex_iterables) == 2
    stage = stream.batch(by_column="x")._ex_iterable
    assert stage.is_batch_accumulate_arrow_table_function
    assert {"ex_iterable", "function", "fn_kwargs"} <= vars(stage).keys()
