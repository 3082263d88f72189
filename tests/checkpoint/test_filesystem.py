import contextlib
import os
import signal

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from flytekit import task
from fsspec.tests import abstract

from flytekitplugins_elastic import Elastic

pytestmark = pytest.mark.usefixtures("standalone")


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("elastic-agent")

    @pytest.fixture
    def fs_path(self):
        return "/suite"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


def test_a_file_appears_only_once_it_is_closed_without_an_error():
    fs = fsspec.filesystem("elastic-agent")
    with fs.open("last", "wb") as file:
        file.write(b"whole")
        file.flush()
        assert not fs.exists("last")
    with pytest.raises(ZeroDivisionError), fsspec.open("elastic-agent://last", "wb") as file:
        file.write(b"half")
        file.write(1 / 0)
    fs.open("last", "wb").write(b"never closed")
    with fs.transaction:
        fs.pipe_file("last", b"later")
        assert fs.cat_file("last") == b"whole"
    assert fs.cat_file("last") == b"later"


@pytest.mark.parametrize("mode", ["w", "wb"])
def test_a_file_that_is_closed_in_an_except_block_is_kept_and_one_that_is_cut_short_is_not(mode, caplog):
    fs = fsspec.filesystem("elastic-agent")
    files = {name: fs.open(name, mode) for name in ("except", "with in except", "raised again", "with", "finally")}
    with contextlib.suppress(KeyError):
        try:
            raise KeyError
        except KeyError:
            files["except"].close()
            with files["with in except"]:
                pass
            files["raised again"].close()
            raise
    with contextlib.suppress(KeyError), files["with"]:
        raise KeyError
    with contextlib.suppress(KeyError):
        try:
            raise KeyError
        finally:
            for name in ["finally"]:
                files[name].close()
    assert fs.ls("/", detail=False) == ["/except", "/raised again", "/with in except"]
    assert "elastic-agent://finally is not written, since KeyError cut it short" in caplog.text


def test_a_pod_that_is_killed_just_after_dcp_save_leaves_that_step_whole():
    @task(task_config=Elastic(nnodes=2))
    def train() -> list[float]:
        dist.init_process_group("gloo")
        mesh, fs = dist.init_device_mesh("cpu", (2,)), fsspec.filesystem("elastic-agent")
        weights = dist.tensor.zeros(4 << 20, device_mesh=mesh, placements=[dist.tensor.Shard(0)])
        if fs.exists("model/.metadata"):
            dcp.load({"weights": weights}, checkpoint_id="elastic-agent://model")
            return weights.full_tensor()[[0, -1]].tolist()
        dist.barrier()
        for step in (1, 2):
            dcp.save({"weights": weights.fill_(step)}, checkpoint_id="elastic-agent://model")
        if dist.get_rank() == 1:
            os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]), signal.SIGKILL)
        dist.barrier()
        signal.pause()
        return []

    assert train() == [2, 2]


def test_files_outlive_workers_and_reach_a_new_node():
    @task(task_config=Elastic(nnodes=2, max_restarts=1))
    def train() -> list[int]:
        dist.init_process_group("gloo")
        fs, seen = fsspec.filesystem("elastic-agent"), [None, None]
        if fs.exists("last.pt"):
            with fsspec.open("elastic-agent://last.pt", "rb") as file:
                own = torch.load(file)
        else:
            own = 0
        dist.all_gather_object(seen, own)
        if dist.get_rank() == 0 and own < 2:
            with fsspec.open("elastic-agent://last.pt", "wb") as file:
                torch.save(own + 1, file)
        dist.barrier()
        if dist.get_rank() == 1 and own < 2:
            os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]) if own else os.getpid(), signal.SIGKILL)
        dist.barrier()
        return seen

    assert train() == [2, 2]
