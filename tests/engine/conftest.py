import contextlib
import os

import pytest
from scripted import ScriptedJob
from servers import Etcd


@pytest.fixture
def backend(request, network, tmp_path):
    if (name := getattr(request, "param", "c10d")) != "etcd-v3":
        yield {"rdzv_backend": name}
        return
    with Etcd(tmp_path, members=3, host=network.address) as etcd:
        yield {"rdzv_backend": "etcd-v3", "rdzv_endpoint": etcd.endpoints}


def pytest_generate_tests(metafunc):
    """`make flyte2` takes every row of the fault table through Flyte 2. Other runs take those that are marked."""
    if "flyte" in metafunc.fixturenames and metafunc.module.__name__ == "test_faults":
        is_marked = metafunc.definition.get_closest_marker("also_on_flyte2")
        if versions := [2] if os.environ.get("ALL_ON_FLYTE2") else [1, 2] * bool(is_marked):
            metafunc.parametrize("flyte", versions, ids="flyte{}".format)


@pytest.fixture
def flyte():
    return 1


@pytest.fixture
def new_job(backend, network, tmp_path, flyte):
    with contextlib.ExitStack() as jobs:

        def make(nnodes, name="job", **options):
            script = ScriptedJob(tmp_path / name, network, backend, nnodes, name=name, flyte=flyte, **options)
            jobs.enter_context(script.job)
            return script, script.job

        yield make
