"""Node memory and peers."""

import asyncio
import contextlib
import os
import socket
import threading

import pytest
import torch
from checkpoint_servers import Cluster, in_folder, loaded_steps, on_loop, save, wait_until_copied

from flytekitplugins_elastic.checkpoint.format.messages import (
    SMALL_PART,
    Key,
    ListFiles,
    Reserve,
    Reserved,
    Step,
    Version,
)
from flytekitplugins_elastic.checkpoint.server.memory.buffer import Buffer
from flytekitplugins_elastic.checkpoint.server.peers.link import Link


@pytest.fixture
def cluster():
    with Cluster(workers=2) as cluster:
        yield cluster


def state_buffers(node):
    pool = node.node.buffers
    return set(pool.living()) - {pool.find(key).id for key in pool.parts() if key.kind == "values"}


@pytest.mark.parametrize("size", [1, SMALL_PART])
def test_a_node_holds_replicated_state_once_in_two_reused_buffers(cluster, size):
    ranks = cluster.start_round(node := cluster.new_node())
    for step in range(2):
        save(ranks, step, state=bytes(size))
    buffers = state_buffers(node)
    for step in range(2, 9):
        save(ranks, step, state=bytes(size))
    assert state_buffers(node) == buffers
    assert len(buffers) == 2


def test_a_slow_reader_costs_one_more_buffer_and_keeps_its_step(cluster):
    ranks = cluster.start_round(node := cluster.new_node())
    save(ranks, 0)
    (key,) = (key for key in node.node.buffers.parts() if key.kind == "state")
    reading = contextlib.ExitStack()
    held = on_loop(node, lambda node: reading.enter_context(node.buffers.holding(key)))
    for step in range(1, 9):
        save(ranks, step)
    assert (held.key, len(state_buffers(node))) == (key, 3)
    on_loop(node, lambda _: reading.close())


def test_a_save_that_is_cut_short_leaves_the_previous_step(cluster):
    ranks = cluster.start_round(node := cluster.new_node())
    for step in (1, 2):
        save(ranks, step)
    with contextlib.suppress(KeyboardInterrupt), ranks[0].client.conversation() as server:
        server.ask(Reserve(Key(Step(Version(1, 0, 3), 2, ("state",)), "state"), 4096), Reserved)
        with open(server.fds[0], "wb", closefd=False) as memory:
            memory.write(b"torn" * 100)
        raise KeyboardInterrupt
    assert loaded_steps(cluster.start_round(node)) == [2, 2]


class Stall(threading.Event):
    """A listener that holds the server up, from its first commit on."""

    def saved(self, *_):
        assert self.wait(60)


@pytest.mark.parametrize("ending", ["restart", "flush"])
def test_saves_do_not_wait_for_a_busy_server_and_outlive_their_worker(tmp_path, ending):
    with Cluster(in_folder(tmp_path)) as cluster:
        (rank,) = cluster.start_round(node := cluster.new_node((stall := Stall()).saved))
        for step in range(50):
            rank.save({"step": step}, step, None)
        cluster.end_workers()
        stall.set()
        if ending == "flush":
            node.flush().result()
            node = cluster.new_node()
        assert loaded_steps(cluster.start_round(node)) == [49]


def test_states_around_the_size_that_is_sent_come_back_whole(cluster):
    ranks = cluster.start_round(cluster.new_node())
    for step, size in enumerate(range(SMALL_PART - 512, SMALL_PART, 8)):
        save(ranks, step, state=(state := os.urandom(size)))
        assert ranks[1].load(None) == state


def test_a_save_in_the_middle_of_a_save_does_not_tear_it(cluster):
    ranks = cluster.start_round(node := cluster.new_node())
    for _ in range(4):
        save(ranks, 0)

    class Interruption(torch.overrides.TorchFunctionMode):
        """As by a signal handler, after the first copy."""

        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function is torch.Tensor.copy_ and args[1] is last and ranks[0].steps() == [0]:
                save(ranks[:1], 1, state=torch.zeros(99))
            return function(*args, **kwargs or {})

    first, last = torch.ones(3), torch.ones(3)
    with Interruption():
        save(ranks, 2, state=[first, last])
    assert 1 in {key.step.version.step for key in node.node.buffers.parts()}
    assert torch.cat(ranks[0].load(None)).tolist() == [1] * 6


def test_a_new_and_empty_rank_0_gets_the_newest_step(cluster):
    behind, ahead = cluster.new_node(), cluster.new_node()
    ranks = cluster.start_round(behind, ahead)
    save(ranks, 0)
    save(ranks, 1)
    save(ranks[2:], 2, state={"step": 2, "weights": torch.arange(3_000_000)})
    ranks = cluster.start_round(cluster.new_node(), behind, ahead)
    assert loaded_steps(ranks) == [2] * 6
    assert torch.equal(ranks[0].load(None)["weights"], torch.arange(3_000_000))


def test_a_step_is_complete_only_with_every_ranks_own_state(cluster):
    ranks = cluster.start_round(node := cluster.new_node())
    save(ranks, 1, per_rank=True)
    for step in range(2, 7):
        save(ranks[:1], step, per_rank=True)
    ranks = cluster.start_round(node)
    assert [rank.load_per_rank() for rank in ranks] == ["1 of rank 0", "1 of rank 1"]
    assert loaded_steps(ranks) == [1, 1]


def test_per_rank_state_outlives_its_node_but_not_its_world_size(cluster):
    first, lost, last = (cluster.new_node() for _ in range(3))
    save(cluster.start_round(first, lost, last), 5, per_rank=True)
    wait_until_copied((first, lost, last), 5)
    lost.close()
    ranks = cluster.start_round(first, last, cluster.new_node())
    assert [rank.load_per_rank() for rank in ranks] == [f"5 of rank {rank}" for rank in range(6)]
    ranks = cluster.start_round(first)
    assert (loaded_steps(ranks), ranks[0].load_per_rank()) == ([5, 5], None)


async def list_files(port, token):
    with await Link.open("127.0.0.1", port, token, 30) as link:
        return await link.ask(ListFiles(), dict)


def test_only_members_are_answered(cluster):
    cluster.start_round(node := cluster.new_node())
    port, token, *_ = node.inventory().result()
    assert asyncio.run(list_files(port, token)) == {}
    with pytest.raises(ConnectionError):
        asyncio.run(list_files(port, "0" * 32))


def test_bytes_that_change_on_the_way_are_noticed():
    async def send_and_receive():
        await Link(sender).send_contents(source.fd, 100)
        wire_out.sendall(b"\x01" + wire_in.recv(116)[1:])
        await Link(receiver).receive_contents(target.fd, 100)

    (sender, wire_in), (wire_out, receiver) = socket.socketpair(), socket.socketpair()
    source, target = Buffer().resize(100), Buffer().resize(100)
    with sender, wire_in, wire_out, receiver, pytest.raises(ConnectionError, match="checksum"):
        asyncio.run(send_and_receive())


def test_a_round_says_which_tier_it_resumed_from(tmp_path):
    def tier_after(*nodes):
        news.clear()
        assert set(loaded_steps(cluster.start_round(*nodes))) == {1}
        (tier,) = {tier for kind, _, _, tier in news if kind == "resumed"}
        return tier

    news = []
    with Cluster(in_folder(tmp_path)) as cluster:
        first, second, third = (cluster.new_node(lambda *each: news.append(each)) for _ in range(3))
        save(ranks := cluster.start_round(first), 1)
        ranks[0].persist(None)
        assert [tier_after(first), tier_after(first, second), tier_after(third)] == ["memory", "peers", "blob"]
