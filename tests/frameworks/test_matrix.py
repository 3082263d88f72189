"""A run that is killed in every step ends as an undisturbed one. `make frameworks` runs every case, and CI a sample."""

import importlib
import inspect
import os
import random
import re

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")

LIBRARIES = os.environ.get("LIBRARIES", "lightning transformers").split()
SAMPLE = int(os.environ.get("SAMPLE", 1))
"""Of each library's callbacks, loggers, options and loaders."""
OWN_DRAWS = re.compile("MLflow|MLFlow|draws as it goes|a shuffled stream, no|stream.*, persistent")
"""These draw from generators of their own under `resumable`, and so have other random numbers without it."""

ALWAYS = {("transformers", "group_by_length, persistent workers", 1)}
"""Making its loader for evaluation draws random numbers, which an undisturbed run does only once."""


def chosen(library):
    groups, draw = importlib.import_module(f"matrix.{library}_cases").GROUPS, random.Random(os.environ.get("SEED", "0"))
    for group in groups.values():
        cases = [
            pytest.param(library, name, ranks, id=f"{library}: {name}: {ranks}") for name in group for ranks in (1, 2)
        ]
        sample = cases if os.environ.get("ALL_FRAMEWORKS") else draw.sample(cases, SAMPLE)
        yield from (case for case in cases if case in sample or case.values in ALWAYS)


def differences(expected, actual, path=""):
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in sorted(expected.keys() | actual.keys()):
            yield from differences(expected.get(key), actual.get(key), f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif expected != actual:
        yield f"{path}: {expected!r:.300} became {actual!r:.300}"


def assert_same(expected, actual):
    if found := list(differences(expected, actual)):
        pytest.fail("\n".join([f"{len(found)} values differ", *found[:6]]))


@pytest.mark.parametrize(("library", "name", "ranks"), [case for each in LIBRARIES for case in chosen(each)])
def test_a_kill_in_every_step_changes_nothing(library, name, ranks, tmp_path, capfd):
    from matrix.job import run

    expected = run(library, name, ranks, tmp_path, "undisturbed")
    assert_same(expected, run(library, name, ranks, tmp_path, "killed"))
    output = capfd.readouterr().err
    assert "the resume is not exact" not in output
    assert output.count("the resume is verified") >= 3
    if ranks == 1 and not OWN_DRAWS.search(name):
        assert_same(run(library, name, ranks, tmp_path, "without"), expected)


def names_of(cases):
    return {name.partition(",")[0] for name in cases}


def subclasses_in(module, base):
    found = inspect.getmembers(module, inspect.isclass)
    return {name for name, kind in found if issubclass(kind, base) and kind.__module__ == module.__name__}


def test_the_matrix_knows_all_that_lightning_and_torch_ship():
    from matrix import data
    from matrix import lightning_cases as cases

    assert set(cases.callbacks.__all__) - cases.REFUSED - cases.NOT_FOR_TRAINING <= names_of(cases.CALLBACKS)
    assert {name for name in torch.utils.data.__all__ if name.endswith("Sampler")} - {"Sampler"} == data.SAMPLERS.keys()


def test_the_matrix_knows_all_that_transformers_ships():
    import transformers
    from matrix import transformers_cases as cases

    shipped = {kind.__name__ for kind in transformers.integrations.integration_utils.INTEGRATION_TO_CALLBACK.values()}
    shipped |= {
        kind.__name__
        for kind in transformers.TrainerCallback.__subclasses__()
        if kind.__module__.startswith("transformers.")
    }
    assert shipped - {"CallbackHandler"} - cases.NEED_A_SERVICE <= names_of(cases.CALLBACKS | cases.LOGGERS)
    by_strategy = {"BatchRebalanceSampler"} if "batch_rebalance" in cases.STRATEGIES else set()
    only_for_evaluation = {"SequentialDistributedSampler"}
    samplers = subclasses_in(cases.samplers, torch.utils.data.Sampler)
    assert samplers - by_strategy - only_for_evaluation == cases.SAMPLERS.keys()
