"""`elastic-agent://` files between nodes and in the blob store."""

import json
import os
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from checkpoint_servers import Cluster, checkpoint_memory, frozen, in_folder, save, thread_count

from flytekitplugins_elastic.checkpoint.format.messages import (
    CheckpointError,
    DeleteFile,
    ListFiles,
    NoteDrafts,
    OpenFile,
    PutFile,
)
from flytekitplugins_elastic.checkpoint.server import stored_files
from flytekitplugins_elastic.system.memory import memory_file, read_all


def write(rank, path, data):
    with open(memory_file("file"), "wb", buffering=0) as file, rank.client.conversation() as server:
        file.write(data)
        server.ask(PutFile(path), fds=[file.fileno()])


def read(rank, path):
    with rank.client.conversation() as server:
        server.ask(OpenFile(path))
        return read_all(server.fds[0]) if server.fds else None


def write_shards(ranks, step):
    for rank in ranks:
        write(rank, f"/shard-{rank.client.rank}", step)


def shards_seen(ranks, count):
    return {read(rank, f"/shard-{index}") for rank in ranks for index in range(count)}


def indexed_names(folder):
    (index,) = folder.glob("files/index-*.json")
    return sorted(json.loads(index.read_text())["files"])


@pytest.mark.parametrize("ending", ["kill", "eviction"])
def test_files_outlive_their_node(ending):
    with Cluster() as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for index in range(20):
            write(ranks[0], f"/{index}", bytes(2**20))
        write(ranks[0], "/last", b"contents")
        if ending == "eviction":
            nodes[0].hand_over().result()
        nodes[0].close()
        assert read(cluster.start_round(cluster.new_node(), nodes[1])[0], "/last") == b"contents"


def test_files_reach_later_attempts_and_old_contents_leave_the_store(tmp_path):
    with Cluster(in_folder(tmp_path / "1")) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for contents in (b"old", b"new"):
            for rank, path in zip(ranks, ("/first", "/second"), strict=True):
                write(rank, path, contents + path.encode())
            write(ranks[0], "/empty", b"")
            nodes[1].flush().result()
        stored = [path.read_bytes() for path in (tmp_path / "1/files").iterdir() if path.suffix != ".json"]
        assert sorted(stored) == [b"new/first", b"new/second"]
    with Cluster(in_folder(tmp_path / "2", tmp_path / "1")) as cluster:
        (rank,) = cluster.start_round(node := cluster.new_node())
        assert [read(rank, "/second"), read(rank, "/empty")] == [b"new/second", b""]
        rank.client.ask(DeleteFile("/second"))
        node.flush().result()
    with Cluster(in_folder(tmp_path / "3", tmp_path / "2")) as cluster:
        cluster.start_round(node := cluster.new_node())
        rank, _ = cluster.start_round(cluster.new_node(), node)
        assert [read(rank, "/first"), read(rank, "/second")] == [b"new/first", None]


def test_more_files_than_descriptors_are_refused_and_the_rest_are_kept():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Cluster() as cluster:
        (rank,) = cluster.start_round(cluster.new_node())
        most = 8 * len(os.listdir("/proc/self/fd"))
        cluster.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
        with pytest.raises(RuntimeError, match="delete some, or raise `ulimit -n`"):
            for index in range(most + 76):
                write(rank, f"/{index}", b"first")
        write(rank, "/0", b"second")
        assert [read(rank, f"/{number}") for number in range(index + 1)] == [b"second", *[b"first"] * (index - 1), None]


def test_a_write_waits_for_its_second_copy_and_takes_bounded_room():
    with Cluster() as cluster, ThreadPoolExecutor(1) as pool:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        pool.submit(write, ranks[0], "/last", b"").result()
        memory, threads, size = checkpoint_memory(), thread_count(), 4 << 20
        for index in range(5):
            with frozen(nodes[1]):
                writing = pool.submit(write, ranks[0], "/last", bytes([index]) * size)
                assert not wait([writing], 0.05).done
            writing.result()
            assert read(ranks[1], "/last") == bytes([index]) * size
            assert checkpoint_memory() - memory <= 4 * size and thread_count() <= threads


@pytest.mark.parametrize(
    ("evicted", "killed", "expected"),
    [([], [1], b"new"), ([], [1, 3], b"new"), ([], [1, 2], b"stored"), ([1, 2], [], b"new"), ([2, 1], [], b"new")],
)
def test_a_round_sees_the_files_of_one_moment(tmp_path, caplog, evicted, killed, expected):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(4)))
        write_shards(ranks, b"stored")
        nodes[0].flush().result()
        save(ranks, 1)
        write_shards(ranks, b"new")
        write(ranks[0], "/done", b"new")
        for index in evicted:
            nodes[index].hand_over().result()
        for index in evicted + killed:
            nodes[index].close()
        left = [node for index, node in enumerate(nodes) if index not in evicted + killed]
        if len(killed) == 2:
            left[0].flush().result()
        ranks = cluster.start_round(cluster.new_node(), *left)
        assert shards_seen(ranks, 4) == {expected}
        assert {read(rank, "/done") for rank in ranks} == {b"new" if expected == b"new" else None}
        assert ("all go back to those that were stored last" in caplog.text) == (expected == b"stored")


def test_writes_go_on_past_a_dead_node_and_a_node_that_missed_a_round_brings_nothing_back():
    with Cluster() as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(4)))
        write(ranks[0], "/first", b"1")
        nodes[1].close()
        write(ranks[0], "/second", b"2")
        nodes[0].close()
        (rank,) = cluster.start_round(nodes[2])
        assert [read(rank, "/first"), read(rank, "/second")] == [b"1", b"2"]
        write(rank, "/third", b"3")
        rank.client.ask(DeleteFile("/first"))
        for rank in cluster.start_round(nodes[3], nodes[2]):
            assert sorted(rank.client.ask(ListFiles(), dict)) == ["/second", "/third"]


def test_every_node_sees_a_write_at_once_whatever_its_clock_says(monkeypatch):
    with Cluster() as cluster:
        ranks = cluster.start_round(*cluster.new_nodes(4))
        for step in (b"1", b"2"):
            write_shards(ranks, step)
            assert shards_seen(ranks, 4) == {step}
        write(ranks[0], "/last", b"first")
        monkeypatch.setattr(time, "time_ns", lambda: 0)
        write(ranks[2], "/last", b"second")
        ranks[3].client.ask(DeleteFile("/shard-1"))
        for rank in ranks:
            assert (read(rank, "/last"), read(rank, "/shard-1")) == (b"second", None)
            assert sorted(rank.client.ask(ListFiles("/shard"), dict)) == ["/shard-0", "/shard-2", "/shard-3"]


def test_no_upload_falls_between_the_files_of_one_save(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_files, "CALM_PATIENCE", 1)
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        write_shards(ranks, b"old")
        nodes[0].flush().result()
        with ranks[1].client.conversation() as server:
            server.send(NoteDrafts(1, time.monotonic()))
        write_shards(ranks[:1], b"new")
        nodes[0].flush().result()
    with Cluster(in_folder(tmp_path)) as cluster:
        assert shards_seen(cluster.start_round(cluster.new_node()), 2) == {b"old"}


def test_deleted_names_leave_the_index_and_memory_and_stay_deleted(tmp_path):
    with Cluster(in_folder(tmp_path / "1")) as cluster:
        (rank,) = cluster.start_round(node := cluster.new_node())
        write(rank, "/earlier", b"")
        node.flush().result()
    with Cluster(in_folder(tmp_path / "2", tmp_path / "1")) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(3)))
        ranks[0].client.ask(DeleteFile("/earlier"))
        for step in range(40):
            write(ranks[0], f"/{step}", b"")
            assert read(ranks[2], f"/{step}") == b""
            ranks[0].client.ask(DeleteFile(f"/{step - 1}"))
            if step % 10 == 9:
                nodes[0].flush().result()
        assert indexed_names(tmp_path / "2") == ["/29", "/39", "/earlier"]
        assert max(len(node.node.files.listing()) for node in nodes) == 3
        for members in (nodes[1:], [cluster.new_node()]):
            assert list(cluster.start_round(*members)[0].client.ask(ListFiles(), dict)) == ["/39"]


@pytest.mark.parametrize("damage", [b"", b'{"format":2,"files":{"\xff'])
def test_a_damaged_index_gives_way_to_the_one_before_it_or_is_named(tmp_path, caplog, damage):
    with Cluster(in_folder(tmp_path)) as cluster:
        (rank,) = cluster.start_round(node := cluster.new_node())
        write(rank, "/first", b"1")
        node.flush().result()
        (damaged := tmp_path / "files/index-9-9.json").write_bytes(damage)
        (rank,) = cluster.start_round(node := cluster.new_node())
        assert read(rank, "/first") == b"1" and f"{damaged} is empty or damaged" in caplog.text
        write(rank, "/second", b"2")
        node.flush().result()
        assert indexed_names(tmp_path) == ["/first", "/second"]
        (damaged := next(tmp_path.glob("files/index-*"))).write_bytes(damage)
        with pytest.raises(CheckpointError, match=re.escape(f"{damaged} is empty or damaged") + ".*delete it"):
            cluster.start_round(cluster.new_node())
        damaged.unlink()
        assert read(cluster.start_round(cluster.new_node())[0], "/first") is None
