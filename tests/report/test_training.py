"""Metrics, curves and stragglers."""

import json
import math
import os
import random
import signal
import time
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic, checkpoint, log_metrics, progress
from flytekitplugins_elastic.checkpoint.format.location import BlobLocation, any_filesystem
from flytekitplugins_elastic.engine.protocol.events import Event, Readings
from flytekitplugins_elastic.engine.protocol.stragglers import Counts, StragglerFinder
from flytekitplugins_elastic.progress.counter import RING_SLOTS, Cell, ProgressCounter
from flytekitplugins_elastic.report.curves import Curves
from flytekitplugins_elastic.report.page import render
from flytekitplugins_elastic.report.reporter import Reporter
from flytekitplugins_elastic.report.timeline import Timeline
from flytekitplugins_elastic.system.memory import memory_file


@pytest.fixture
def counter(monkeypatch):
    with open(memory_file("progress"), "rb") as file:
        made = ProgressCounter(file.fileno())
    monkeypatch.setattr(progress, "_reporting", (made, lambda: None))
    return made


@pytest.fixture
def measured(monkeypatch):
    """The curves of a local run, whose first node is this process."""
    curves = Curves()
    monkeypatch.setattr(Reporter, "measure", lambda _, readings: curves.add(readings))
    return curves


def test_numbers_and_scalar_tensors(counter):
    weight = torch.ones(1, requires_grad=True)
    log_metrics(
        {"a": 1, "b": np.float32(0.5), "c": weight * 2, "d": torch.tensor(True), "é" * 99: np.array(3)}, np.int64(4)
    )
    assert counter.read(9) == [("a", 4, 1), ("b", 4, 0.5), ("c", 4, 2), ("d", 4, 1), ("é" * 56, 4, 3)]
    assert (counter.beats, counter.step, counter.read(9)) == (1, 4, [])


@pytest.mark.parametrize(
    ("values", "step", "message"),
    [
        ({"loss": torch.ones(2)}, 0, r"'loss', which is Tensor of shape \(2,\)"),
        ({"loss": "0.5"}, 0, "pass a number or a scalar tensor"),
        ({1: 0.5}, 0, "use a text"),
        ({}, 1.5, "use a whole number"),
    ],
)
def test_anything_else_is_refused_outside_a_task_too(values, step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        log_metrics(values, step)


def test_a_ring_that_overflows_keeps_its_newest_values(counter):
    for step in range(3 * RING_SLOTS):
        log_metrics({"n": step}, step)
    values = counter.read(RING_SLOTS)
    assert values == [("n", n, n) for n in range(2 * RING_SLOTS + 1, 3 * RING_SLOTS)]


def test_a_value_on_a_gpu_is_read_only_once_it_has_arrived(counter, monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    event = SimpleNamespace(query=lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    log_metrics({"loss": torch.tensor(2.0).as_subclass(OnGpu)}, 1)
    assert counter.read(9) == []
    event.query = lambda: True
    log_metrics({}, 2)
    assert counter.read(9) == [("loss", 1, 2)]


def test_steps_that_are_done_again_are_replaced_and_a_killed_workers_last_ones_are_kept(measured):
    @task(task_config=Elastic(nnodes=2, max_restarts=1))
    def train() -> None:
        dist.init_process_group("gloo")
        restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank()
        for step in range(checkpoint.load() or 0, 8):
            log_metrics({"loss": math.nan if step == 1 else 10 * restarts + rank}, step)
            if step < 3:
                checkpoint.save(step + 1, step=step)
            dist.barrier()
            if (step, restarts, rank) == (5, 0, 0):
                os.kill(os.getpid(), signal.SIGKILL)
        log_metrics({"last stage": 7} if rank else {}, 8)
        time.sleep(2.5)  # For a sample from the other node.

    train()
    assert measured.metrics["loss"].points == [(0, 0), (1, None), (2, 0), *((step, 10) for step in range(3, 8))]
    assert (measured.metrics["last stage"].points, measured.first_steps) == ([(8, 7)], {1: 0, 2: 3})
    assert sorted(measured.memory) == ["node-0", "node-1"]
    assert all(0 < used <= measured.limits[node] for node, each in measured.memory.items() for _, used in each.points)


def test_steps_are_timed_by_the_worker_and_not_by_the_samples(counter, monkeypatch):
    clock = SimpleNamespace(time=lambda: now, monotonic=time.monotonic)
    monkeypatch.setattr(progress.counter, "time", clock)
    curves = Curves()
    for tenth in range(100):
        now, (step, phase) = tenth / 10, divmod(tenth, 4)
        log_metrics({}, step)
        if phase == 2:
            progress.note_save(step)
        if tenth % 10 == 9:
            curves.add(Readings(1, now, (counter.cells[Cell.STEP_TIME], counter.step)))
    assert [speed for _, speed in curves.speed.points] == pytest.approx(9 * [2.5])


def test_a_million_steps_on_200_nodes_stay_small_and_keep_a_spike():
    curves, nodes, chance = Curves(), {f"job-worker-{n}": (2**30, 2**32) for n in range(200)}, random.Random(0)
    for second in range(1000):
        steps = range(1000 * second, 1000 * second + 1000)
        values = tuple(("loss", s, {123_456: 99, 654_321: math.inf}.get(s) or chance.random()) for s in steps)
        curves.add(Readings(1 + second // 100, second, (second, steps[-1]), values, nodes))
    assert {(123_456, 99), (654_321, None)} < set(curves.metrics["loss"].points)
    assert {y for _, y in curves.speed.points} == {1000, None}
    assert len(msgspec.json.encode(curves)) < 400_000
    assert len(render(Timeline([Event("begin", 0, "")], 1000), curves)) < 200_000


def test_a_node_that_gets_rank_0_takes_the_curves_over(tmp_path):
    def train(reporter, number, steps):
        for each in (first, second):
            each.record([Event("begin", number, ""), Event("round", number, "", number)])
        reporter.measure(Readings(number, number, None, tuple(("loss", s, number) for s in steps), {"node": (1, 2)}))
        reporter.publish()

    first, second = (Reporter(None, shared=BlobLocation(any_filesystem, str(tmp_path))) for _ in range(2))
    train(first, 1, range(3))
    train(second, 2, range(2, 5))
    train(first, 3, range(4, 6))
    stored = json.loads((tmp_path / "elastic-curves.json").read_text())
    assert stored["metrics"]["loss"]["points"] == [[0, 1], [1, 1], [2, 2], [3, 2], [4, 3], [5, 3]]


def stragglers_of(tmp_path, monkeypatch, slow_rank, seconds):
    @task(task_config=Elastic(nnodes=2, nproc_per_node=2), enable_deck=True)
    def train() -> None:
        dist.init_process_group("gloo")
        layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
        model, began = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.05), time.monotonic()
        is_over = torch.tensor(0)
        while not is_over:
            time.sleep(0.25 * (dist.get_rank() == slow_rank))
            model(torch.ones(64, 128)).sum().backward()
            is_named = "straggler" in (tmp_path / "run.jsonl").read_text()
            dist.all_reduce(is_over := torch.tensor(int(is_named or time.monotonic() - began > seconds)))

    monkeypatch.setenv("FLYTE_ELASTIC_EVENTS", str(tmp_path / "run.jsonl"))
    train()
    return [
        event for event in map(Event.from_line, (tmp_path / "run.jsonl").read_bytes().splitlines()) if event.straggler
    ]


def test_a_slow_rank_on_another_node_is_named_with_its_cost(tmp_path, monkeypatch, capsys):
    (event,) = stragglers_of(tmp_path, monkeypatch, slow_rank=3, seconds=60)
    assert (event.kind, event.straggler.rank, event.nodes, event.straggler.share > 0.4) == (
        "straggler",
        3,
        ("node-1",),
        True,
    )
    assert "rank 3 on node-1 is a straggler: the other ranks wait for it" in event.text
    assert event.text in capsys.readouterr().err and event.text in (tmp_path / "run.html").read_text()


def test_four_healthy_ranks_on_a_busy_machine_name_nobody(tmp_path, monkeypatch):
    assert stragglers_of(tmp_path, monkeypatch, slow_rank=None, seconds=9) == []


def first_named(busy, seconds, is_moving=lambda _: True):
    """When, and who. `busy` gives each rank's share of the time outside collectives, at a time."""
    finder, counts, chance = StragglerFinder(), dict.fromkeys(range(len(busy(0))), Counts()), random.Random(0)
    for now in range(1, seconds):
        for rank, share in enumerate(busy(now)):
            looks, waits, collectives = counts[rank]
            waits += sum(chance.random() > share for _ in range(25))
            counts[rank] = Counts(looks + 25, waits, collectives + is_moving(now))
        if found := finder.find(now, counts):
            return now, [each.rank for each in found]
    return None


def test_what_counts_as_a_straggler():
    assert first_named(lambda _: [0.02, 0.02, 0.98, 0.02], 10) == (7, [2])
    assert first_named(lambda _: [0.02, 0.9], 10) == (7, [1])
    assert first_named(lambda _: [0.6, 0.6, 0.6, 0.9], 200) == (109, [3])
    assert first_named(lambda _: [0.5, 0.55, 0.45, 0.5], 20_000) is None
    assert first_named(lambda now: [0.9 if now // 3 % 4 == rank else 0.1 for rank in range(4)], 1000) is None
    # Rank 0 evaluates alone for a minute.
    assert (
        first_named(lambda now: [1, 0, 0] if 10 < now < 70 else [0.8] * 3, 300, lambda now: not 10 < now < 70) is None
    )
