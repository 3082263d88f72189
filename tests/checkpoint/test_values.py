"""Anything that `save` accepts comes back equal from every tier."""

import argparse
import collections
import dataclasses
import datetime
import enum
import itertools
import re
import sys
from pathlib import Path, PurePosixPath

import pytest
import torch
from checkpoint_servers import Cluster, in_folder
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from states import assert_same

from flytekitplugins_elastic import checkpoint
from flytekitplugins_elastic.checkpoint.format.tree import MAX_DEPTH

calls = []


class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"


class Name(str):
    pass


class Options(dict):
    pass


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


@dataclasses.dataclass
class Nosy:
    value: int

    def __new__(cls, *_):
        calls.append("new")
        return super().__new__(cls)

    def __setattr__(self, name, value):
        calls.append("setattr")
        super().__setattr__(name, value)

    def __setstate__(self, _):
        calls.append("setstate")


TEXTS = st.text(st.characters(exclude_categories=()), max_size=5)
ZONES = st.none() | st.just(datetime.timezone(datetime.timedelta(hours=-3), "ours")) | st.just(datetime.timezone.utc)
ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(-(1 << 3000), 1 << 3000), st.floats(allow_nan=False)),
    *(st.complex_numbers(allow_nan=False), TEXTS, TEXTS.map(Name), st.binary(max_size=5), st.sampled_from(Colour)),
    *(st.dates(), st.datetimes(timezones=ZONES), st.times(timezones=ZONES), st.timedeltas()),
    *(TEXTS.map(Path), TEXTS.map(PurePosixPath), st.builds(range, st.integers(), st.integers(), st.integers(1))),
)
KEYS = st.recursive(ATOMS, lambda keys: st.tuples(keys, keys) | st.frozensets(keys, max_size=2), max_leaves=3)
SHAPES = numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = numpy_strategies.arrays(numpy_strategies.scalar_dtypes() | numpy_strategies.unicode_string_dtypes(), SHAPES)
DENSE = numpy_strategies.arrays(st.sampled_from(["f4", "f2", "i8", "?"]), (2, 3)).map(torch.tensor)
SPARSE = st.builds(
    lambda t, layout: t.nan_to_num().to_sparse(layout=layout),
    DENSE,
    st.sampled_from([torch.sparse_coo, torch.sparse_csr]),
)
LEAVES = ATOMS | st.floats() | ARRAYS | DENSE | DENSE.map(torch.t) | SPARSE | st.sets(KEYS, max_size=3)


def containers(values):
    lists, dicts = st.lists(values, max_size=3), st.dictionaries(KEYS, values, max_size=3)
    return st.one_of(
        *(lists, lists.map(tuple), st.builds(collections.deque, lists, st.none() | st.integers(0, 5))),
        *(dicts, dicts.map(collections.OrderedDict), dicts.map(Options)),
        *(st.builds(Point, values, values), st.builds(Record, values), st.builds(argparse.Namespace, rate=values)),
    )


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("blob"), itertools.count()
    with Cluster(in_folder(folder)) as cluster:
        node = cluster.new_node()

        def through_every_tier(value):
            (rank,) = cluster.start_round(node)
            rank.save(value, next(steps))
            yield rank.load()
            yield rank.load(source=rank.persist("last"))
            yield cluster.start_round(peer := cluster.new_node(), node)[0].load()
            peer.close()

        yield through_every_tier


@pytest.mark.filterwarnings("ignore:Sparse")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.recursive(LEAVES, containers, max_leaves=12))
@example({b"a", b"\xff"})
@example([1 << 3000, -(1 << 30000), "\ud83d\ude00"])
def test_what_is_accepted_comes_back_equal(tiers, value):
    for loaded in tiers(value):
        assert_same(loaded, value)


def nested(depth):
    value = torch.ones(1)
    for level in range(depth):
        value = ([value], {"key": value}, Record(value))[level % 3]
    return value


def test_nesting_has_a_limit_that_every_tier_can_bear(tiers, standalone):
    for loaded in tiers(nested(MAX_DEPTH)):
        assert_same(loaded, nested(MAX_DEPTH))
    (loop := []).append(loop)
    for value in (nested(MAX_DEPTH + 1), loop):
        with pytest.raises(TypeError, match=f"nested more than {MAX_DEPTH} levels deep"):
            checkpoint.save(value, step=0)


def test_loading_runs_none_of_a_classs_code(standalone):
    checkpoint.save(Nosy(3), step=0)
    calls.clear()
    assert (checkpoint.load().value, calls) == (3, [])


def test_a_class_that_is_not_imported_fails_by_key_and_is_not_imported(standalone, tmp_path, monkeypatch):
    (tmp_path / "settings_of_a_run.py").write_text("import argparse\nclass Settings(argparse.Namespace): pass")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint.save({"run": [__import__("settings_of_a_run").Settings(rate=1)]}, step=0)
    del sys.modules["settings_of_a_run"]
    with pytest.raises(RuntimeError, match=re.escape("state['run'][0] cannot be loaded") + ".*import it before"):
        checkpoint.load()
    assert "settings_of_a_run" not in sys.modules
