"""What only one node holds outlives that node. A large `per_rank` takes the same path as a shard."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from checkpoint_servers import (
    Cluster,
    checkpoint_memory,
    frozen,
    in_folder,
    loaded_per_rank,
    loaded_steps,
    save,
    together,
    wait_until_copied,
)
from servers import wait_for

from flytekitplugins_elastic.checkpoint.client.session import Session
from flytekitplugins_elastic.checkpoint.format.location import BlobLocation
from flytekitplugins_elastic.checkpoint.format.messages import Reserve, Reserved, Step, Version
from flytekitplugins_elastic.checkpoint.server import backpressure
from flytekitplugins_elastic.checkpoint.server.backpressure import Backpressure
from flytekitplugins_elastic.checkpoint.server.memory import buffer
from flytekitplugins_elastic.checkpoint.server.memory.room import CHEAP_PART
from flytekitplugins_elastic.checkpoint.server.steps import copier, copy_director
from flytekitplugins_elastic.system.threads import in_thread

LARGE = 2 * CHEAP_PART


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


def assert_resumes(ranks, step):
    assert loaded_steps(ranks) == [step] * len(ranks)
    assert loaded_per_rank(ranks) == [f"{step} of rank {rank}" for rank in range(len(ranks))]


@contextlib.contextmanager
def without_background_copies(first):
    """As if the network were too slow for any."""
    copies = wait_for(lambda: first.node.round._tasks.get("copies"), "the round's opening")
    first._loop.call(copies.cancel)
    wait_for(copies.done, "the end of the copies")
    yield


@pytest.mark.parametrize("lost", range(3))
def test_a_killed_node_costs_no_copied_step_and_no_visit_to_the_blob_store(tmp_path, lost):
    visits, folder = [], in_folder(tmp_path)

    class Watched:
        def __getattr__(self, name):
            visits.append(name)
            return getattr(folder.filesystem(""), name)

    with Cluster(BlobLocation(lambda _: Watched(), folder.folder)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(3)))
        save(ranks, 5, per_rank=20 << 20)
        wait_until_copied(nodes, 5)
        wait_for(lambda: "pipe_file" in visits, "the link to the attempt before")
        nodes.pop(lost).close()
        visits.clear()
        assert_resumes(cluster.start_round(*nodes, cluster.new_node()), 5)
        assert "cat_file" not in visits


def test_a_resumed_step_is_copied_again_so_that_nodes_can_die_in_turn(cluster):
    nodes = cluster.new_nodes(3)
    save(cluster.start_round(*nodes), 5, per_rank=LARGE)
    for _ in range(4):
        wait_until_copied(nodes, 5)
        nodes.pop(0).close()
        nodes.append(cluster.new_node())
        assert_resumes(cluster.start_round(*nodes), 5)


def test_a_worker_failure_resumes_from_the_last_step_and_a_kill_from_the_copied_one(cluster):
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
    save(ranks, 1, per_rank=LARGE)
    wait_until_copied(nodes, 1)
    with without_background_copies(nodes[0]):
        for step in range(2, 9):
            save(ranks, step, per_rank=LARGE)
    nodes[1].close()
    assert_resumes(ranks := cluster.start_round(nodes[0], new := cluster.new_node()), 1)
    with without_background_copies(nodes[0]):
        for step in range(2, 9):
            save(ranks, step, per_rank=LARGE)
        save(ranks[:1], 9, per_rank=LARGE)
    assert_resumes(cluster.start_round(nodes[0], new), 8)


@pytest.mark.parametrize("leaving", [[0], [2], [0, 1], [1, 0], [2, 0]])
def test_evicted_nodes_hand_the_last_step_over(cluster, leaving):
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(3)))
    with without_background_copies(nodes[0]):
        save(ranks, 7, per_rank=LARGE)
    for index in leaving:
        nodes[index].hand_over().result()
    for index in leaving:
        nodes[index].close()
        nodes[index] = cluster.new_node()
    assert_resumes(cluster.start_round(*nodes), 7)


def test_an_evicted_node_holds_its_saves_back_so_that_the_job_cannot_outrun_it(cluster):
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
    save(ranks, 1, per_rank=True)
    nodes[1].hand_over().result()
    order = []

    def release():
        wait_for(lambda: nodes[1].node.round.complete.version.step == 2, "the commit")
        order.append("released")
        nodes[1].let_saves_return()

    together(lambda act: act(), [lambda: (save(ranks, 2, per_rank=True), order.append("saved")), release])
    assert order == ["released", "saved"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_job_whose_nodes_are_all_evicted_stores_its_last_step(tmp_path, caplog, order):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        with without_background_copies(nodes[0]):
            save(ranks, 7, per_rank=LARGE)
        for index in order:
            nodes[index].hand_over().result()
        cluster.end_workers()
        for index in order:
            nodes[index].flush().result()
            nodes[index].close()
        assert f"the newest stored step is 7, at {tmp_path}/step-" in caplog.text
        assert_resumes(cluster.start_round(*cluster.new_nodes(2)), 7)


def test_the_only_holder_uploads_before_it_leaves(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        save(cluster.start_round(holder := cluster.new_node()), 3)
        holder.hand_over().result()
        holder.close()
        assert loaded_steps(cluster.start_round(cluster.new_node())) == [3]


def test_a_holder_uploads_though_an_earlier_node_has_moved_on_without_its_step(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for step in (1, 2):
            save(ranks, step)
        save(ranks[1:], 3)
        cluster.start_round(nodes[0])
        nodes[1].flush().result()
    with Cluster(in_folder(tmp_path)) as cluster:
        assert cluster.start_round(cluster.new_node())[0].steps() == [2, 3]


def test_a_peer_that_stalls_gets_a_warning_and_then_its_copy(cluster, caplog, monkeypatch):
    monkeypatch.setattr(copy_director, "SHORT_TIMEOUT", 1.5)
    monkeypatch.setattr(copy_director, "QUIET_TROUBLE", -1)
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
    for step in (1, 2):
        save(ranks, step, per_rank=LARGE)
    wait_until_copied(nodes, 2)
    save(ranks[1:], 3, per_rank=LARGE)
    with frozen(nodes[1]):
        save(ranks[:1], 3, per_rank=LARGE)
        wait_for(lambda: "cannot copy shards and per_rank to a second node" in caplog.text, "the warning")
    wait_until_copied(nodes, 3)
    wait_for(lambda: "are being copied again" in caplog.text, "the end of the trouble")
    assert caplog.text.count("cannot copy") == 1


@pytest.mark.parametrize("extra_buffers", [0, 1])
def test_saves_that_outrun_copies_and_uploads_stop_neither_and_take_four_shares(tmp_path, monkeypatch, extra_buffers):
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_INTERVAL", "0.01")
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_MIB_PER_SECOND", "50")
    monkeypatch.setattr(copy_director, "STALL_SHARE", 0.5)
    before, share, peak, stored = checkpoint_memory(), 4 << 20, 0, set()
    with Cluster(in_folder(tmp_path), extra_buffers=extra_buffers) as cluster:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        for step in itertools.count():
            save(ranks, step, per_rank=share)
            peak = max(peak, checkpoint_memory() - before)
            stored.add(nodes[0].node.stored)
            if len(stored) > 4:
                break
        wait_until_copied(nodes, step)
    assert 3 < peak / 2 / share < 4.3 + extra_buffers


def test_a_save_waits_for_a_slow_copy_for_as_long_as_that_takes(cluster, caplog, monkeypatch):
    may_end, send = threading.Event(), copier.send_own_parts

    async def send_slowly(*args):
        await in_thread("link", may_end.wait, 60)
        await send(*args)

    ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
    save(ranks, 1, per_rank=LARGE)
    wait_until_copied(nodes, 1)
    monkeypatch.setattr(copier, "send_own_parts", send_slowly)
    monkeypatch.setattr(copy_director, "NOTABLE_STALL", 0)
    save(ranks, 2, per_rank=LARGE)
    with ThreadPoolExecutor() as pool, caplog.at_level("INFO", "flytekitplugins_elastic"):
        with mock.patch.object(backpressure, "RANKS_PATIENCE", 0.05):
            wait_for(lambda: nodes[0].node.backpressure._copies, "the first node's part in the copy")
            saving = pool.submit(save, ranks, 3, LARGE)
            wait_for(lambda: caplog.text.count("step 3 waits for the copy") > 2, "the wait")
        assert not saving.done()
        may_end.set()
        saving.result()
    wait_until_copied(nodes, 3)
    assert "saves come faster than shards can be copied" in caplog.text


def test_a_node_that_has_no_memory_for_a_fourth_share_says_so_and_keeps_the_copied_step(cluster, caplog, monkeypatch):
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
    save(ranks, 1, per_rank=LARGE)
    wait_until_copied(nodes, 1)
    with without_background_copies(nodes[0]):
        save(ranks, 2, per_rank=LARGE)
        monkeypatch.setattr(buffer, "free_memory", lambda: 0)
        for step in (3, 4):
            save(ranks, step, per_rank=LARGE)
    monkeypatch.undo()
    assert caplog.text.count("saves write over earlier steps") == len(nodes)
    nodes[1].close()
    assert_resumes(cluster.start_round(nodes[0], cluster.new_node()), 1)


def begin_saving(session, step):
    """As far as a worker has come if it dies while it copies its part."""
    client = session.client
    key = Step(Version(client.round, 0, step), client.world_size, ("state", "rank")).key("rank", client.rank)
    with client.conversation() as server:
        server.ask(Reserve(key, LARGE), Reserved)
        os.pwrite(server.fds[0], b"torn" * 100, 0)


@pytest.mark.parametrize("dying", [0, 3])
def test_a_worker_that_dies_in_a_save_loses_that_save_alone_though_the_others_go_on(dying):
    def go_on(session):
        with contextlib.suppress(OSError, RuntimeError):
            begin_saving(session, 6)

    with Cluster(workers=2) as cluster, ThreadPoolExecutor() as pool:
        ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
        save(ranks, 1, per_rank=LARGE)
        wait_until_copied(nodes, 1)
        with without_background_copies(nodes[0]):
            for step in (2, 3, 4):
                save(ranks, step, per_rank=LARGE)
            begin_saving(ranks[dying], 5)
            save(others := ranks[:dying] + ranks[dying + 1 :], 5, per_rank=LARGE)
            with mock.patch.object(Backpressure, "wait", autospec=True, side_effect=Backpressure.wait) as wait:
                going = [pool.submit(go_on, session) for session in others]
                wait_for(lambda: wait.call_count >= len(others), "the next save's wait for room")
        for node in nodes:
            node.inventory().result()
        assert [each.result() for each in going] == [None] * len(others)
        assert_resumes(cluster.start_round(*nodes), 4)


def test_a_save_that_one_rank_drops_does_not_hold_up_the_next(cluster, caplog):
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(2)))
    save(ranks, 1, per_rank=LARGE)
    wait_until_copied(nodes, 1)
    save(ranks[:1], 2, per_rank=LARGE)
    begin_saving(dropped := Session(ranks[1].client.another()), 2)
    with dropped.client.conversation() as server:
        server.close()
    together(lambda rank: save([rank], 3, per_rank=LARGE), ranks)
    wait_until_copied(nodes, 3)
    assert "for room" not in caplog.text


@pytest.mark.parametrize("second_loss", range(3))
def test_after_a_change_of_size_the_resumed_step_outlives_a_second_loss(cluster, second_loss):
    save(cluster.start_round(*(nodes := cluster.new_nodes(4))), 35, per_rank=LARGE)
    wait_until_copied(nodes, 35)
    nodes.pop(1).close()
    assert loaded_steps(cluster.start_round(*nodes)) == [35] * 3
    wait_until_copied(nodes, 35)
    nodes.pop(second_loss).close()
    assert_resumes(cluster.start_round(*nodes, *cluster.new_nodes(2)), 35)


def test_a_job_that_shrinks_and_grows_back_before_it_saves_keeps_its_step(cluster):
    ranks = cluster.start_round(*(nodes := cluster.new_nodes(3)))
    save(ranks, 35, per_rank=True)
    wait_until_copied(nodes, 35)
    with without_background_copies(nodes[0]):
        save(ranks, 36, per_rank=True)
    nodes.pop().close()
    assert loaded_steps(cluster.start_round(*nodes)) == [35] * 2
    assert_resumes(cluster.start_round(*nodes, cluster.new_node()), 35)


@pytest.mark.parametrize("per_rank", [False, LARGE])
def test_the_first_step_is_uploaded_at_once_and_so_is_the_first_after_step_0(tmp_path, monkeypatch, per_rank):
    monkeypatch.setenv("FLYTE_ELASTIC_UPLOAD_INTERVAL", "1000")
    stored = []
    with Cluster(in_folder(tmp_path)) as cluster:
        first = cluster.new_node(lambda kind, step, *_: kind == "stored" and stored.append(step))
        ranks = cluster.start_round(first, cluster.new_node())
        for step in (0, 1):
            save(ranks, step, per_rank)
            wait_for(lambda: step in stored, f"the upload of step {step}")  # noqa: B023
        for step in (2, 3):
            save(ranks, step, per_rank)
        first.flush().result()
    assert stored == [0, 1, 3]


def test_commits_that_are_queued_when_a_round_ends_are_counted_and_later_ones_are_not(cluster):
    (rank,) = cluster.start_round(node := cluster.new_node())
    rank.save({"step": 0}, 0)  # A worker's first save asks the server what came before.
    with frozen(node):
        for step in range(1, 50):
            rank.save({"step": step}, step)
        offered = node.inventory()
    offered.result()
    for step in range(50, 55):
        with contextlib.suppress(OSError, RuntimeError):
            rank.save({"step": step}, step)
    assert loaded_steps(cluster.start_round(node)) == [49]
