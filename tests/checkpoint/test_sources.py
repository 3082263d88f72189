"""`persist`, `steps`, `load(source=, step=)` and `flyte-elastic checkpoint`."""

import json
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from checkpoint_servers import Cluster, in_folder, loaded_steps, save, together
from click.testing import CliRunner
from safetensors.torch import load_file
from states import assert_same

from flytekitplugins_elastic import checkpoint
from flytekitplugins_elastic.cli import main

pytestmark = pytest.mark.usefixtures("standalone")
SAMPLES = Path(__file__).parents[1] / "data"


@pytest.fixture
def job(tmp_path):
    with Cluster(in_folder(tmp_path / "run")) as cluster:
        nodes = cluster.new_nodes(2)
        yield cluster, nodes, cluster.start_round(*nodes)


def persist(ranks, name=None):
    (uri,) = set(together(lambda rank: rank.persist(name), ranks))
    return uri


def test_persisted_steps_outlive_pruning_and_a_name_is_replaced(job, tmp_path):
    _, nodes, ranks = job
    uris = {}
    for step in range(9):
        save(ranks, step, per_rank=True)
        if step < 3:
            uris[step] = persist(ranks, "best/../<b>" if step else None)
        nodes[0].flush().result()
    save(ranks, 9, per_rank=True)
    assert [rank.steps() for rank in ranks] == [[0, 2, 6, 7, 8, 9]] * 2
    assert checkpoint.steps(tmp_path / "run") == [0, 2, 6, 7, 8]
    assert checkpoint.load(source=uris[2]) == checkpoint.load(source=tmp_path / "run", step=2) == {"step": 2}
    assert checkpoint.load(source=tmp_path / "run") == {"step": 8}
    assert ranks[1].load(step=2) == {"step": 2}
    assert ranks[1].load_per_rank() == "2 of rank 1"


def test_a_resumed_step_can_be_persisted_without_a_save(job):
    cluster, nodes, ranks = job
    save(ranks, 4, per_rank=True)
    uri = persist(cluster.start_round(*nodes))
    assert persist(cluster.start_round(*cluster.new_nodes(2)), "again") == uri


def test_a_new_run_starts_from_part_of_anothers_step(job, tmp_path):
    save(job[2], 4, state={"model": torch.ones(2), "step": 4})
    moved = shutil.move(persist(job[2]), tmp_path / "downloaded")
    with Cluster(in_folder(tmp_path / "new")) as cluster:
        (rank,) = cluster.start_round(node := cluster.new_node())
        assert_same(rank.load({"model": torch.zeros(2)}, moved), {"model": torch.ones(2)})
        save([rank], 0)
        assert loaded_steps(cluster.start_round(node)) == [0]


def test_what_is_not_there_is_an_error_and_not_a_fresh_start(job, tmp_path):
    with pytest.raises(RuntimeError, match="no step to persist"):
        job[2][0].persist()
    with pytest.raises(RuntimeError, match=f"{tmp_path}/typo holds no checkpoint"):
        checkpoint.load(source=tmp_path / "typo")
    save(job[2], 4)
    with pytest.raises(RuntimeError, match=r"This job has no step 3. Its steps are \[4\]"):
        job[2][1].load(step=3)
    next(Path(uri := persist(job[2])).glob("state.*")).write_text("rot")
    with pytest.raises(RuntimeError, match="is damaged: piece 0 of state does not match its checksum"):
        checkpoint.load(source=uri)


def test_persist_works_outside_a_task(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    checkpoint.save({"step": 1}, step=1)
    uri = checkpoint.persist()
    checkpoint.reset()
    assert checkpoint.load(source=uri) == {"step": 1}


def cli(*words, status=0):
    result = CliRunner().invoke(main, ["checkpoint", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_list_and_export(job, tmp_path):
    tied, ranks = torch.nn.Linear(2, 2), job[2]
    state = {"model": torch.nn.Sequential(tied, tied), "options": Namespace(data=Path("/data")), "loss": float("nan")}
    save(ranks, 3, state=state)
    uri = persist(ranks, "best")
    (listed,) = json.loads(cli("list", tmp_path / "run", "-o", "json"))
    assert listed | {"bytes": 0} == {
        "step": 3,
        "world_size": 2,
        "bytes": 0,
        "nans": 1,
        "run": None,
        "persisted": ["best"],
        "uri": uri,
    }
    assert cli("list", uri).splitlines()[1].split() == ["3", "2", "0.0", "MiB", "1", "best", uri]
    cli("export", uri, file := tmp_path / "state.pt")
    assert torch.load(file, weights_only=True)["options"] == {"data": "/data"}
    cli("export", uri, tmp_path / "model.safetensors", "--key", "model")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state["model"].state_dict(), rtol=0, atol=0)
    before = file.read_bytes()
    assert "pass --force" in cli("export", uri, file, status=1)
    assert "Its own are ['model', 'options', 'loss']" in cli("export", uri, file, "--force", "--key=x", status=1)
    assert "holds no checkpoint" in cli("list", tmp_path / "typo", status=1)
    assert file.read_bytes() == before


@pytest.mark.parametrize("number", [1, 2])
def test_shards_are_joined_outside_a_task(tmp_path, number):
    source, whole = SAMPLES / f"checkpoint-format-{number}", torch.arange(10.0).reshape(5, 2)
    assert torch.equal(checkpoint.load(source=source)["sharded"], whole)
    cli("export", source, tmp_path / "state.pt")
    assert torch.equal(torch.load(tmp_path / "state.pt", weights_only=True)["sharded"], whole)
