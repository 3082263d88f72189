"""Fails when a private name changes that `resumable` would otherwise pass over in silence. The rest raise."""

import inspect

import datasets
import torchmetrics
import transformers
from lightning.pytorch import callbacks
from matrix.transformers_cases import Tokenizer
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins_elastic.frameworks import generators, lightning_checkpoint, lightning_metrics, transformers_trainer


def test_what_lightnings_callbacks_leave_out_of_their_state():
    made = {"ModelCheckpoint": callbacks.ModelCheckpoint(), "ThroughputMonitor": callbacks.ThroughputMonitor(len)}
    for kind, names in lightning_checkpoint._UNSAVED.items():
        assert set(names) <= vars(made[kind]).keys()


def test_the_counts_of_torchmetrics():
    assert set(lightning_metrics._COUNTS) <= vars(torchmetrics.RunningMean()).keys()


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
