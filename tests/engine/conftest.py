import contextlib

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


@pytest.fixture
def new_job(backend, network, tmp_path):
    with contextlib.ExitStack() as jobs:

        def make(nnodes, name="job", **options):
            script = ScriptedJob(tmp_path / name, network, backend, nnodes, name=name, **options)
            jobs.enter_context(script.job)
            return script, script.job

        yield make
