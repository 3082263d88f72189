"""Several runs in one task, and the program's own checkpoints beside them."""

import gc
import json
import os
import signal
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import alignment
import pytest
import torch
import trainers
from flytekit import task
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic, checkpoint, resumable
from flytekitplugins_elastic.checkpoint.client import connection, session
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.frameworks import lightning_trainer, runs, transformers_trainer
from flytekitplugins_elastic.frameworks.call_site import CallSite
from flytekitplugins_elastic.frameworks.options import RunOptions

pytestmark = pytest.mark.filterwarnings("ignore")


class KilledError(Exception):
    pass


@pytest.fixture
def one_worker(standalone, monkeypatch):
    for name in ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "FLYTE_ELASTIC_MAX_NODES"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(runs, "started", [])


def start(program, kill_at=None):
    """As a new worker. Gives the result, or None after the kill, and the steps that it trained."""
    trained = {}

    def strike(run, step):
        if (run, step) == kill_at:
            raise KilledError
        trained[run, step] = None

    runs.started.clear()
    session.current_session().has_loaded = False
    try:
        return program(strike), [*trained]
    except KilledError:
        return None, [*trained]


def fit(strike, fold, name=None, is_resumable=True, **arguments):
    """Two steps an epoch, on data of the fold's own."""
    prepare = partial(lightning_trainer.make_resumable, options=RunOptions(every=1, name=name))
    arguments = {"size": 8, "variant": "small", "max_epochs": 2} | arguments
    prepare = prepare if is_resumable else lambda trainer: trainer
    return trainers.with_lightning(prepare, lambda step, _: strike(fold, step), **arguments)


@pytest.mark.usefixtures("one_worker")
def test_sft_and_then_dpo(base):
    expected = alignment.sft_then_dpo(lambda trainer: trainer, lambda *_: None, base)
    prepare = partial(transformers_trainer.make_resumable, options=RunOptions(every=1))
    program = partial(alignment.sft_then_dpo, prepare, base=base)
    assert start(program, ("sft", 3)) == (None, [("sft", 0), ("sft", 1), ("sft", 2)])
    assert start(program, ("dpo", 3)) == (None, [("sft", 3), ("sft", 4), ("dpo", 0), ("dpo", 1), ("dpo", 2)])
    assert start(program) == (expected, [("dpo", 3), ("dpo", 4)])
    assert start(program) == (expected, [])
    assert all("num_tokens" in entry for run in expected.values() for entry in run["logs"])


@pytest.mark.usefixtures("one_worker")
def test_a_program_that_skips_the_folds_that_it_has_saved(tmp_path):
    def program(strike):
        checkpoint.load(into=(state := {"results": [], "uris": []}))
        for fold in range(len(state["results"]), 3):
            state["results"].append(fit(strike, fold, f"fold-{fold}", max_epochs=fold + 1)["weights"])
            state["uris"].append(checkpoint.persist())
            checkpoint.save(state, step=fold)
        return state

    assert start(program, (0, 1)) == (None, [(0, 0)])
    assert (checkpoint.load(), checkpoint.steps()) == (None, [])
    assert start(program, (2, 3))[1] == [(0, 1), *[(1, step) for step in range(4)], (2, 0), (2, 1), (2, 2)]
    state, trained = start(program)
    assert trained == [(2, 3), (2, 4), (2, 5)]
    plain = [fit(lambda *_: None, 0, is_resumable=False, max_epochs=epochs)["weights"] for epochs in (1, 2, 3)]
    assert (state["results"], [checkpoint.steps(uri) for uri in state["uris"]]) == (plain, [[2], [4], [6]])
    with pytest.raises(SetupError, match="This task calls checkpoint.load.*give each a name"):
        fit(pytest.fail, 3)


@pytest.mark.usefixtures("one_worker")
def test_a_save_that_a_restart_repeats_or_a_callback_makes_loses_no_step():
    def program(strike):
        def save_too(fold, step):
            strike(fold, step)
            checkpoint.save({"step": step}, step=step)

        first = fit(strike, 0)
        uri = checkpoint.persist("first")
        checkpoint.save({"step": -1}, step=0)
        return first, uri, fit(save_too, 1)

    start(program, (1, 2))
    (first, uri, second), trained = start(program)
    assert (first, trained) == (second, [(1, 2), (1, 3)])
    assert checkpoint.load(source=uri)["resumable"]["follows"] == {}, "it is the first run's step"
    assert checkpoint.load() == {"step": 3}


@pytest.mark.usefixtures("one_worker")
def test_runs_begin_again_after_one_that_has_trained_on_and_not_for_another_order(capfd):
    def program(order, epochs, strike):
        return {name: fit(strike, name, name, max_epochs=epochs if name == "a" else 1) for name in order}

    results, _ = start(partial(program, "ab", 1))
    assert start(partial(program, "ba", 1)) == (results, [])
    assert start(partial(program, "ab", 2))[1] == [("a", 2), ("a", 3), ("b", 0), ("b", 1)]
    assert "b begins again, since a, which came before it, has trained on" in capfd.readouterr().err


@pytest.mark.usefixtures("one_worker")
def test_a_run_that_a_callback_has_stopped_stays_so_once_another_follows_it():
    from lightning.pytorch.callbacks import LambdaCallback

    def program(strike):
        stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
        return fit(strike, 0, callbacks=[stop])["steps"], fit(strike, 1)["steps"]

    start(program, (1, 3))
    assert start(program) == ((2, 4), [(1, 3)])


@pytest.mark.usefixtures("one_worker")
def test_one_trainer_fits_twice():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, strike):
            super().__init__()
            self.layer, self.strike = torch.nn.Linear(1, 1), strike

        def training_step(self, batch):
            self.strike(0, self.global_step)
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def program(strike, prepare=partial(lightning_trainer.make_resumable, options=RunOptions(every=1))):  # noqa: B008
        torch.manual_seed(0)
        module, trainer = Module(strike), lightning.Trainer(logger=False, enable_checkpointing=False, max_epochs=1)
        for epochs in (1, 3):
            trainer.fit_loop.max_epochs = epochs
            prepare(trainer).fit(module, torch.utils.data.DataLoader(torch.randn(2, 1), shuffle=True))
        return trainers.digest(module)

    start(program, (0, 3))
    assert start(program) == (program(lambda *_: None, lambda trainer: trainer), [(0, 3), (0, 4), (0, 5)])


@pytest.mark.usefixtures("one_worker")
def test_finished_runs_take_no_memory_and_another_kind_of_run_is_refused(base):
    models, sizes = [], []

    def prepare(trainer):
        models.append(weakref.ref(next(trainer.model.parameters())))
        return transformers_trainer.make_resumable(trainer)

    def count_models(step, _):
        assert [model() is not None for model in models] == [False] * (len(models) - 1) + [True]

    gc.disable()
    try:
        for _ in range(4):
            trainers.with_transformers(prepare, count_models, base, size=4, report_to="none")
            sizes.append(len({key.step.run for key in connection._standalone.node.buffers.parts()}))
    finally:
        gc.enable()
    assert sizes == [1] * 4
    with pytest.raises(SetupError, match="run-1 was saved by Trainer of transformers, and is now Module of lightning"):
        start(lambda strike: fit(strike, 0))


@pytest.mark.usefixtures("one_worker")
def test_a_run_that_the_first_release_stored_is_the_first_of_several():
    def program(strike):
        return [fit(strike, fold, data="generator", max_epochs=3)["steps"] for fold in range(2)]

    checkpoint.save(checkpoint.load(source=Path(__file__).parents[1] / "data/resumable-lightning"), step=3)
    assert start(program, (1, 1))[1] == [(0, 3), (0, 4), (0, 5), (1, 0)]
    assert start(program) == ([6, 6], [(1, step) for step in range(1, 6)])


@task(task_config=Elastic(max_restarts=1, start_method="fork"))
def train_folds(folder: str, skips: bool) -> list[int]:
    def strike(step, _):
        if (fold, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)

    steps = []
    for fold in range(2):
        if not (skips and Path(folder, f"fold-{fold}").exists()):
            steps.append(trainers.with_lightning(resumable, strike, 8, variant="small", max_epochs=fold + 1)["steps"])
            Path(folder, f"fold-{fold}").touch()
    return steps


def test_an_unnamed_run_does_not_take_the_state_of_one_that_the_program_skips(tmp_path):
    with pytest.raises(Exception, match="run-1 was started with another value of `fold` in train_folds.*a name"):
        train_folds(folder=str(tmp_path), skips=True)
    assert train_folds(folder=str(tmp_path), skips=False) == [2, 4]


def test_which_calls_are_of_different_runs(tmp_path):
    def stages(skips):
        if not skips:
            yield CallSite()
        for _ in range(2):
            os.getpid()
        yield CallSite()

    def branches(has_checkpoint):
        if has_checkpoint:
            yield CallSite()
        else:
            yield CallSite()
        os.getpid()

    def returns_early(has_checkpoint):
        def train():
            if has_checkpoint:
                return CallSite()
            return CallSite()

        yield train()

    def sweep(skips):
        for _, (settings, _model) in enumerate([({"lr": 0.1}, object()), ({"lr": 0.2}, object())][skips:]):
            yield settings and CallSite()

    def over_files(path):
        for _stage in [{"files": (path, Path(path))}]:
            yield CallSite()

    def difference(program, *starts):
        first, second = map(next, map(program, starts))
        return second.difference_from(json.loads(json.dumps(first.calls)))

    assert "not from line" in difference(stages, False, True) and "not from line" in difference(stages, True, False)
    assert "`settings` in sweep" in difference(sweep, False, True)
    assert [difference(program, True, True) for program in (stages, sweep)] == [None, None]
    assert [difference(program, False, True) for program in (branches, returns_early)] == [None, None]
    first, again, other = (str(tmp_path / path) for path in ("download-1/a", "download-2/a", "download-2/b"))
    assert difference(over_files, first, again) is None
    assert "`_stage` in over_files" in difference(over_files, first, other)


def test_reading_a_loops_variables_keeps_no_model_alive():
    for _ in range(1):
        is_alive = weakref.ref(model := torch.nn.Linear(1, 1))
        CallSite()
        del model
        assert not is_alive()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_killed_worker_a_replaced_pod_and_a_retry(tmp_path, network, base, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (calm := tmp_path / "calm").mkdir()
    expected = json.loads(alignment.align.with_config(Elastic(nproc_per_node=2))(folder=str(calm), base=base))
    assert expected["persisted"] == ["SFTTrainer", 5]
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")

    def attempt(number):
        paths = {"checkpointOutputPrefix": tmp_path / f"{number}", "prevCheckpointPrefix": tmp_path / f"{number - 1}"}
        task, inputs = alignment.align.with_config(Elastic(2, max_restarts=1)), {"folder": str(tmp_path), "base": base}
        return Job.of_task(task, inputs, tmp_path / f"attempt-{number}", network, paths=paths)

    for name in ("kill-dpo-1-1", "hold-dpo-2", "kill-dpo-4-0"):
        (tmp_path / name).touch()
    with attempt(1) as job:
        job.start()
        wait_for(lambda: len(list(tmp_path.glob("held-*"))) == 2, job.logs, 400)
        job.pods[0].kill()
        job.pods[0].wait()
        job.pods[1].wait_for_line("is gone")
        (tmp_path / "hold-dpo-2").unlink()
        job.start(0)
        assert "SIGKILL" in job.finish(400).error.message
    with attempt(2) as job:
        job.start()
        assert json.loads(job.finish(400).text) == expected
    assert not any("not exact" in log.read_text() for log in tmp_path.glob("attempt-*/*.log"))
    steps = Counter((tmp_path / "steps").read_text().split())
    assert [steps[f"sft-{step}-0"] for step in range(5)] + [steps["dpo-0-0"]] == [1] * 6
    assert len(list(tmp_path.glob("scored-*"))) == 2
