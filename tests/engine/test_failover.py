"""No pod is special: the c10d store's host may die, and a partition leaves one side with the job."""

import contextlib
import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from members import Member
from programs import Program, write
from servers import Minio, unused_port, wait_for
from torch.distributed import TCPStore

from flytekitplugins_elastic.checkpoint.format.location import BlobLocation
from flytekitplugins_elastic.config import NodeRange, Timeouts
from flytekitplugins_elastic.engine import JoinSpec
from flytekitplugins_elastic.engine.protocol.election import Entry, Read
from flytekitplugins_elastic.engine.protocol.messages import Node, Outage, Stop
from flytekitplugins_elastic.engine.rendezvous.ledger import Ledger
from flytekitplugins_elastic.engine.rendezvous.stores import serve_store
from flytekitplugins_elastic.system.sockets import listen
from flytekitplugins_elastic.system.threads import LoopThread

ENDS_WHILE_ITS_STORE_ANSWERS = """
    import os, sys, time
    from flytekitplugins_elastic.config import Endpoint
    from flytekitplugins_elastic.engine.rendezvous.store_clients import open_client
    from flytekitplugins_elastic.system.threads import start_thread

    def read(store):
        try:
            store.queue_pop("views")
        except RuntimeError:
            pass

    class ShutsDownSlowly:
        def __del__(self, write=os.write, read=os.read, sleep=time.sleep):
            write(1, b"Python shuts down\\n")
            while not read(self.fd, 1):
                sleep(0.01)
            sleep(0.5)  # For a thread that is still there to take its answer.

    start_thread("c10d-views", read, open_client(Endpoint("127.0.0.1", int(sys.argv[1])), 60))
    sys.last = ShutsDownSlowly()
    sys.last.fd = os.open(sys.argv[2], os.O_RDONLY | os.O_CREAT)
"""


@pytest.mark.cold
def test_a_thread_that_is_left_in_a_call_to_the_store_does_not_abort_the_process(tmp_path):
    store, mark = serve_store(listen("127.0.0.1")), tmp_path / "answered"
    with Program(write(tmp_path / "end.py", ENDS_WHILE_ITS_STORE_ANSWERS, ""), str(store.port), str(mark)) as program:
        program.read_until("Python shuts down")
        store.queue_push("views", "late")
        mark.write_text("yes")
        program.finish()


def others(pods, *gone):
    return [number for number in pods if number not in gone]


def test_a_busy_node_hears_that_the_stores_host_was_evicted(tmp_path, monkeypatch):
    def slowly(store, queue, pop=TCPStore.queue_pop):
        """The busy node is late to fetch each view, and late to pass it on."""
        time.sleep(pause := 0.2 * (queue.startswith("views/") and queue != host.membership._link._mailbox))
        data = pop(store, queue)
        time.sleep(pause)
        return data

    def join(name):
        return Member(JoinSpec(tmp_path.name, NodeRange(2, 2), name, hosts_store=name == "host", **job), loop)

    job = {"endpoint": f"127.0.0.1:{unused_port()}", "timeouts": Timeouts(heartbeat=60)}
    with contextlib.closing(LoopThread("members")) as loop:
        host = join("host")
        monkeypatch.setattr(TCPStore, "queue_pop", slowly)
        (busy := join("busy")).wait_for_a_round()
        busy.news.clear()
        loop.submit(host.membership.announce_eviction()).result()
        loop.submit(host.membership.leave()).result()
        busy.wait_for(Outage)
        loop.submit(busy.membership.leave()).result()
    assert [view.stop for view in busy.views[-1:]] == [Stop("evicted", ("host",))]


def test_the_job_outlives_one_host_after_another(new_job):
    script, job = new_job("1:3", max_restarts=1)
    job.start(resolvable=False)
    script.next_round()
    script.order(1, "raise")
    before = script.next_round()

    silent = job.pods[host := script.host]
    silent.signal_all(signal.SIGSTOP)
    assert script.next_round().pods == others([0, 1, 2], host)
    silent.signal_all(signal.SIGCONT)
    assert script.next_round().pods == [0, 1, 2]
    assert script.host != host

    job.pods[killed := script.host].kill()
    assert script.next_round().pods == others([0, 1, 2], killed)
    job.pods[evicted := script.host].terminate()
    assert script.next_round().pods == others([0, 1, 2], killed, evicted)
    assert job.pods[evicted].wait() == 143

    job.start(killed, evicted)  # They find the host by the ledger, whatever their endpoint says.
    assert script.next_round().pods == [0, 1, 2]
    assert (script.round.restarts, script.round.resumed_at > before.resumed_at + 6) == (1, True)
    job.pods[killed].wait_for_line("round 7 starts")

    # Now rank 0's pod dies between training and storing the outputs.
    (script.folder / "hold-output").touch()
    script.order(0, "finish")
    script.wait_for_events("storing")
    job.pods[0].kill()
    assert (script.next_round().pods, script.round.restarts, job.stored_files) == ([1, 2], 1, [])
    (script.folder / "hold-output").unlink()
    assert script.finish().text == "hello from 2"
    assert job.stored_files == ["outputs.pb"]


def test_a_partition_leaves_the_job_with_one_side(new_job, network, tmp_path):
    with Minio(tmp_path, network.address) as minio:
        bucket, s3 = minio.new_bucket(), minio.client()
        paths = {"rawOutputDataPrefix": f"{bucket}/raw", "checkpointOutputPrefix": f"{bucket}/checkpoints"}
        env = minio.flyte_env | {"FLYTE_ELASTIC_UPLOAD_INTERVAL": "0.5"}
        script, job = new_job("1:2", paths=paths, env=env, rdzv={"read_timeout": 3})

        def ledger():
            name = bucket.removeprefix("s3://")
            keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=name, Prefix="raw/")["Contents"]]
            return [json.load(s3.get_object(Bucket=name, Key=key)["Body"]) for key in keys if ".hosts/" in key]

        job.start()
        script.next_round()
        host = ledger()[0]["host"]["number"]
        names = [f"job-worker-{number}" for number in (host, 1 - host)]

        # Both sides have the minimum and the blob store, so the host keeps the job.
        network.set_path(names[0], names[1:], up=False)
        assert script.next_round().pods == [host]
        wait_for(lambda: len(ledger()) >= 5, "two bids and their answers")
        assert {entry["term"] for entry in ledger()} == {0}
        network.set_path(names[0], names[1:], up=True)
        assert script.next_round().pods == [0, 1]

        # Without the blob store it gives the job up, and starts no round of its own.
        network.set_path(names[0], [names[1], "servers"], up=False)
        assert script.next_round().pods == [1 - host]
        job.pods[host].wait_for_line("this node gives the store up")
        network.set_path(names[0], [names[1], "servers"], up=True)
        assert script.next_round().pods == [0, 1]
        assert (script.finish().text, script.round.restarts) == ("hello from 2", 0)
        assert len(script.events("storing")) == 1


@pytest.mark.parametrize("backend", ["etcd-v3"], indirect=True)
def test_a_broken_link_excludes_one_pod_and_a_leader_without_peers_steps_down(new_job, network, backend):
    script, job = new_job("2:3", max_restarts=1)
    job.start(0)
    job.pods[0].wait_for_line("1 of at least 2 nodes are ready")  # So it leads.
    job.start(1, 2)
    script.next_round()

    script.order(0, "idle")
    script.wait_for_events("idle", 3)
    network.set_path("job-worker-1", ["job-worker-2"], up=False)
    started = len(script.events("started"))
    script.order(0, "raise")
    assert script.next_round().pods == [0, 1]
    assert len(script.events("started")) == started + 2, "no worker may start across the link"
    job.pods[0].wait_for_line("job-worker-2 is excluded: the link between job-worker-2 and job-worker-1 is down")
    network.set_path("job-worker-1", ["job-worker-2"], up=True)
    assert script.next_round().pods == [0, 1, 2]

    network.set_path("job-worker-0", ["job-worker-1", "job-worker-2"], up=False)
    assert script.next_round().pods == [1, 2]
    assert script.finish().text == "hello from 2"
    assert [pod.wait() for pod in job.all_pods] == [0, 0, 0]


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_one_of_many_gets_an_entry_of_the_ledger(store, minio, tmp_path):
    if store == "s3":
        location = BlobLocation(lambda _: minio.filesystem(), f"{minio.new_bucket()}/hosts")
    else:
        location = BlobLocation(lambda _: fsspec.filesystem("file"), str(tmp_path / "hosts"))
    assert Ledger(location).read(Read(None)) is None
    with ThreadPoolExecutor(8) as pool:
        for index in range(12):
            requests = [Read(None, Entry(index, index, Node(str(number), "node"))) for number in range(8)]
            (winner,) = set(pool.map(Ledger(location).read, requests))
            assert (winner.index, Ledger(location).read(Read(None))) == (index, winner)


BY_HAND = """
    @task(task_config=Elastic("1:3", rdzv_configs={"is_host": os.environ["IS_HOST"], "last_call_timeout": 300}))
    def train() -> None:
        print(f"training on {os.environ['WORLD_SIZE']} nodes")
        time.sleep(1000)

    if __name__ == "__main__":
        train()
"""


@pytest.fixture
def start_agent(tmp_path):
    script, endpoint = write(tmp_path / "wf.py", BY_HAND), f"127.0.0.1:{unused_port()}"
    with contextlib.ExitStack() as agents:
        yield lambda is_host=False, **env: agents.enter_context(
            Program(script, env={"PET_RDZV_ENDPOINT": endpoint, "IS_HOST": str(is_host), **env})
        )


def round_of(size, *agents):
    """Waits until they are in a round of this size, and gives its number."""
    lines = [agent.read_until(f"starts: {size} worker") for agent in agents]
    (number,) = {re.search(r"round (\d+)", line)[1] for line in lines}
    return int(number)


def test_without_a_blob_store_a_majority_stands_in_for_the_endpoint(start_agent):
    first, second, third = start_agent(is_host=True), start_agent(), start_agent()
    assert round_of(3, first, second, third) == 1
    first.process.kill()
    assert round_of(2, second, third) == 2
    first = start_agent(is_host=True)
    assert round_of(3, first, second, third) >= 3

    second.process.kill()
    last = round_of(2, first, third)
    first.process.kill()  # One of two is no majority.
    third.read_until("waiting: cannot reach the store at")
    assert f"round {last + 1} starts" not in third.output


def test_agents_by_hand_find_each_other_through_a_shared_folder(start_agent, tmp_path):
    shared = {"FLYTE_ELASTIC_SHARED_FOLDER": str(tmp_path / "shared"), "PET_NNODES": "1:2"}
    first, second = start_agent(is_host=True, **shared), start_agent(**shared)
    assert round_of(2, first, second) == 1
    first.process.kill()
    assert round_of(1, second) == 2
    assert round_of(2, start_agent(**shared), second) == 3
