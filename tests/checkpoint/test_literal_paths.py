"""A path is never a pattern: a job touches no files of one whose path its own would match."""

import asyncio
from pathlib import Path

import fsspec
import pytest
from checkpoint_servers import Cluster, loaded_steps, save
from flytekit import FlyteDirectory, FlyteFile, task

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.checkpoint.format.location import BlobLocation, Claimant, copy_to_disk
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError
from flytekitplugins_elastic.checkpoint.server.blob.store import BlobStore

LOOKALIKES = ["exp[1]", "exp?", "exp1#%32"]


@pytest.fixture(params=["disk", "s3fs", "obstore"])
def store(request, tmp_path):
    """A filesystem, a folder in it, and a way to read all files under a path without that filesystem."""
    if request.param == "disk":

        def read(folder):
            return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}

        return fsspec.filesystem("file", auto_mkdir=True), str(tmp_path / "runs"), read
    minio = request.getfixturevalue("minio")
    filesystem = minio.filesystem()
    if request.param == "obstore":
        from obstore.fsspec import FsspecStore

        from flytekitplugins_elastic.checkpoint.format.obstore_adapter import adapted

        config = {"endpoint": minio.url, "access_key_id": minio.KEY, "secret_access_key": minio.SECRET}
        options = {"config": config | {"region": "us-east-1"}, "client_options": {"allow_http": True}}
        filesystem = adapted(FsspecStore("s3", **options))
    return filesystem, minio.new_bucket(), lambda folder: minio.read(f"{folder}/")


def run(filesystem, folder, steps):
    """Stores each step, persists step 0, and gives the one that the job resumed from."""
    with Cluster(BlobLocation(lambda _: filesystem, folder, claimant=Claimant(folder))) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        (resumed,) = loaded_steps(ranks)
        for step in steps:
            save(ranks, step)
            node.flush().result() if step else ranks[0].persist()
        node.release().result()
    return resumed


def test_a_job_prunes_its_own_steps_and_no_others(store):
    filesystem, runs, read = store
    run(filesystem, f"{runs}/exp1", range(4))
    before = read(f"{runs}/exp1")
    for name in LOOKALIKES:
        assert run(filesystem, f"{runs}/{name}", range(5)) is None
        assert run(filesystem, f"{runs}/{name}", []) == 4
        assert {int(path.split("-")[1]) for path in read(f"{runs}/{name}") if path.startswith("step-")} == {0, 2, 3, 4}
        assert read(f"{runs}/exp1") == before, name


@pytest.mark.parametrize("store", ["disk", "s3fs"], indirect=True)
def test_a_folder_is_copied_to_disk_by_its_own_name(store, tmp_path):
    filesystem, runs, _ = store
    for name in ("exp1", *LOOKALIKES):
        filesystem.pipe_file(f"{runs}/{name}/in[n]er/a?", name.encode())
    for name in LOOKALIKES:
        copy_to_disk(filesystem, f"{runs}/{name}", str(target := tmp_path / "copies" / name))
        assert [path.read_text() for path in target.rglob("*") if path.is_file()] == [name]
        assert (target / "in[n]er/a?").exists()


def test_a_path_that_azures_library_would_cut_short_is_refused():
    with pytest.raises(CheckpointError, match="abfs://runs/exp#1.*use a path with neither"):
        asyncio.run(BlobStore(lambda _: fsspec.filesystem("memory")).names("abfs://runs/exp#1"))


def test_a_returned_agent_file_is_the_one_that_was_named(standalone):
    @task(task_config=Elastic())
    def train() -> tuple[FlyteFile, FlyteDirectory]:
        for name in ("fold1", "fold[1]"):
            fsspec.filesystem("elastic-agent").pipe_file(f"{name}/{name}.pt", name.encode())
        return FlyteFile("elastic-agent://fold[1]/fold[1].pt"), FlyteDirectory("elastic-agent://fold[1]")

    file, folder = train()
    assert Path(file).read_text() == "fold[1]"
    assert {path.name: path.read_text() for path in Path(folder).iterdir()} == {"fold[1].pt": "fold[1]"}
