"""How a part gets from one node to another: only the bytes that are needed, checked, and read as they arrive."""

import contextlib
import os
import threading

import pytest
import torch
import torch.distributed as dist
from checkpoint_servers import Cluster, on_loop, save, wait_until_copied
from servers import wait_for
from states import assert_same
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from flytekitplugins_elastic.checkpoint.client import sharded
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError
from flytekitplugins_elastic.checkpoint.server.peers import streams

MIB = 1 << 20


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


class Wire:
    """Sees each chunk that a node receives, and damages as many as it is told to."""

    def __init__(self, fill):
        self._fill, self.sizes, self.connections, self.faults = fill, [], set(), 0

    def __call__(self, connection, view):
        self._fill(connection, view)
        self.sizes.append(len(view))
        if len(view) == MIB:
            self.connections.add(connection)
            if self.faults:
                self.faults -= 1
                view[5] ^= 1

    @property
    def mib(self):
        return sum(self.sizes) / MIB


@pytest.fixture
def wire(monkeypatch):
    monkeypatch.setattr(streams, "_fill", wire := Wire(streams._fill))
    return wire


def numbers(mib, first=1):
    return torch.arange(first, first + mib * MIB // 4, dtype=torch.int32)


@contextlib.contextmanager
def as_rank(session):
    """Gives a function that shards a tensor for that rank."""
    rank, size = session.client.rank, session.client.world_size
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        mesh = dist.init_device_mesh("cpu", (size,), mesh_dim_names=(f"of {rank}",))  # torch caches by equal meshes.
        yield lambda whole, dim=0: DTensor.from_local(whole.chunk(size, dim)[rank].clone(), mesh, [Shard(dim)])
    finally:
        dist.destroy_process_group()


@pytest.fixture
def late_span(monkeypatch):
    """The bytes from 8 MiB on come only once a worker waits for them. Gives a list of things to do just before."""
    is_awaited, checks, chunks, fetch = threading.Event(), [], streams._chunks, streams.BlockFetcher.fetch

    def slow_chunks(file, offset, size):
        assert offset != 8 * MIB or is_awaited.wait(60)
        return chunks(file, offset, size)

    def noting_fetch(fetcher, spans, link=None):
        if link is None and any(span.offset < 8 * MIB < span.offset + span.size for span in spans):
            while checks:
                checks.pop()()
            is_awaited.set()
        return fetch(fetcher, spans, link)

    monkeypatch.setattr(streams, "_chunks", slow_chunks)
    monkeypatch.setattr(streams.BlockFetcher, "fetch", noting_fetch)
    return checks


def test_a_worker_loads_while_the_rest_is_on_its_way(cluster, late_span):
    state, early = {"first": numbers(2), "last": numbers(12)}, []
    save(cluster.start_round(holder := cluster.new_node()), 1, state=state)
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    late_span.append(lambda: early.append(torch.equal(into["first"], state["first"])))
    cluster.start_round(cluster.new_node(), holder)[0].load(into)
    assert_same(into, state)
    assert early == [True]


@pytest.mark.parametrize("into", [None, {"late": None}], ids=["new", "into"])
@pytest.mark.parametrize("make", [torch.clone, torch.Tensor.numpy, lambda tensor: tensor.numpy().tobytes()])
def test_no_byte_is_read_before_it_has_come(cluster, late_span, make, into):
    save(cluster.start_round(holder := cluster.new_node()), 1, state=(state := {"late": make(numbers(12))}))
    assert_same(cluster.start_round(cluster.new_node(), holder)[0].load(into and dict(into)), state)


def test_a_large_part_comes_over_several_connections(cluster, wire, monkeypatch):
    monkeypatch.setattr(streams, "BYTES_FOR_A_STREAM", 4 * MIB)
    all_have_begun, receive = threading.Barrier(streams.MOST_STREAMS, timeout=60), streams.BlockFetcher._receive

    def receive_together(fetcher, *arguments):
        if len(fetcher.missing()) == 1 and fetcher.missing()[0].offset:  # The header has come.
            all_have_begun.wait()
        receive(fetcher, *arguments)

    save(cluster.start_round(holder := cluster.new_node()), 1, state=(state := numbers(20)))
    monkeypatch.setattr(streams.BlockFetcher, "_receive", receive_together)
    assert torch.equal(cluster.start_round(cluster.new_node(), holder)[0].load(), state)
    assert (all_have_begun.broken, round(wire.mib)) == (False, 20)


def test_a_large_copy_comes_over_several_connections_too(cluster, monkeypatch):
    monkeypatch.setattr(streams, "BYTES_FOR_A_STREAM", 4 * MIB)
    ranks, parts = cluster.start_round(*(nodes := cluster.new_nodes(2))), [numbers(13, rank) for rank in range(2)]
    for session, part in zip(ranks, parts, strict=True):
        session.save({}, 1, part)
    wait_until_copied(nodes, 1)
    nodes[1].close()
    assert_same([session.load_per_rank() for session in cluster.start_round(cluster.new_node(), nodes[0])], parts)


def test_damaged_bytes_are_fetched_again_and_never_loaded(cluster, wire):
    save(cluster.start_round(holder := cluster.new_node()), 1, state=(state := numbers(3)))
    wire.faults = 1
    assert torch.equal(cluster.start_round(cluster.new_node(), holder)[0].load(), state)
    assert wire.faults == 0
    wire.faults = 1000
    with pytest.raises(CheckpointError, match="do not match their checksum"):
        cluster.start_round(cluster.new_node(), holder)[0].load()


def test_a_waiting_node_allocates_the_memory_that_its_parts_then_take(cluster):
    def files(buffers):
        return {os.fstat(buffer.fd).st_ino for buffer in buffers if buffer.size > MIB}

    save(cluster.start_round(holder := cluster.new_node()), 1, state=(state := numbers(5)))
    cluster.start_round(holder, cluster.new_node())[0].load()  # It has saved nothing at this size.
    (new := cluster.new_node()).allocate_ahead([("127.0.0.1", 1, holder.inventory().result())]).result(60)
    (spare,) = new.node.spares.buffers
    assert os.fstat(spare.fd).st_blocks * 512 >= 5 * MIB
    ranks = cluster.start_round(new, holder)
    assert torch.equal(ranks[0].load(), state)
    held = wait_for(lambda: on_loop(new, lambda node: files(map(node.buffers.find, node.buffers.parts()))), "its part")
    assert held == files([spare])
    assert on_loop(new, lambda node: node.spares.buffers) == []


def frozen_weight(mib):
    return torch.nn.Parameter(numbers(mib).float(), requires_grad=False)


def test_a_frozen_file_goes_along_once(cluster, wire):
    ranks, weights = cluster.start_round(*(nodes := cluster.new_nodes(2))), [frozen_weight(4), frozen_weight(6)]
    shared = frozen_weight(8)
    for step in range(4):
        for session, weight in zip(ranks, weights, strict=True):
            session.save({"base": shared, "step": step}, step, {"base": weight, "step": step})
        wait_until_copied(nodes, step)
    assert round(wire.mib) == 4 + 6
    nodes[1].close()
    wire.sizes.clear()
    for session, weight in zip(cluster.start_round(nodes[0], new := cluster.new_node()), weights, strict=True):
        assert_same(session.load(), {"base": shared.data, "step": 3})
        assert_same(session.load_per_rank(), {"base": weight.data, "step": 3})
    wait_until_copied([nodes[0], new], 3)
    assert round(wire.mib) == 8 + 6 + 4


@pytest.mark.parametrize("is_frozen", [False, True])
def test_resharding_moves_only_what_a_rank_needs(cluster, wire, monkeypatch, is_frozen):
    monkeypatch.setattr(sharded, "BATCH", 2 * MIB)
    wholes, columns = [numbers(12, first).float() for first in (1, 2)], torch.rand(64, 48)
    for session in cluster.start_round(*(nodes := cluster.new_nodes(2))):
        with as_rank(session) as shard:
            weights = [torch.nn.Parameter(shard(whole), requires_grad=not is_frozen) for whole in wholes]
            session.save({"weights": weights, "columns": shard(columns, 1)}, 1)
    wait_until_copied(nodes, 1)
    wire.sizes.clear()
    session = cluster.start_round(nodes[0], cluster.new_node(), nodes[1])[1]
    with as_rank(session) as shard:
        into = {"weights": [shard(whole * 0) for whole in wholes], "columns": shard(columns * 0, 1)}
        session.load(into)
        assert_same([each.to_local() for each in into["weights"]], [whole.chunk(3)[1] for whole in wholes])
        assert_same(into["columns"].to_local(), columns.chunk(3, 1)[1].clone())
    assert 8 < wire.mib < 9
