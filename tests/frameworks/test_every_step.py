"""One process, stopped once in every step, ends as the library does without `resumable`. test_matrix.py has more."""

import ctypes
import gc
import itertools
import os
import random
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import trainers
from torch.utils.data import DataLoader, DistributedSampler

from flytekitplugins_elastic import checkpoint, progress, resumable
from flytekitplugins_elastic.checkpoint.client import changes, filler
from flytekitplugins_elastic.checkpoint.client.background import BackgroundCopy
from flytekitplugins_elastic.checkpoint.client.session import current_session
from flytekitplugins_elastic.checkpoint.format import cow
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.frameworks import lightning_trainer, pace, runs, saver, transformers_trainer
from flytekitplugins_elastic.frameworks.options import RunOptions
from flytekitplugins_elastic.frameworks.position import Position
from flytekitplugins_elastic.progress.counter import RING_SLOTS, ProgressCounter
from flytekitplugins_elastic.system.memory import memory_file

pytestmark = pytest.mark.filterwarnings("ignore")
BUDGET = pace.BUDGET


class KilledError(Exception):
    pass


@pytest.fixture(autouse=True)
def one_worker(standalone, monkeypatch):
    monkeypatch.setattr(pace, "BUDGET", 1e9)
    monkeypatch.setattr(runs, "started", [])
    # A loader's workers that only the collector frees miss their cue to end, and are waited for this long.
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.05)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()  # As in a worker.
    with mock.patch.dict(
        os.environ, dict.fromkeys(["LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "FLYTE_ELASTIC_MAX_NODES"], "1")
    ):
        yield
    gc.collect()
    gc.unfreeze()
    torch.set_num_threads(threads)


def never(step, samples):
    pass


def as_it_is(trainer):
    return trainer


def with_restarts(train, every=1):
    """Each start gets one step further. It also gives the steps that the starts began with."""
    starts = []
    while True:
        steps = []

        def strike(step, samples, steps=steps):
            steps.append(step)
            if step >= steps[0] + every:
                raise KilledError

        runs.started.clear()
        try:
            return train(strike), [*starts, *steps[:1]]
        except KilledError:
            assert steps[0] not in starts, "it made no progress"
            starts.append(steps[0])


def assert_same_after_restarts(train, make_resumable, every=1):
    expected = train(as_it_is, never)
    actual, starts = with_restarts(partial(train, make_resumable), every)
    assert actual == expected
    assert starts == list(range(starts[0], expected["steps"], every))
    assert with_restarts(partial(train, make_resumable)) == (expected, []), "a finished run has nothing left to do"
    return expected


def test_what_a_trainer_logs_becomes_a_curve(base, monkeypatch):
    with open(memory_file("progress"), "rb") as file:
        counter = ProgressCounter(file.fileno())
    monkeypatch.setattr(progress, "_reporting", (counter, lambda: None))

    def curve(name):
        return [(step, value) for each, step, value in counter.read(RING_SLOTS) if each == name]

    logs = trainers.with_transformers(transformers_trainer.make_resumable, never, base, size=8)["logs"]
    assert curve("loss") == [(step, loss) for step, _, loss in logs] != []
    checkpoint.reset()
    runs.started.clear()
    trainers.with_lightning(lightning_trainer.make_resumable, never, size=8)
    assert ([step for step, _ in curve("held_out")], counter.step) == ([2, 4, 6], 6)


def test_transformers(base):
    train = partial(trainers.with_transformers, base=base, size=8, variant="PEFT", num_train_epochs=1.5)
    assert assert_same_after_restarts(train, transformers_trainer.make_resumable)["steps"] == 3


@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_partly_frozen_model_that_is_large_enough_to_be_saved_in_the_background(library, tmp_path, monkeypatch):
    import transformers

    def freeze_a_block(prepare, trainer):
        trainer.model.transformer.h[0].requires_grad_(False)
        return prepare(trainer)

    def train(prepare, strike):
        if library == "lightning":
            return trainers.with_lightning(prepare, strike, size=12)
        return trainers.with_transformers(partial(freeze_a_block, prepare), strike, tmp_path, 12, num_train_epochs=3)

    def network(_, make=trainers.network):
        (layers := make(768))[2].requires_grad_(False)
        return layers

    config = transformers.GPT2Config(vocab_size=100, n_positions=8, n_embd=256, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setattr(trainers, "network", network)
    module, start = transformers_trainer if library == "transformers" else lightning_trainer, BackgroundCopy.start
    with mock.patch.object(BackgroundCopy, "start", autospec=True, side_effect=start) as started:
        assert_same_after_restarts(train, module.make_resumable, every=3)
    assert started.called
    assert current_session()._writer.frozen["state"].file.size > 3_000_000


def test_a_base_weight_that_changes_under_its_adapter_is_saved_from_then_on(base):
    import transformers

    class Merge(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.get_input_embeddings().weight.data[5, 1] += state.global_step == 2

    def train(prepare, strike):
        def with_merges(trainer):
            trainer.add_callback(Merge())
            return prepare(trainer)

        return trainers.with_transformers(with_merges, strike, base, size=8, variant="PEFT")

    assert_same_after_restarts(train, transformers_trainer.make_resumable)


def test_a_finished_run_has_what_native_code_wrote_in_its_last_step(base, monkeypatch):
    import transformers

    class Patch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == state.max_steps:
                ctypes.c_float.from_address(cow.address_of(model.get_input_embeddings().weight) + 4).value = 7

    def prepare(trainer):
        trainer.add_callback(Patch())
        return transformers_trainer.make_resumable(trainer)

    monkeypatch.setattr(changes.ChangeDetector, "_take_turns", lambda *_: {})  # As in a large model.
    train = partial(trainers.with_transformers, prepare, base=base, size=4, variant="PEFT")
    assert with_restarts(train, every=100)[0] == with_restarts(train)[0]


def test_lightning():
    train = partial(trainers.with_lightning, size=8, data="two", reload_dataloaders_every_n_epochs=1)
    assert assert_same_after_restarts(train, lightning_trainer.make_resumable)["steps"] == 6


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
@pytest.mark.parametrize(
    ("data", "saves"),
    [*itertools.product(["plain", "generator"], ["steps", "epochs"]), ("stream", "steps"), ("workers", "steps")],
)
def test_a_loop_of_ones_own(library, data, saves):
    train = partial(trainers.with_own_loop, library=library, size=8, data=data, saves=saves)
    expected, every = train(never), 1 if saves == "steps" else 4
    checkpoint.reset()
    assert with_restarts(train, every) == (expected, list(range(0, 12, every)))


def test_every_batch_is_a_heartbeat_and_loggers_go_on(base, tmp_path, monkeypatch):
    from lightning.pytorch.loggers import CSVLogger

    monkeypatch.setattr(saver.Saver, "save", lambda *_, **__: None)  # A save is a heartbeat too.
    lightning = partial(trainers.with_lightning, logger=CSVLogger(tmp_path, version=0))
    for train, module in (
        (partial(trainers.with_transformers, base=base), transformers_trainer),
        (lightning, lightning_trainer),
    ):
        with open(tmp_path / module.__name__, "wb+") as file:
            counter, beats = ProgressCounter(file.fileno()), []
        monkeypatch.setattr(progress, "_reporting", (counter, lambda: None))
        train(module.make_resumable, lambda *_, counter=counter, beats=beats: beats.append(counter.beats), size=8)
        assert beats == sorted(set(beats))
        assert len(beats) >= 8
    assert "held_out" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


def test_a_scaler_is_restored():
    from lightning.pytorch.plugins import MixedPrecision

    def train(prepare, strike):
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
        result = trainers.with_lightning(prepare, strike, size=8, plugins=MixedPrecision("16-mixed", "cpu", scaler))
        return result | {"scale": scaler.get_scale()}

    assert assert_same_after_restarts(train, lightning_trainer.make_resumable)["scale"] == 16


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_lightning_loads_in_place_and_in_the_precision_that_it_trains_in(precision, monkeypatch):
    train = partial(trainers.with_lightning, size=8, max_epochs=2, precision=precision)
    assert_same_after_restarts(train, lightning_trainer.make_resumable)
    copied, copy = [], filler.Filler.data
    monkeypatch.setattr(filler.Filler, "data", lambda *args: copied.append(tensor := copy(*args)) or tensor)
    with_restarts(partial(train, lightning_trainer.make_resumable))
    assert max(tensor.numel() for tensor in copied if tensor.is_floating_point()) == 1


def test_the_trainers_own_checkpoint_applies_to_the_first_start(base, tmp_path):
    train = partial(trainers.with_transformers, base=base, size=16, data="workers")
    whole = train(as_it_is, never, output_dir=tmp_path, save_strategy="steps", save_steps=1)
    make = transformers_trainer.make_resumable
    actual, starts = with_restarts(partial(train, make, start_from=str(tmp_path / "checkpoint-1")))
    assert (actual["weights"], starts) == (whole["weights"], list(range(1, 8)))


def test_lightnings_own_checkpoint_applies_to_the_first_start(tmp_path):
    train = partial(trainers.with_lightning, size=8, enable_checkpointing=True, default_root_dir=tmp_path)
    with_restarts(partial(train, lightning_trainer.make_resumable, max_epochs=1))
    checkpoint.reset()
    (path,) = tmp_path.rglob("*.ckpt")
    expected = train(as_it_is, never, start_from=path, enable_checkpointing=False)
    resumed = partial(train, lightning_trainer.make_resumable, start_from=path, enable_checkpointing=False)
    assert with_restarts(resumed) == (expected, [2, 3, 4, 5])


def test_a_run_that_a_callback_has_interrupted_goes_on(base):
    import transformers

    class TimeLimit(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 3

    def prepare(trainer):
        trainer.add_callback(TimeLimit)
        return transformers_trainer.make_resumable(trainer)

    train = partial(trainers.with_transformers, base=base, data="workers")
    assert train(prepare, never)["steps"] == 3
    assert with_restarts(partial(train, prepare), every=100) == (train(as_it_is, never), [3])


@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_run_that_the_first_release_stored_goes_on(library, base):
    """It was stopped in step 3, in the middle of its second epoch. Its weights are of another machine's arithmetic."""
    options = {
        "transformers": {"base": base, "variant": "PEFT"},
        "lightning": {"variant": "small", "data": "generator"},
    }
    train, expected, actual = partial(getattr(trainers, f"with_{library}"), size=8, **options[library]), [], []
    whole = train(as_it_is, lambda *batch: expected.append(batch))
    checkpoint.save(checkpoint.load(source=Path(__file__).parents[1] / "data" / f"resumable-{library}"), step=3)
    make = {"transformers": transformers_trainer, "lightning": lightning_trainer}[library].make_resumable
    rest = train(make, lambda *batch: actual.append(batch))
    assert (actual, rest["steps"]) == (expected[6:], whole["steps"])
    assert rest.get("loss", 0) == pytest.approx(whole.get("loss", 0), rel=1e-4)
    assert rest.get("best", [0])[0] == pytest.approx(whole.get("best", [0])[0], rel=1e-4)


def test_a_resume_restores_a_loaders_generators_and_epoch_and_no_other_number():
    def loader(rank, ranks):
        dataset = trainers.Tokens(8 * ranks)
        dataset.rng = random.Random(rank)
        return DataLoader(dataset, ranks, sampler=DistributedSampler(dataset, ranks, rank))

    before, after = loader(0, 1), loader(1, 2)
    before.sampler.set_epoch(3)
    Position(after, 2, ahead=0).resume(Position(before, 1, ahead=0).state(None), is_own=False)
    assert (after.sampler.epoch, after.dataset.rng.random()) == (3, before.dataset.rng.random())
    assert (after.sampler.rank, after.sampler.num_replicas, after.batch_sampler.batch_size, len(after.dataset)) == (
        1,
        2,
        2,
        16,
    )


def test_saves_come_as_often_as_asked(monkeypatch):
    saved, save = [], saver.Saver.save
    monkeypatch.setattr(saver.Saver, "save", lambda *args, **options: saved.append(args[1]) or save(*args, **options))
    trainers.with_lightning(partial(lightning_trainer.make_resumable, options=RunOptions(every=4)), never, size=12)
    assert saved == [4, 8, 9]
    with pytest.raises(ValueError, match="every=0 is not valid"):
        trainers.with_lightning(partial(resumable, every=0), never)


def test_old_versions_are_refused_at_once(base, monkeypatch):
    import lightning
    import transformers

    for package, version, train in (
        (lightning, "2.4.0", trainers.with_lightning),
        (transformers, "4.56.2", partial(trainers.with_transformers, base=base)),
    ):

        def as_if_old(trainer, package=package, version=version):
            monkeypatch.setattr(sys.modules[package.__name__], "__version__", version)
            return resumable(trainer)

        with pytest.raises(SetupError, match=f"does not support {package.__name__} {version}: install .* or later"):
            train(as_if_old, never)


def test_adapters_are_saved_without_their_base_and_refuse_another(base, tmp_path):
    import transformers

    train = partial(trainers.with_transformers, transformers_trainer.make_resumable, never, variant="PEFT", size=4)
    train(base)
    assert {name.split(".")[-3] for name in checkpoint.load(source=checkpoint.persist())["model"]["tensors"]} == {
        "lora_A",
        "lora_B",
    }
    other = transformers.GPT2LMHeadModel.from_pretrained(base)
    other.transformer.wte.weight.data[-1] += 1
    other.save_pretrained(tmp_path)
    runs.started.clear()
    with pytest.raises(ValueError, match="the frozen weight .*wte.weight is not the one"):
        train(str(tmp_path))


def test_outside_a_task_a_trainer_runs_as_it_is(base):
    for train in (partial(trainers.with_transformers, base=base, size=4), partial(trainers.with_lightning, size=4)):
        assert train(resumable, never) == train(as_it_is, never)
    assert runs.started == []


def test_what_cannot_be_resumed_is_refused_before_training():
    from lightning.pytorch import callbacks
    from lightning.pytorch.strategies import DDPStrategy

    def fail(step, samples):
        raise AssertionError("it trained")

    for strategy, name in (
        (type("DeepSpeedStrategy", (DDPStrategy,), {})(), "DeepSpeed"),
        ("ddp_spawn", "own processes"),
    ):
        with pytest.raises(SetupError, match=f"resumable does not support .*{name}"):
            trainers.with_lightning(lightning_trainer.make_resumable, fail, strategy=strategy)
    for tuner in (callbacks.BatchSizeFinder(), callbacks.LearningRateFinder()):
        with pytest.raises(SetupError, match="resumable does not support the Tuner"):
            trainers.with_lightning(lightning_trainer.make_resumable, fail, callbacks=[tuner])
        runs.started.clear()
    with pytest.raises(SetupError, match="in_order=False"):
        trainers.with_lightning(lightning_trainer.make_resumable, fail, data="unordered")
    runs.started.clear()
    with pytest.raises(TypeError, match="resumable got a Linear"):
        resumable(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("save", "step", "interval"),
    [(0.001, 0.5, 1), (0.01, 0.25, 1), (0.02, 0.25, 2), (0.001, 0.01, 7), (0.005, 0.01, 25), (40, 2, 400)],
)
def test_saves_come_at_every_step_unless_steps_are_short_or_saves_slow(save, step, interval, monkeypatch):
    monkeypatch.setattr(pace, "BUDGET", BUDGET)
    chosen = pace.Pace()
    for cost in (0, 30 * save, 10 * save, *[save] * 8):
        chosen.update(cost, step)
    assert chosen.interval == interval
