"""The blob store tier, on a real MinIO."""

import errno
import json
import math
import shutil
import socket
import time
from pathlib import Path

import fsspec
import pytest
import torch
from checkpoint_servers import Cluster, in_folder, loaded_per_rank, loaded_steps, save, together
from servers import Minio, wait_for
from states import assert_same, everything

from flytekitplugins_elastic.checkpoint.format.location import BlobLocation, UploadPolicy
from flytekitplugins_elastic.checkpoint.format.manifest import PIECE_SIZE
from flytekitplugins_elastic.checkpoint.server.blob import store as blob


class Watched:
    """One node's view of the store, which notes the pieces that it moves and refuses some calls."""

    def __init__(self, filesystem, refuses=()):
        self._filesystem, self._refuses, self.written, self.read = filesystem, refuses, [], []

    def __getattr__(self, name):
        def call(path, *args, **kwargs):
            if name in self._refuses:
                raise PermissionError("Access Denied")
            if name in ("pipe_file", "cat_file") and not path.endswith(".json"):
                (self.written if name == "pipe_file" else self.read).append(path.rpartition("/")[2].rpartition(".")[0])
            return getattr(self._filesystem, name)(path, *args, **kwargs)

        return call


@pytest.fixture
def s3(minio):
    return minio.filesystem()


@pytest.fixture
def attempt(minio, s3):
    """Starts the task's next attempt, and gives its first node, its ranks and its folder."""
    bucket, folders, clusters = minio.new_bucket(), [None], []

    def start(nodes=1, refuses=(), numbered=True):
        folders.append(f"{bucket}/{len(folders)}")
        outputs = f"{bucket}/data/{len(clusters)}" if numbered else None
        location = BlobLocation(lambda _: Watched(s3, refuses), folders[-1], folders[-2], output_prefix=outputs)
        clusters.append(cluster := Cluster(location))
        servers = [cluster.new_node() for _ in range(nodes)]
        return servers[-1], cluster.start_round(*servers), folders[-1]

    yield start
    for cluster in clusters:
        cluster.close()


def stored_steps(s3, folder):
    return [json.loads(s3.cat_file(path))["step"] for path in s3.glob(f"{folder}/*/manifest.json")]


def test_a_retry_resumes_even_after_an_attempt_that_saved_nothing(attempt, s3):
    node, ranks, folder = attempt(nodes=3)
    save(ranks, 7, per_rank=True, state=everything())
    node.flush().result()
    with Cluster(BlobLocation(lambda _: s3, f"{folder}-idle", folder)) as idle:
        idle.new_node()
        wait_for(lambda: s3.exists(f"{folder}-idle/previous.json"), "the link")
    with Cluster(BlobLocation(lambda _: s3, f"{folder}-last", f"{folder}-idle")) as last:
        ranks = last.start_round(*last.new_nodes(3))
        assert_same(ranks[2].load(), everything())
        assert loaded_per_rank(ranks) == [f"7 of rank {rank}" for rank in range(3)]


def test_each_node_moves_its_own_parts_once_and_they_share_the_state(minio, s3):
    folder, state = minio.new_bucket(), {"step": 1, "weights": torch.arange(PIECE_SIZE // 8 + 9)}

    def start(cluster):
        stores = [Watched(s3), Watched(s3)]
        nodes = [cluster.new_node(blob=BlobLocation(lambda _, store=store: store, folder)) for store in stores]
        return stores, nodes, cluster.start_round(*nodes)

    with Cluster(workers=2) as cluster:
        stores, nodes, ranks = start(cluster)
        save(ranks, 1, per_rank=True, state=state)
        together(lambda node: node.flush().result(), nodes)
        written = [sorted(store.written) for store in stores]
        assert written == [["rank-0.0", "rank-1.0", "state.0"], ["rank-2.0", "rank-3.0", "state.1"]]
        stores, _, ranks = start(cluster)
        for rank in ranks:
            assert_same(rank.load(), state)
        assert loaded_per_rank(ranks) == [f"1 of rank {rank}" for rank in range(4)]
        assert sorted(stores[1].read) == ["rank-2.0", "rank-3.0", "state.0", "state.1"]


def test_a_stored_state_is_never_a_mixture_of_two_nodes(attempt):
    node, ranks, _ = attempt(nodes=2)
    for step in (1, 2):
        save(ranks, step)
    for rank in ranks:  # Ranks are not compared at their third save.
        (weights := torch.zeros(PIECE_SIZE // 4 + 9))[-1] = rank.client.rank
        rank.save(weights, 3)
    node.flush().result()
    assert not attempt()[1][0].load().any()


def test_the_last_three_are_kept_and_the_newest_without_a_nan(attempt, s3):
    node, ranks, folder = attempt(nodes=2)
    for step in range(9):
        for rank in ranks:
            weights = torch.tensor([1, -math.nan if step > 4 and rank.client.rank else 0], dtype=torch.bfloat16)
            rank.save({"best": math.nan}, step, weights)
        node.flush().result()
        assert step != 4 or stored_steps(s3, folder) == [2, 3, 4]
    assert stored_steps(s3, folder) == [4, 6, 7, 8]


def test_a_roll_back_holds_in_the_next_attempts(attempt):
    node, ranks, _ = attempt()
    save(ranks, 100)
    node.flush().result()
    node, ranks, _ = attempt()
    assert loaded_steps(ranks) == [100]
    save(ranks, 49)
    node.flush().result()
    node, ranks, _ = attempt()
    assert (loaded_steps(ranks), ranks[0].steps()) == ([49], [49, 100])
    save(ranks, 60)
    node.flush().result()
    assert ranks[0].load(step=49) == {"step": 49}
    save(ranks, 50)
    node.flush().result()
    assert loaded_steps(attempt()[1]) == [50]


def test_a_node_that_missed_a_round_does_not_resume_from_its_old_step(tmp_path, caplog):
    with Cluster(in_folder(tmp_path)) as cluster:
        save(cluster.start_round(cut_off := cluster.new_node(), other := cluster.new_node()), 10)
        save(cluster.start_round(other), 157)
        other.flush().result()
        assert loaded_steps(cluster.start_round(cut_off, cluster.new_node())) == [157, 157]
    assert f"resuming from step 157 in the blob store, at {tmp_path}/step-000000000157-2-0" in caplog.text


def test_a_step_that_was_stored_and_never_copied_is_not_forgotten(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for step in (1, 2):
            save(ranks, step)
        save(ranks[:1], 3)
        nodes[0].flush().result()
        assert loaded_steps(cluster.start_round(nodes[1])) == [3]


def test_a_retry_resumes_after_attempts_that_could_write_nothing(attempt, caplog):
    node, ranks, _ = attempt()
    save(ranks, 5)
    node.flush().result()
    for _ in range(2):
        node, ranks, mute = attempt(refuses=["pipe_file"])
        assert loaded_steps(ranks) == [5]
    wait_for(lambda: f"cannot write {mute}/previous.json: PermissionError" in caplog.text, "the warning")
    assert loaded_steps(attempt()[1]) == [5]
    assert "CANNOT TELL" not in caplog.text


def test_only_an_attempt_that_cannot_name_the_earlier_ones_says_that_it_cannot_tell(attempt, caplog):
    attempt(refuses=["pipe_file"])
    _, ranks, mute = attempt(refuses=["pipe_file"])
    assert loaded_steps(ranks) == [None] and "CANNOT TELL" not in caplog.text
    assert loaded_steps(attempt(numbered=False)[1]) == [None]
    assert f"CANNOT TELL whether an earlier attempt stored one: {mute} is empty" in caplog.text


def test_a_success_needs_its_last_step_whole_and_a_failure_does_not(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        save(ranks, 1, per_rank=True)
        assert nodes[0].flush(has_succeeded=True).result() is None
        save(ranks[:1], 2, per_rank=True)
        nodes[1].close()
        assert nodes[0].flush().result() is None
        assert "step 2 is not complete" in nodes[0].flush(has_succeeded=True).result()


def test_uploads_that_fail_do_not_fill_the_store(minio, s3):
    class Full(Watched):
        def pipe_file(self, path, data):
            if path.endswith("manifest.json"):
                raise OSError(errno.ENOSPC, "No space left on device")
            s3.pipe_file(path, data)

    with Cluster(BlobLocation(lambda _: Full(s3), folder := minio.new_bucket())) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        for step in range(3):
            save(ranks, step)
            assert "No space left" in node.flush().result()
    assert len(s3.glob(f"{folder}/step-*")) == 1


def test_pruning_that_fails_gets_one_warning(attempt, s3, caplog):
    node, ranks, folder = attempt(refuses=["rm_file"])
    for step in range(6):
        save(ranks, step)
        node.flush().result()
    assert (len(stored_steps(s3, folder)), caplog.text.count("old checkpoints cannot be removed")) == (6, 1)


def test_nodes_that_do_not_share_their_folder_store_no_manifest(tmp_path, caplog):
    class Elsewhere(Watched):
        def pipe_file(self, path, data):
            self._filesystem.pipe_file(path.replace(str(tmp_path), "memory://elsewhere"), data)

    with Cluster() as cluster:
        apart = BlobLocation(lambda _: Elsewhere(fsspec.filesystem("memory")), str(tmp_path))
        nodes = cluster.new_node(blob=in_folder(tmp_path)), cluster.new_node(blob=apart)
        save(cluster.start_round(*nodes), 1, per_rank=True)
        nodes[0].flush().result()
    assert "use a folder that all nodes share" in caplog.text
    assert not list(tmp_path.glob("*/manifest.json"))


def test_the_default_interval_grows_with_the_state():
    assert [UploadPolicy().interval_after(mib << 20) for mib in (1, 256, 1024, 10**5)] == [30, 30, 120, 600]
    assert UploadPolicy.parse({"FLYTE_ELASTIC_UPLOAD_INTERVAL": "5"}).interval_after(2**40) == 5


@pytest.mark.parametrize(
    ("name", "contents", "warning"),
    [
        ("manifest.json", None, ""),
        ("manifest.json", b'{"form', "manifest.json cannot be read"),
        ("state.0.*", b"rot", "piece 0 of state does not match its checksum"),
        ("rank-1.0.*", None, "piece 0 of rank-1 is missing"),
    ],
)
def test_a_damaged_upload_falls_back_to_the_one_before(attempt, s3, capsys, name, contents, warning):
    node, ranks, folder = attempt(nodes=2)
    for step in (1, 2):
        save(ranks, step, per_rank=True)
        node.flush().result()
    (path,) = s3.glob(f"{folder}/step-000000000002-1-0/{name}")
    s3.pipe_file(path, contents) if contents else s3.rm_file(path)
    assert loaded_steps(attempt(nodes=2)[1]) == [1, 1]
    said = capsys.readouterr().err
    assert warning in said and ("skipping the checkpoint" in said) == bool(warning), "a cut-short upload is no damage"


@pytest.mark.parametrize("pattern", ["step-*/manifest.json", "step-*/rank-1.0.*"])
def test_with_every_step_damaged_the_job_stops_and_touches_none(tmp_path, pattern):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for step in (1, 2):
            save(ranks, step, per_rank=True)
            nodes[0].flush().result()
        whole = contents()
        for path in tmp_path.glob(pattern):
            path.write_bytes(b"")
        damaged, nodes = contents(), cluster.new_nodes(2)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"No stored step can be loaded, and {tmp_path}/step-0+2-1-0 is dam"):
                cluster.start_round(*nodes)
        together(lambda node: node.flush().result(), nodes)
        assert contents() == damaged
        for path, data in whole.items():
            path.write_bytes(data)
        assert loaded_steps(cluster.start_round(*nodes)) == [2, 2]


def test_a_first_upload_that_was_cut_short_is_no_step(attempt, s3):
    node, ranks, folder = attempt()
    save(ranks, 1)
    node.flush().result()
    s3.rm_file(f"{folder}/step-000000000001-1-0/manifest.json")
    assert loaded_steps(attempt()[1]) == [None]


def test_a_damaged_link_does_not_pass_for_the_first_attempt(attempt, s3):
    s3.pipe_file(f"{(folder := attempt(refuses=['pipe_file'], numbered=False)[2])}/previous.json", b"")
    with pytest.raises(RuntimeError, match=f"{folder} is damaged: its previous.json cannot be read"):
        attempt(numbered=False)


def test_a_damaged_marker_does_not_get_its_step_pruned(attempt, s3, caplog):
    node, ranks, folder = attempt()
    save(ranks, 0)
    ranks[0].persist("best")
    s3.pipe_file(*s3.glob(f"{folder}/persisted/*"), b"")
    for step in range(1, 5):
        save(ranks, step)
        node.flush().result()
    assert 0 in stored_steps(s3, folder) and "old checkpoints cannot be removed" in caplog.text


def test_a_job_that_lost_a_ranks_part_before_any_upload_starts_again(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        save(cluster.start_round(*(nodes := cluster.new_nodes(3))), 5, per_rank=True)
        assert loaded_steps(cluster.start_round(nodes[0], *cluster.new_nodes(2))) == [None] * 3


def test_a_newer_format_is_refused_rather_than_skipped(attempt, s3):
    _, _, folder = attempt()
    s3.pipe_file(f"{folder}/step-000000000001-1-0/manifest.json", b'{"format": 4}')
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
        with Cluster(BlobLocation(lambda _: s3, folder)) as cluster:
            ranks = cluster.start_round(node := cluster.new_node())
            minio.kill()
            save(ranks, 1)
            wait_for(lambda: "cannot upload checkpoints" in caplog.text, "the warning")
            save(ranks, 2)
            assert loaded_steps(cluster.start_round(node)) == [2]
            minio.start()
            minio.wait_until_ready()
            wait_for(lambda: 2 in stored_steps(s3, folder), "the upload after the outage")


def test_a_restart_with_nothing_in_memory_waits_out_an_outage(tmp_path, caplog):
    with Minio(tmp_path) as minio:
        s3, folder = minio.filesystem(config_kwargs={"retries": {"max_attempts": 0}}), minio.new_bucket()
        s3.retries = 1
        with Cluster(BlobLocation(lambda _: s3, folder)) as cluster:
            save(cluster.start_round(node := cluster.new_node()), 50)
            node.flush().result()
            minio.kill()

            def mend():
                wait_for(lambda: f"waiting for the blob store: cannot list {folder}" in caplog.text, "the line")
                minio.start()

            steps, _ = together(
                lambda act: act(), [lambda: loaded_steps(cluster.start_round(cluster.new_node())), mend]
            )
            assert steps == [50]


def test_a_store_that_never_answers_is_named_and_given_up(minio, monkeypatch, caplog):
    for name in ("CALL_TIMEOUT", "OUTAGE_PATIENCE"):  # The defaults, at 500 times the speed.
        monkeypatch.setattr(blob, name, getattr(blob, name) / 500)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        s3 = fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{mute.getsockname()[1]}", anon=True)
        gave_up = pytest.raises(RuntimeError, match="Gave up on the blob store after 0.6 s: .*s3://runs/a: no answer")
        with Cluster(BlobLocation(lambda _: s3, "s3://runs/a")) as cluster, gave_up:
            cluster.start_round(cluster.new_node())
    assert "waiting for the blob store: cannot list s3://runs/a: no answer within 0.04 s" in caplog.text


@pytest.mark.parametrize("number", [1, 2])
def test_the_stored_sample_of_each_format_opens(tmp_path, number):
    """Never write these samples again: they stand for what users have stored."""
    shutil.copytree(Path(__file__).parents[1] / f"data/checkpoint-format-{number}", tmp_path / "old")
    with Cluster(in_folder(tmp_path / "new", tmp_path / "old"), workers=2) as cluster:
        ranks = cluster.start_round(cluster.new_node())
        state = ranks[1].load({"sharded": torch.zeros(5, 2)})
        assert torch.equal(state.pop("sharded"), torch.arange(10.0).reshape(5, 2))
        assert_same(state, everything())
        assert ranks[1].load_per_rank() == {"rank": 1}
        save(ranks, 0)
        ranks[0].persist()
        assert loaded_steps(cluster.start_round(cluster.new_node())) == [0, 0], "a later save is newer in any format"
