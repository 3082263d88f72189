"""Output directories, on nodes that share no folder."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import programs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from flytekit import FlyteDirectory, current_context, task
from flytekit.extras.tasks.shell import OutputLocation
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic, ElasticScript
from flytekitplugins_elastic.engine.worker.failures import SetupError

SEARCH_PATH = [str(Path(__file__).parent), *(str(Path(__file__).parents[1] / name) for name in ("support", "startup"))]


@pytest.fixture(autouse=True)
def separate_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("FLYTE_ELASTIC_SEPARATE_FOLDERS", "1")
    monkeypatch.chdir(tmp_path)


def contents(directory):
    root = Path(directory.download() if isinstance(directory, FlyteDirectory) else directory)
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@dataclass
class Saved:
    model: FlyteDirectory
    note: str


def test_returned_directories_get_every_nodes_files(caplog, capfd):
    @task(task_config=Elastic(nnodes=3))
    def write() -> tuple[Saved, list[FlyteDirectory]]:
        rank, model = (
            os.environ["RANK"],
            Path(current_context().working_directory, f"model-{os.environ['MASTER_PORT']}"),
        )
        for folder in (model / "deep", Path("relative")):
            folder.mkdir(parents=True)  # It fails where nodes share a folder.
            (folder / f"rank-{rank}").write_text(rank)
        (model / "same").write_text("same")
        (model / "different").write_text(rank)
        Path("unrelated").write_text(rank)
        return (Saved(FlyteDirectory(model), note="."), ["relative"]) if rank == "0" else None

    saved, (relative,) = write()
    assert contents(saved.model) == {"same": "same", "different": "0"} | {f"deep/rank-{n}": f"{n}" for n in range(3)}
    assert contents(relative) == {f"rank-{n}": f"{n}" for n in range(3)}
    assert capfd.readouterr().err.count("nodes wrote different files as 'different' in") == 1
    assert "SEPARATE_FOLDERS" not in caplog.text


def test_nodes_that_share_a_folder_copy_nothing_and_are_told_of_the_switch(monkeypatch, caplog, capfd):
    monkeypatch.delenv("FLYTE_ELASTIC_SEPARATE_FOLDERS")

    @task(task_config=Elastic(nnodes=2))
    def write() -> FlyteDirectory:
        os.makedirs("out", exist_ok=True)
        Path("out", os.environ["RANK"]).write_text("own")
        return FlyteDirectory("out")

    assert contents(write()) == {"0": "own", "1": "own"}
    assert "different files" not in capfd.readouterr().err
    assert "which pods do not: FLYTE_ELASTIC_SEPARATE_FOLDERS=1 gives each its own" in caplog.text


def test_a_node_that_dies_after_its_workers_is_not_left_out(tmp_path):
    @task(task_config=Elastic(nnodes=2))
    def write(marks: str) -> FlyteDirectory:
        os.makedirs("out", exist_ok=True)
        is_first_round = not Path(marks, "killed").exists()
        dist.init_process_group("gloo")
        dist.broadcast_object_list(node := [os.environ["FLYTE_ELASTIC_AGENT_PID"], os.getpid()], src=1)
        if dist.get_rank() == 1:
            assert os.listdir("out") == [], "a node's folder is wiped when it dies"
        elif is_first_round:
            wait_for(lambda: not os.path.exists(f"/proc/{node[1]}"), "the other node's worker to finish")
            Path(marks, "killed").touch()
            os.kill(int(node[0]), signal.SIGKILL)
        Path("out", os.environ["RANK"]).write_text("first" if is_first_round else "second")
        return FlyteDirectory("out")

    assert contents(write(marks=str(tmp_path))) == {"0": "second", "1": "second"}


def test_a_scripts_distributed_checkpoint_is_whole(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor

        dist.init_process_group("gloo")
        mesh = dist.init_device_mesh("cpu", (2,))
        dcp.save({"weight": distribute_tensor(torch.arange(5e6), mesh, [Shard(0)])}, checkpoint_id=sys.argv[1])
    """
    options = {"args": ["{outputs.out}"], "outputs": {"out": FlyteDirectory}, "task_config": Elastic(nnodes=2)}
    out = ElasticScript("save", script=programs.write(tmp_path / "save.py", source, ""), **options)()
    with pytest.warns(UserWarning, match="distributed"):
        torch.distributed.checkpoint.load(state := {"weight": torch.zeros(5_000_000)}, checkpoint_id=out.download())
    assert torch.equal(state["weight"], torch.arange(5e6))


@task(task_config=Elastic(nnodes=2, nproc_per_node=2))
def write_on_pods() -> FlyteDirectory:
    (folder := Path(current_context().working_directory, "out")).mkdir(exist_ok=True)
    (folder / os.environ["RANK"]).write_text(os.environ["GROUP_RANK"])
    return FlyteDirectory(folder)


def test_pods_store_one_directory(tmp_path, network):
    with Job.of_task(write_on_pods, {}, tmp_path / "job", network, {"PYTHONPATH": os.pathsep.join(SEARCH_PATH)}) as job:
        job.start()
        uri = job.finish().outputs.literals["o0"].scalar.blob.uri
    assert contents(uri.removeprefix("file://")) == {"0": "0", "1": "0", "2": "1", "3": "1"}


def test_a_script_runs_in_its_own_folder(tmp_path):
    source = "import os; os.mkdir('out'); open('out/copy', 'w').write(open('settings').read())"
    path = programs.write(tmp_path / "project/train.py", source, "")
    (tmp_path / "project/settings").write_text("beside")
    outputs = [OutputLocation("out", FlyteDirectory, "out")]
    assert contents(ElasticScript("train", script=path, cwd=path.parent, outputs=outputs)()) == {"copy": "beside"}
    with pytest.raises(SetupError, match="cwd='.*/nowhere' does not exist on this node"):
        ElasticScript("train", script=path, cwd="nowhere")()
