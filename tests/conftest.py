import contextlib
import gc
import os
import sys
from pathlib import Path

import forks
import pytest

ROOT = Path(__file__).parents[1]
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(ROOT / ".tools/bin")])
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["DO_NOT_TRACK"] = "true"
# Tests of GPU sharing fake their devices, and the rest must not depend on the machine's.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
gc.set_threshold(200_000)  # As in tests/startup.


def pytest_collection_modifyitems(items):
    """The slowest come first, so that none of them is left to run alone at the end."""
    for item in items:
        if item.path.parent.name == "frameworks":
            item.add_marker("trainers")
    items.sort(key=lambda item: item.path.name not in ("test_cuda.py", "test_docs.py", "test_examples.py"))


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must not skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def quick_programs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/startup"), prepend=os.pathsep)
        forks.install()
        yield


@pytest.fixture(autouse=True)
def kind_of_programs(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("cold"):
            patch.setenv(forks.COLD, "1")
        if request.node.get_closest_marker("trainers"):
            patch.setenv(forks.TRAINERS, "1")
        yield


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from servers import Minio

    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def network(tmp_path, monkeypatch):
    from network import open_network

    # A warm process stays in the network namespace of its start. It is not used again once a PYTHON* variable differs.
    monkeypatch.setenv("PYTHON_TEST_NETWORK", str(tmp_path))
    with contextlib.closing(open_network(tmp_path)) as opened:
        yield opened


@pytest.fixture
def standalone():
    """For tests that save in this process."""
    from flytekitplugins_elastic import checkpoint

    checkpoint.reset()
    yield
    checkpoint.reset()
