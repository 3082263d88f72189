"""Samples of the matrix under older libraries: the oldest in every run, and those between in `make versions`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import versions

ALL = os.environ.get("ALL_VERSIONS")
IN_EVERY_RUN = {
    "transformers": ["load_best_model_at_end: 1", "a shuffled stream, no workers: 1"],
    "lightning": ["EarlyStopping: 1"],
}


@pytest.mark.timeout(3600 if ALL else 300)
@pytest.mark.parametrize("name", [*versions.OLDEST, *(versions.BETWEEN if ALL else ())])
def test_an_older_library(name):
    package, folder = name.partition("-")[0], versions.install(name)
    library, matrix = package.removeprefix("pytorch_"), Path(__file__).with_name("test_matrix.py")
    env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}", "LIBRARIES": library}
    env |= {"LIGHTNING_PACKAGE": package} if package == "pytorch_lightning" else {}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The installed huggingface_hub names one that older ones lack.
    test = f"{matrix}::test_a_kill_in_every_step_changes_nothing"
    if ALL:
        case = "transformers, a loss that asks for the world size" if library == "transformers" else library
        held = f"{matrix.with_name('test_global_batch.py')}::test_the_number_of_nodes_changes_only_rounding[{case}]"
        env, tests = env | {"SAMPLE": "2", "SEED": name}, [test, held]
    else:
        env, tests = env | {"ALL_FRAMEWORKS": "1"}, [f"{test}[{library}: {case}]" for case in IN_EVERY_RUN[library]]
    program = f"import sys, pytest, {package}; assert {package}.__file__.startswith(sys.argv[1]); "
    program += "sys.exit(pytest.main(sys.argv[2:]))"
    subprocess.run(
        [sys.executable, "-c", program, folder, "-q", "-p", "no:cacheprovider", "-p", "pytest_timeout", *tests],
        env=env,
        check=True,
    )
