"""Reaching a job's ports is not enough to read its checkpoints or to steer it."""

import asyncio
import base64
import contextlib
import json
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fsspec
import msgspec
import programs
import pytest
from members import TOKEN, Member
from servers import Etcd, unused_port
from torch.distributed import TCPStore

from flytekitplugins_elastic.checkpoint.format.location import BlobLocation
from flytekitplugins_elastic.config import Elastic, NodeRange, Timeouts
from flytekitplugins_elastic.engine import JoinSpec
from flytekitplugins_elastic.engine.cipher import Cipher, ForeignMessageError
from flytekitplugins_elastic.engine.planning import JobRequest, plan_job
from flytekitplugins_elastic.engine.protocol.messages import (
    Failure,
    NodeStatus,
    Outage,
    Phase,
    Report,
    Stage,
    View,
)
from flytekitplugins_elastic.engine.rendezvous import c10d_store
from flytekitplugins_elastic.engine.secret import SECRET, STORE_KEY, SecretFile, given_secret
from flytekitplugins_elastic.engine.worker import directories
from flytekitplugins_elastic.launcher import flags, job
from flytekitplugins_elastic.system.threads import LoopThread

OURS, THEIRS = "a" * 32, "b" * 32
TRACE = "a line of the user's traceback"
QUICK = Timeouts(last_call=300, close=0.5, keep_alive_interval=0.5)


def local(folder):
    return BlobLocation(lambda _: fsspec.filesystem("file"), str(folder))


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture
def join(request, tmp_path):
    """Nodes of one job of two. The first is where its endpoint is."""
    backend, members, loop = request.param, [], LoopThread("members")
    endpoint = request.getfixturevalue("etcd").endpoints[0] if backend == "etcd-v3" else f"127.0.0.1:{unused_port()}"
    base = JoinSpec(
        tmp_path.name,
        NodeRange(2, 2),
        "node",
        backend="c10d" if backend == "ledger" else backend,
        endpoint=endpoint,
        timeouts=QUICK,
        fails_over=backend in ("c10d", "ledger"),
        ledger=local(tmp_path / "hosts") if backend == "ledger" else None,
        secret=OURS,
    )

    def join(number, **changes):
        spec = replace(base, name=f"node-{number}", number=number, hosts_store=number == 0, **changes)
        members.append(Member(spec, loop))
        return members[-1]

    async def leave():
        await asyncio.gather(*(member.membership.leave() for member in members))

    yield join
    loop.submit(leave()).result()
    loop.close()


def on(*backends):
    return pytest.mark.parametrize("join", backends, indirect=True)


def assert_hidden(stored, *members):
    """`members` have just told each other all of these."""
    assert stored
    words = [TOKEN, TRACE, OURS, *(member.membership.node.id for member in members)]
    assert [word for word in words if any(word.encode() in each for each in stored)] == []


def fail(member, *others):
    member.post(Stage.FAILED, Failure("exception", "failed", 0, trace=TRACE))
    for each in others:
        each.wait_for(View, lambda view: view.cause and view.cause.trace == TRACE)


def test_a_message_opens_only_whole_with_its_key_and_topic_and_while_it_is_the_newest():
    sender, successor, reader = Cipher(OURS), Cipher(OURS), Cipher(OURS)
    old, new = sender.seal("view", b"old"), sender.seal("view", b"new")
    assert [reader.open_newest("view", each) for each in (old, new, new)] == [b"old", b"new", b"new"]
    assert reader.open_newest("view", successor.seal("view", b"next")) == b"next"
    fresh = sender.seal("view", b"fresh")
    changed = fresh[:-1] + bytes([fresh[-1] ^ 1])
    for sealed in (old, new, changed, b"", b"{}", sender.seal("report", b""), Cipher(THEIRS).seal("view", b"")):
        with pytest.raises(ForeignMessageError):
            reader.open_newest("view", sealed)
    assert reader.open_newest("view", fresh) == b"fresh"


@on("c10d")
def test_the_c10d_store_shows_nothing_and_takes_no_orders(join, monkeypatch):
    pushed, push = [], TCPStore.queue_push
    monkeypatch.setattr(TCPStore, "queue_push", lambda store, *item: (pushed.append(item), push(store, *item)))
    first, second = join(0), join(1)
    view = second.wait_for_a_round()
    assert [member.offer.checkpoints for member in view.members] == [TOKEN] * 2
    first.post(Stage.RUNNING)
    second.post(Stage.RUNNING)

    # Every queue gets an end of the job, a node's farewell, and all that has passed through any of them.
    stranger, earlier = TCPStore("127.0.0.1", first.membership.store_port), list(pushed)
    letter = c10d_store._Letter(Report(second.membership.node, NodeStatus(Stage.LEFT)), "mine")
    orders = [b"", b"goodbye", msgspec.json.encode(View(Phase.CLOSED)), msgspec.json.encode(letter)]
    for queue in {queue for queue, _ in earlier}:
        for data in [*orders, *(Cipher(THEIRS).seal(queue, each) for each in orders), *(data for _, data in earlier)]:
            push(stranger, queue, data)

    fail(second, first, second)
    for member in (first, second):
        phases = [each.phase for each in member.views]
        assert set(phases[phases.index(Phase.RUNNING) :]) == {Phase.RUNNING, Phase.STOPPING}
        assert member.views[-1].stop.kind == "failure"
    greeting = json.loads(stranger.get("flyte-elastic/host"))
    stored = [base64.b64decode(greeting["sealed_host"]), *(queue.encode() + data for queue, data in pushed)]
    assert_hidden(stored, first, second)


@on("etcd-v3")
def test_an_etcd_with_no_login_shows_nothing_and_takes_no_orders(join, etcd):
    first, second = join(0), join(1)
    first.wait_for_a_round()
    second.wait_for_a_round()
    prefix = f"/flyte-elastic/{first.membership.spec.job_id}/"
    etcd.ctl("put", f"{prefix}job/view", msgspec.json.encode(View(Phase.CLOSED)).decode())
    farewell = Report(second.membership.node, NodeStatus(Stage.LEFT))
    etcd.ctl("put", f"{prefix}nodes/stranger", msgspec.json.encode(farewell).decode())
    fail(second, first, second)
    assert not any(view.phase is Phase.CLOSED for view in first.views + second.views)
    assert first.views[-1].stop.kind == "failure"
    etcd.ctl("del", f"{prefix}nodes/stranger")
    pairs = json.loads(etcd.ctl("get", "--prefix", prefix, "-w", "json"))["kvs"]
    assert len(pairs) == 4
    assert_hidden([base64.b64decode(pair[part]) for pair in pairs for part in ("key", "value")], first, second)


@on("static", "ledger", "etcd-v3")
def test_a_node_with_another_secret_or_none_is_not_let_in_and_says_so(join):
    first = join(0)
    first.wait_for(View)
    strangers = join(1, secret=THEIRS), join(1, secret="")
    for stranger in strangers:
        assert "has another secret" in stranger.wait_for(Outage, lambda outage: outage.hopeless).why
        assert stranger.views == []
    second = join(1)
    ids = [member.node.id for member in first.wait_for_a_round().members]
    assert ids == [first.membership.node.id, second.membership.node.id]


@on("static", "c10d", "ledger", "etcd-v3")
def test_nodes_at_different_loopback_addresses_meet(join):
    _, second = (join(number, local_addr=f"127.0.0.{2 + number}") for number in range(2))
    assert [member.node.host for member in second.wait_for_a_round().members] == ["127.0.0.2", "127.0.0.3"]


@on("static", "etcd-v3")
def test_nodes_agree_on_a_secret_where_the_store_has_no_exclusive_write(join, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("a mounted bucket has no links")

    monkeypatch.setattr(os, "link", refuse)
    file = SecretFile(local(tmp_path / "secret"))
    second, first = join(1, secret=file), join(0, secret=file)
    second.wait_for_a_round()
    assert first.membership.secret == second.membership.secret == Path(file.path).read_text()


@on("ledger", "etcd-v3")
def test_a_node_that_cannot_read_the_secret_waits_for_it(join, tmp_path):
    file = SecretFile(local(tmp_path))
    Path(file.path).write_text("")
    first = join(0, secret=file)
    first.wait_for(Outage, lambda outage: f"{file.path}: the file is damaged" in outage.why)
    assert first.views == []
    os.remove(file.path)
    join(1, secret=file).wait_for_a_round()


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_nodes_that_start_together_get_one_secret_and_each_job_its_own(store, minio, tmp_path):
    found = set()
    for name in "abc":
        location = local(tmp_path / name)
        if store == "s3":
            location = BlobLocation(lambda _: minio.filesystem(), f"{minio.new_bucket()}/{name}")
        with ThreadPoolExecutor(8) as pool:
            (secret,) = set(pool.map(SecretFile(location).read_or_make, [True] * 8))
        found.add(secret)
    assert len(found) == 3
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()} == (
        {0o700} if store == "folder" else set()
    )


def test_a_given_secret_is_long_enough_and_loses_its_newline():
    assert given_secret({SECRET: f"{OURS}\n"}) == OURS
    with pytest.raises(ValueError, match="under 16 characters") as refusal:
        given_secret({SECRET: "hunter2"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("flyte", [1, pytest.param(2, marks=pytest.mark.long)])
def test_pods_get_a_secret_through_the_blob_store(new_job, flyte):
    script, job = new_job("1:2", rdzv={"last_call_timeout": 0, "close_timeout": 1})
    job.start(0)
    script.next_round()
    (file,) = script.folder.glob("raw/**/*.secret/secret")
    job.start(1, env={"FLYTE_ELASTIC_SHARED_FOLDER": str(script.folder / "not-shared")})
    job.pods[1].wait_for_line("has another secret")
    assert job.pods[1].wait() == 1
    assert script.finish().text == "hello from 1"
    assert file.read_text() not in job.logs()


def test_launchers_get_a_secret_through_a_shared_folder_and_train_at_their_own_addresses(tmp_path):
    source = """
        import os, torch.distributed as dist
        from flytekitplugins_elastic import checkpoint

        dist.init_process_group("gloo")
        if (saved := checkpoint.load()) is None:
            checkpoint.save("state", step=1)
            dist.barrier()
            raise SystemExit(1)
        print("resumed", saved, "with", os.environ["MASTER_ADDR"])
    """
    programs.write(tmp_path / "train.py", source, "")
    options = "--nnodes=2", "--rdzv-id=job", f"--master-port={unused_port()}", "--max-restarts=1"
    env = {"FLYTE_ELASTIC_SHARED_FOLDER": str(tmp_path / "shared")}
    with contextlib.ExitStack() as stack:
        owns = [(f"--node-rank={rank}", f"--local-addr=127.0.0.{2 + rank}") for rank in range(2)]
        commands = [("flyte-elastic", "run", *options, *own, "train.py") for own in owns]
        nodes = [stack.enter_context(programs.Program(*each, env=env, cwd=tmp_path)) for each in commands]
        outputs = [node.finish() for node in nodes]
    secret = (tmp_path / "shared/job.secret/secret").read_text()
    assert all("resumed state with 127.0.0.2" in each and secret not in each for each in outputs)


class TestDirectories:
    @pytest.fixture
    def open_store(self):
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.server.port)}
        return lambda key=OURS: directories.SealedStore(address | {STORE_KEY: key})

    def test_the_workers_store_shows_no_output_and_names_no_directory(self, open_store):
        open_store().set("output", TRACE.encode())
        assert_hidden([self.server.get("flyte-elastic/directories/output")])
        assert open_store().get("output") == TRACE.encode()
        self.server.set("flyte-elastic/directories/plain", '[[2, "home"]]')
        self.server.set("flyte-elastic/directories/moved", self.server.get("flyte-elastic/directories/output"))
        open_store(THEIRS).set("foreign", b'[[2, "home"]]')
        for key in ("plain", "moved", "foreign"):
            with pytest.raises(RuntimeError, match="Something outside the job has written"):
                open_store().get(key)

    @pytest.mark.parametrize("asked", [[["../private"], []], [[], ["../private"]]])
    def test_a_node_sends_nothing_from_outside_the_directory(self, open_store, tmp_path, asked):
        (tmp_path / "out").mkdir()
        (tmp_path / "private").write_text("private")
        with ThreadPoolExecutor(1) as pool:
            offering = pool.submit(directories._offer, tmp_path / "out", directories._StorePipe(open_store(), 1, 0), [])
            link = directories._StorePipe(open_store(), 0, 1)
            assert link.receive_json() == {}
            link.send_json(asked)
            with pytest.raises(ValueError, match="'../private', which is not one of the files"):
                offering.result()


class TestCommandsWithNoName:
    TRAIN = """
        import os, sys, time
        print("training on", os.environ["WORLD_SIZE"], "with", sys.argv[1:])
        while not os.path.exists("finish"):
            time.sleep(0.05)
    """

    def test_two_that_meet_on_one_port_do_not_merge(self, tmp_path):
        programs.write(tmp_path / "train.py", self.TRAIN, "")
        times = "last_call_timeout=0,close_timeout=1,keep_alive_interval=1"
        meeting = "--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{unused_port()}"
        command = "flyte-elastic", "run", *meeting, f"--rdzv-conf={times}", "--start-method=spawn", "train.py"
        with contextlib.ExitStack() as stack:
            first = stack.enter_context(programs.Program(*command, "--rate=1", cwd=tmp_path))
            first.read_until("training on 1")
            other = programs.run(*command, "--rate=2", cwd=tmp_path, status=1)
            (tmp_path / "finish").touch()
            assert "runs another command" in other and "training" not in other
            assert "round 2" not in first.finish() and "this job has no secret" in first.output

    def test_what_makes_a_command_another(self, tmp_path, monkeypatch):
        def spec(line):
            words = ["--nnodes=2", *line.split()]
            return job.job_of(flags.parse(words), words)[0]

        def command(line):
            return spec(line).join.command

        monkeypatch.chdir(tmp_path)
        for folder, source in (("one", "1"), ("copy", "1"), ("two", "2")):
            programs.write(tmp_path / folder / "train.py", source, "")
        same = "one/train.py --node_rank 0", "--node-rank=1 --nproc-per-node=2 copy/train.py --node_rank 1"
        assert len(set(map(command, same))) == 1
        others = "one/train.py", "two/train.py", "one/train.py --rank 1", "--checkpoint-path=steps one/train.py"
        assert len(set(map(command, others))) == len(others)
        assert {command(f"--rdzv-id=named {line}") for line in others} == {""}
        one, two = (spec(f"--checkpoint-path=steps {folder}/train.py").blob.claimant for folder in ("one", "two"))
        assert one != two

    def test_a_task_that_is_started_by_hand_has_a_command_too(self, monkeypatch):
        def command(*words):
            monkeypatch.setattr(sys, "argv", words)
            return plan_job(JobRequest("train", Elastic(2), (), fsspec.filesystem)).spec.join.command

        monkeypatch.setenv("PET_RDZV_ENDPOINT", "127.0.0.1:1")
        assert command("a/wf.py", "--rate=1") == command("b/wf.py", "--rate=1") != command("a/wf.py", "--rate=2")
        monkeypatch.setenv("PET_RDZV_ID", "named")
        assert command("wf.py") == ""
