"""A stream with a state_dict resumes with the batches of an undisturbed run, at the same cost at any position."""

import gc
import itertools
import multiprocessing
import random

import pytest
import streamed
import torch
from servers import wait_for
from streamed import EXACT, INEXACT, rows_read
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins_elastic.frameworks import generators, prepared_loaders, ranks
from flytekitplugins_elastic.frameworks.position import Position

pytestmark = pytest.mark.filterwarnings("ignore")
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@pytest.fixture(autouse=True)
def counted_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWS_READ", str(tmp_path / "rows"))
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.05)


def steps(make_loader, saved=None, epochs=2, limit=None):
    """Each batch, with what a worker would save as that batch's step begins. Training draws random numbers too."""
    random.seed(0), torch.manual_seed(0)
    position, first, trained = Position(loader := make_loader(), 1, ahead=1), 0, 0
    if saved:
        saved = ranks.read(ranks.gather(saved)[0])
        position.resume(saved["position"], is_own=True)
        first, trained = saved["epoch"], saved["position"]["trained"]
    for epoch in range(first, epochs):
        if epoch != 1 and hasattr(loader.dataset, "set_epoch"):  # Lightning leaves that to the program.
            loader.dataset.set_epoch(epoch)
        for index, batch in enumerate(itertools.islice(position.tracked, limit and limit - trained), trained):
            if saved:
                generators.restore(saved["generators"])
            state = {"epoch": epoch, "position": position.state(index), "generators": generators.capture()}
            yield batch["x"].tolist(), ranks.pack(state)
            saved, trained = None, 0
            random.random(), torch.rand(())


def assert_exact(make_loader, every, **options):
    """Each start is from what the one before it saved."""
    expected, actual, saved = [batch for batch, _ in steps(make_loader, **options)], [], None
    while len(run := [*itertools.islice(steps(make_loader, saved, **options), every + 1)]) > every:
        actual, saved = actual + [batch for batch, _ in run[:-1]], run[-1][1]
    assert actual + [batch for batch, _ in run] == expected
    assert len(expected) > 2 * every


def loader_of(make, shards, how="no workers", kind=DataLoader):
    return lambda: kind(make(shards), 8, **WORKERS[how])


@pytest.fixture(autouse=True)
def no_worker_is_left(monkeypatch):
    """A loader that is given up in the middle of an epoch keeps its workers until the collector frees it."""
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.05)
    before = set(multiprocessing.active_children())
    yield
    gc.collect()
    wait_for(lambda: set(multiprocessing.active_children()) <= before, "the end of the loaders' workers", 20)


def cases(names, usual):
    every = itertools.product(names, WORKERS)
    return [pytest.param(*each, marks=() if each in usual else pytest.mark.long) for each in every]


@pytest.mark.parametrize(
    ("name", "how"),
    cases(
        EXACT,
        [
            *itertools.product(["packed", "shuffled tables", "own, which starts where it was loaded"], ["no workers"]),
            ("augmented", "workers"),
        ],
    ),
)
def test_a_stream_goes_on_from_its_state(name, how, capfd):
    assert_exact(loader_of(EXACT[name], 20 if "packed" in name else 12, how), 17, epochs=3)
    log = capfd.readouterr().err
    assert "the stream goes on from its state" in log
    assert "warning" not in log


@pytest.mark.parametrize(("reason", "how"), cases(INEXACT, [(reason, "no workers") for reason in INEXACT]))
def test_a_stream_whose_state_is_not_exact_is_read_from_the_start(reason, how, capfd):
    assert_exact(loader_of(INEXACT[reason], 16, how), 13, epochs=1 if "remembers" in reason else 2)
    log = capfd.readouterr().err
    assert reason in log
    assert "not exact" not in log


@pytest.mark.parametrize("name", ["own", "own, which starts where it was loaded", "plain"])
def test_epochs_that_are_cut_short(name):
    """The first of these streams goes on in the next epoch, and the others start over."""
    assert_exact(loader_of(EXACT[name], 20), 11, epochs=3, limit=14)


def test_a_state_that_is_too_large_is_not_saved(monkeypatch, capfd):
    monkeypatch.setenv("WORLD_SIZE", "10000000")
    assert_exact(loader_of(EXACT["own"], 12), 13, epochs=1)
    assert "is too large to save" in capfd.readouterr().err


def test_a_loader_that_reads_for_all_ranks_keeps_its_state_at_another_world_size(capfd):
    make = loader_of(EXACT["shuffled"], 12)
    batch, saved = [*steps(make, epochs=1)][30]
    saved = ranks.read(ranks.gather(saved)[0])["position"]
    (position := Position(make(), 1, ahead=1)).resume(saved, is_own=False)
    assert next(iter(position.tracked))["x"].tolist() == batch
    assert "goes on from its state" in capfd.readouterr().err
    (position := Position(make(), 2, ahead=1)).resume(saved, is_own=False)
    next(iter(position.tracked))
    assert "reading past 15 trained batches" in capfd.readouterr().err


def test_the_rows_that_pad_a_last_batch_are_its_own():
    from accelerate.data_loader import prepare_data_loader
    from accelerate.state import PartialState

    PartialState(cpu=True)
    loader = prepare_data_loader(DataLoader(EXACT["own"](1), 2), num_processes=3, process_index=2)
    prepared_loaders.follow(loader, ahead=1)
    assert [batch["x"].tolist() for batch in loader] == [[4, 5], [10, 11], [16, 17], [22, 23], [24, 24]]


@pytest.mark.long
def test_torchdatas_loader_keeps_a_shuffle_buffer_too():
    assert_exact(loader_of(EXACT["shuffled"], 12, "workers", StatefulDataLoader), 23)


@pytest.mark.parametrize("name", ["shuffled", "shuffled tables", "shuffled twice"])
def test_the_order_is_the_librarys_own(name):
    make = loader_of(EXACT[name], 6)
    assert [batch for batch, _ in steps(make, epochs=1)] == [batch["x"].tolist() for batch in make()]


def test_a_programs_own_state_loads_with_or_without_resumable():
    followed, plain = (EXACT["shuffled"](6) for _ in range(2))
    rows = [*itertools.islice(Position(DataLoader(followed, None), 1, ahead=0).tracked, 40)]
    assert rows == [*itertools.islice(plain, 40)]
    states = followed.state_dict(), plain.state_dict()
    followed.load_state_dict(states[1]), plain.load_state_dict(states[0])
    assert 0 < len(rest := list(followed)) < 110
    assert rest == list(plain)


def test_a_late_resume_reads_and_saves_no_more_than_an_early_one():
    make = loader_of(EXACT["packed"], 200)
    saved, costs = [state for _, state in steps(make, epochs=1)], []
    for step in (30, 240):
        rows_read()
        next(steps(make, saved[step]))
        costs.append(rows_read())
    assert max(costs) < 300 < 30 * 16, costs
    assert len(saved[240]) < 1.1 * len(saved[30])


def test_evaluating_on_rows_of_the_same_source_leaves_the_state_whole(capfd):
    def evaluate_at_each_batch():
        whole = EXACT["shuffled"](12)
        return DataLoader(
            whole.skip(4), 8, collate_fn=lambda rows: [*whole.take(4)] and torch.utils.data.default_collate(rows)
        )

    assert_exact(evaluate_at_each_batch, 15, epochs=1)
    assert "warning" not in capfd.readouterr().err


def test_a_tokenizer_is_not_taken_for_memory(capfd):
    import tokenizers
    import transformers

    def tokenized(shards):
        model = tokenizers.models.WordLevel({str(n): n for n in range(500)}, "0")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))
        return streamed.source(shards).map(
            lambda row: {"x": tokenizer(str(row["x"]), truncation=True, max_length=4).input_ids[0]}
        )

    assert_exact(loader_of(tokenized, 12), 15, epochs=1)
    assert "warning" not in capfd.readouterr().err
