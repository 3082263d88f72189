"""The blob store tier, on a real MinIO."""

import io
import json
import shutil
import time
from pathlib import Path

import fsspec
import pytest
import torch
from checkpoint_servers import Cluster, loaded_steps, save
from servers import Minio, wait_for
from states import assert_same, everything

from flytekitplugins_elastic.checkpoint.format.location import BlobLocation


@pytest.fixture
def s3(minio):
    return minio.filesystem()


@pytest.fixture
def attempt(minio, s3):
    """Starts the task's next attempt, and gives its first node, its ranks and its folder."""
    bucket, folders, clusters = minio.new_bucket(), [None], []

    def start(nodes=1):
        folders.append(f"{bucket}/{len(folders)}")
        clusters.append(cluster := Cluster(BlobLocation(lambda _: s3, folders[-1], folders[-2])))
        servers = [cluster.new_node() for _ in range(nodes)]
        return servers[-1], cluster.start_round(*servers), folders[-1]

    yield start
    for cluster in clusters:
        cluster.close()


def stored_steps(s3, folder):
    return [json.loads(s3.cat_file(path))["step"] for path in s3.glob(f"{folder}/*/manifest.json")]


def test_a_retry_resumes_even_after_an_attempt_that_saved_nothing(attempt):
    node, ranks, _ = attempt(nodes=3)
    save(ranks, 7, per_rank=True, state=everything())
    node.flush().result()
    attempt()[0].flush().result()
    _, ranks, _ = attempt(nodes=3)
    assert_same(ranks[2].load(None), everything())
    assert [rank.load_per_rank() for rank in ranks] == [f"7 of rank {rank}" for rank in range(3)]


def test_the_last_few_are_kept_and_plain_torch_reads_them(attempt, s3):
    node, ranks, folder = attempt()
    for step in range(5):
        save(ranks, step, state={"step": step, "weights": torch.ones(2)})
        node.flush().result()
    assert stored_steps(s3, folder) == [2, 3, 4]
    state = torch.load(io.BytesIO(s3.cat_file(f"{folder}/step-000000000004-1-0/state.pt")), weights_only=True)
    assert_same(state, {"step": 4, "weights": torch.ones(2)})


@pytest.mark.parametrize(
    ("name", "contents", "warning"),
    [
        ("manifest.json", None, "its upload was cut short"),
        ("manifest.json", b'{"form', "manifest.json cannot be read"),
        ("state.pt", b"rot", "state.pt does not match its checksum"),
        ("rank-1.pt", None, "rank-1.pt is missing"),
    ],
)
def test_a_damaged_upload_falls_back_to_the_one_before(attempt, s3, capsys, name, contents, warning):
    node, ranks, folder = attempt(nodes=2)
    for step in (1, 2):
        save(ranks, step, per_rank=True)
        node.flush().result()
    path = f"{folder}/step-000000000002-1-0/{name}"
    s3.pipe_file(path, contents) if contents else s3.rm_file(path)
    assert loaded_steps(attempt(nodes=2)[1]) == [1, 1]
    assert warning in capsys.readouterr().err


def test_a_newer_format_is_refused_rather_than_skipped(attempt, s3):
    _, _, folder = attempt()
    s3.pipe_file(f"{folder}/step-000000000001-1-0/manifest.json", b'{"format": 2}')
    with pytest.raises(RuntimeError, match="needs a newer flytekitplugins-elastic"):
        loaded_steps(attempt()[1])


def test_uploads_keep_to_their_rate_and_skip_steps(attempt, s3, monkeypatch):
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_INTERVAL", "0.01")
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_MIB_PER_SECOND", "4")
    began = time.monotonic()
    _, ranks, folder = attempt()
    for step in range(20):
        save(ranks, step, state=torch.ones(2**20))
    wait_for(lambda: 19 in stored_steps(s3, folder), "the last step's upload")
    steps = stored_steps(s3, folder)
    assert steps != [17, 18, 19]
    assert time.monotonic() - began > 0.8 * len(steps)


def test_an_outage_does_not_stop_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_INTERVAL", "0.05")
    with Minio(tmp_path) as minio:
        s3, folder = minio.filesystem(config_kwargs={"retries": {"max_attempts": 0}}), minio.new_bucket()
        s3.retries = 1
        minio.kill()
        with Cluster(BlobLocation(lambda _: s3, folder)) as cluster:
            ranks = cluster.start_round(node := cluster.new_node())
            assert loaded_steps(ranks) == [None]
            save(ranks, 1)
            wait_for(lambda: "cannot upload checkpoints" in caplog.text, "the warning")
            save(ranks, 2)
            assert loaded_steps(cluster.start_round(node)) == [2]
            minio.start()
            minio.wait_until_ready()
            wait_for(lambda: 2 in stored_steps(s3, folder), "the upload after the outage")


def test_the_stored_sample_of_format_1_opens(tmp_path):
    """Never write this sample again: it stands for what users have stored."""
    shutil.copytree(Path(__file__).parents[1] / "data/checkpoint-format-1", tmp_path / "old")
    local = fsspec.filesystem("file", auto_mkdir=True)
    with Cluster(BlobLocation(lambda _: local, str(tmp_path / "new"), str(tmp_path / "old")), workers=2) as cluster:
        ranks = cluster.start_round(cluster.new_node())
        state = ranks[1].load({"sharded": torch.zeros(5, 2)})
        assert torch.equal(state.pop("sharded"), torch.arange(10.0).reshape(5, 2))
        assert_same(state, everything())
        assert ranks[1].load_per_rank() == {"rank": 1}
