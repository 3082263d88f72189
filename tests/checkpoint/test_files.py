"""`elastic-agent://` files between nodes and in the blob store."""

import os
import resource

import pytest
from checkpoint_servers import Cluster, checkpoint_memory, frozen, in_folder, thread_count
from servers import wait_for

from flytekitplugins_elastic.checkpoint.format.messages import DeleteFile, OpenFile, PutFile
from flytekitplugins_elastic.system import memory_file, read_all


def write(rank, path, data):
    with open(memory_file("file"), "wb", buffering=0) as file, rank.client.conversation() as server:
        file.write(data)
        server.ask(PutFile(path), fds=[file.fileno()])


def read(rank, path):
    with rank.client.conversation() as server:
        server.ask(OpenFile(path))
        return read_all(server.fds[0]) if server.fds else None


@pytest.mark.parametrize("ending", ["kill", "eviction"])
def test_files_outlive_their_node(ending):
    with Cluster() as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for index in range(20):
            write(ranks[0], f"/{index}", bytes(2**20))
        write(ranks[0], "/last", b"contents")
        if ending == "kill":
            wait_for(lambda: nodes[1].node.files.get("/last")[0], "the copy")
        else:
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


def test_a_file_that_is_rewritten_faster_than_the_network_takes_bounded_room():
    with Cluster() as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        memory, threads, size = checkpoint_memory(), thread_count(), 20 << 20
        for index in range(30):
            with frozen(nodes[1]):
                write(ranks[0], "/last", bytes([index]) * size)
                assert checkpoint_memory() - memory <= 4 * size and thread_count() <= threads
        wait_for(lambda: read(ranks[1], "/last") == bytes([29]) * size, "the newest copy")
