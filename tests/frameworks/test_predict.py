"""`predict` goes on where it was, and gives what the library gives without `resumable`."""

import json
from collections import Counter
from functools import partial

import numpy as np
import predictors
import pytest
import torch
from predictors import Loaded, Streamed
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.checkpoint.client.filesystem import AgentFileSystem
from flytekitplugins_elastic.frameworks import lightning_predict, predictions, transformers_predict
from flytekitplugins_elastic.frameworks.options import RunOptions

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("standalone")]
EACH_BATCH = RunOptions(every=1)


class KilledError(Exception):
    pass


@pytest.fixture
def with_transformers(base):
    return partial(predictors.with_transformers, base=base), transformers_predict


@pytest.fixture
def with_lightning():
    return predictors.with_lightning, lightning_predict


def start(library, kill_at=None, **arguments):
    """As a new worker. Gives the result, or None after the kill, and the samples that it predicted."""
    (predict, support), predicted = library, []

    def strike(samples):
        if kill_at in samples:
            raise KilledError
        predicted.extend(samples)

    predictions.started.clear()
    try:
        return predict(partial(support.make_resumable, options=EACH_BATCH), strike, **arguments), predicted
    except KilledError:
        return None, predicted


def without_resumable(library, **arguments):
    return library[0](lambda trainer: trainer, lambda _: None, **arguments)


@pytest.mark.parametrize("name", ["with_transformers", "with_lightning"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_each_batch_is_predicted_once_and_draws_the_same_numbers(name, is_stream, request):
    library, samples = request.getfixturevalue(name), Loaded(41)
    arguments = {"data": Streamed(samples) if is_stream else samples, "noise": 1}
    expected = without_resumable(library, **arguments)
    assert start(library, 10, **arguments) == (None, [*range(10)])
    assert start(library, 36, **arguments) == (None, [*range(10, 36)])
    samples.loaded.clear()
    assert start(library, **arguments) == (expected, [*range(36, 41)])
    assert is_stream or len(samples.loaded) == 5 + 8, "those that are left, and those that identify the data"
    result, predicted = start(library, **arguments)
    assert (result, predicted) == (expected, [40] if name == "with_transformers" else [])


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_eval_metrics": True},
        {"eval_do_concat_batches": False},
        {"eval_accumulation_steps": 2, "include_for_metrics": ["inputs", "loss"]},
    ],
    ids=str,
)
def test_the_ways_in_which_transformers_collects_outputs(with_transformers, arguments):
    expected = without_resumable(with_transformers, data=Loaded(11), **arguments)
    start(with_transformers, 6, data=Loaded(11), **arguments)
    assert start(with_transformers, data=Loaded(11), **arguments) == (expected, [*range(6, 11)])


def test_a_writer_gets_every_batch_of_every_loader(with_lightning):
    from lightning.pytorch.callbacks import BasePredictionWriter

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, outputs, indices, batch, *place):
            written.append((place, indices, batch["input_ids"].tolist(), outputs["scores"].tolist()))

    arguments, written = {"data": [Loaded(5), Loaded(9)], "callbacks": [Writer()]}, []
    expected = without_resumable(with_lightning, **arguments), written[:]
    start(with_lightning, 6, **arguments)
    written.clear()
    result, predicted = start(with_lightning, **arguments)
    assert ((result, written), predicted) == (expected, [6, 7, 8])


def test_other_weights_other_data_and_a_later_execution_predict_anew(with_lightning, monkeypatch):
    start(with_lightning, 6, data=Loaded(8))
    assert start(with_lightning, 6, data=Loaded(8), seed=1)[1] == [*range(6)]
    assert start(with_lightning, data=torch.utils.data.Subset(Loaded(9), range(1, 9)))[1] == [*range(1, 9)]
    monkeypatch.setenv("FLYTE_INTERNAL_EXECUTION_ID", "second")
    assert start(with_lightning, data=Loaded(8))[1] == [6, 7]
    monkeypatch.setenv("FLYTE_INTERNAL_EXECUTION_ID", "third")
    assert start(with_lightning, 4, data=Loaded(8))[1] == [*range(4)]
    assert start(with_lightning, data=Loaded(8))[1] == [*range(4, 8)]


@pytest.mark.parametrize(
    ("outputs", "why"),
    [
        (lambda module, samples: module.collected.append(samples) or samples, "predict_step adds to self.collected"),
        (lambda module, samples: None, "predict_step returns nothing"),
        (lambda module, samples: samples.numpy().astype(object), "the output is an array of Python objects"),
    ],
    ids=["collected", "nothing", "no data"],
)
def test_a_step_that_cannot_be_skipped_is_done_again(with_lightning, outputs, why, capfd):
    expected = without_resumable(with_lightning, data=Loaded(8), outputs=outputs)
    start(with_lightning, 6, data=Loaded(8), outputs=outputs)
    assert why in capfd.readouterr().err
    assert start(with_lightning, data=Loaded(8), outputs=outputs) == (expected, [*range(8)])


def test_what_is_written_grows_as_the_output_does_and_stays_within_its_memory(monkeypatch, capfd):
    written, put = [], AgentFileSystem.pipe_file
    monkeypatch.setattr(AgentFileSystem, "pipe_file", lambda *args: written.append(len(args[2])) or put(*args))
    monkeypatch.setattr(predictions, "memory_use", lambda: (0, 8 * (20 << 20)))
    predictions.started.clear()
    log = predictions.PredictionLog(EACH_BATCH, model := torch.nn.Linear(1, 1), "data")
    for number in range(30):
        log.append([number], torch.full((1 << 18,), float(number)))
    assert max(written) < predictions.FULL + (2 << 20)
    assert "would take over 12% of a node's memory" in capfd.readouterr().err
    predictions.started.clear()
    kept = predictions.PredictionLog(EACH_BATCH, model, "data").read()
    assert [batch.outputs()[-1].item() for batch in kept] == [*range(19)]


def test_outputs_are_regrouped_only_where_each_samples_part_is_certain():
    def regroup(first, second):
        return lightning_predict._regroup([(first, 2, 1), (second, 2, 0)])

    first, second = ({"ids": np.array(ids), "texts": [*map(str, ids)]} for ids in ([0, 2], [3, 5]))
    assert str(regroup((first, None), (second, None))) == str(({"ids": np.array([2, 3]), "texts": ["2", "3"]}, None))
    padded, two_readings = (torch.ones(2, 3), torch.ones(2, 4)), [[torch.ones(2), torch.ones(2)]] * 2
    for unclear in (padded, two_readings, [torch.ones(())] * 2, [{"loss": 0.5}] * 2, [torch.ones(3, 2)] * 2):
        with pytest.raises(ValueError, match="their outputs"):
            regroup(*unclear)


@pytest.mark.parametrize("library", ["lightning", pytest.param("transformers", marks=pytest.mark.long)])
def test_a_killed_worker_and_a_lost_node(library, tmp_path, network, base, monkeypatch, request):
    expected = without_resumable(request.getfixturevalue(f"with_{library}"), data=Loaded(61))
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")
    for name in ("kill-23", "hold-48", "hold-51"):
        (tmp_path / name).touch()
    task = predictors.predict.with_config(Elastic("1:2", max_restarts=1))
    inputs = {"folder": str(tmp_path), "library": library, "base": base, "size": 61}
    with Job.of_task(task, inputs, tmp_path / "job", network) as job:
        job.start(0, 1)
        wait_for(lambda: len([*tmp_path.glob("held-*-2")]) == 2, job.logs)
        job.pods[0].kill()
        job.pods[1].wait_for_line("1 worker on 1 node")
        for hold in tmp_path.glob("hold-*"):
            hold.unlink()
        result = json.loads(job.finish().text)
    if library == "transformers":
        expected["loss"] = pytest.approx(expected["loss"])
    assert result == expected
    counts = Counter(map(int, (tmp_path / "predicted").read_text().split()))
    assert counts.keys() == set(range(61))
    assert {sample for sample, count in counts.items() if count > 1} <= {20, 21, 22}, "the batch beside the killed one"


@pytest.mark.long
def test_sharded_runs_that_each_predict(tmp_path, base, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    task = predictors.train_and_predict.with_config(Elastic(nproc_per_node=2, max_restarts=1))
    (calm := tmp_path / "calm").mkdir()
    (tmp_path / "kill").touch()
    assert task(folder=str(tmp_path), base=base) == task(folder=str(calm), base=base)
    again = Counter((tmp_path / "done").read_text().split()) - Counter((calm / "done").read_text().split())
    assert again.keys() - {"predict-1-12-0"} == {"predict-0-20-0", "predict-0-1-1"}, "the first one's last batch"


@pytest.mark.long
@pytest.mark.parametrize(("library", "size"), [("lightning", 60), ("transformers", 61)])
def test_a_later_execution_goes_on_with_fewer_ranks(library, size, tmp_path, base, monkeypatch):
    def predict(folder, workers):
        task = predictors.predict.with_config(Elastic(nproc_per_node=workers, checkpoint_path=str(folder / "run")))
        return json.loads(task(folder=str(folder), library=library, base=base, size=size))

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (calm := tmp_path / "calm").mkdir()
    expected = predict(calm, 2)
    (tmp_path / "kill-43").touch()
    with pytest.raises(Exception, match="SIGKILL"):
        predict(tmp_path, 3)
    (tmp_path / "predicted").unlink()
    assert predict(tmp_path, 2) == expected
    first = min(sample for sample in map(int, (tmp_path / "predicted").read_text().split()) if sample > 3)
    assert first == {"lightning": 40, "transformers": 36}[library], "42 were done, and the batches are of 4 now"
