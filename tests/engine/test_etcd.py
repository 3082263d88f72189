"""What only the etcd backend does. The fault table runs on it too, in test_faults.py."""

import contextlib
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import programs
import psutil
import pytest
from flytekit import task
from kube import self_signed
from scripted import ScriptedJob
from servers import Etcd, require, unused_port, wait_for
from specs import serialize
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousConnectionError

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.config import NodeRange
from flytekitplugins_elastic.engine import JoinSpec
from flytekitplugins_elastic.engine.rendezvous.handler import Rendezvous


@pytest.fixture
def etcd(tmp_path, network):
    with Etcd(tmp_path, 3, network.address) as cluster:
        yield cluster


def script_on(etcd, folder, network, nnodes, **options):
    return ScriptedJob(folder, network, {"rdzv_backend": "etcd-v3", "rdzv_endpoint": etcd.endpoints}, nnodes, **options)


def keys(etcd):
    return etcd.ctl("get", "--prefix", "", "--keys-only").split()


def test_neither_etcds_troubles_nor_the_loss_of_worker_0_stop_the_job(etcd, tmp_path, network):
    script = script_on(etcd, tmp_path / "job", network, "1:2")
    with script.job as job:
        job.start()
        first = script.next_round()

        def recover():
            etcd.wait_until_healthy()
            wait_for(lambda: len(keys(etcd)) == 4, "the leader, the view and both reports")

        members = json.loads(etcd.ctl("endpoint", "status", "-w", "json"))
        (leader,) = (i for i, m in enumerate(members) if m["Status"]["leader"] == m["Status"]["header"]["member_id"])
        etcd.members[leader].kill()
        etcd.members[leader].start()
        recover()

        # Frozen, so that every lease runs out too.
        for member in etcd.members:
            member.process.send_signal(signal.SIGSTOP)
        with pytest.raises(AssertionError, match="timed out"):
            wait_for(lambda: len(script.events("up")) > 2, "a restart", timeout=20)
        for member in etcd.members:
            member.process.send_signal(signal.SIGCONT)
        recover()

        job.pods[0].kill()
        assert script.next_round().pods == [1]
        assert (script.round.restarts, script.round.resumed_at > first.resumed_at + 20) == (0, True)
        assert script.finish().text == "hello from 1"
        assert re.findall(r"round (\d+) starts", job.pods[1].output) == ["1", "2"]
    wait_for(lambda: not keys(etcd), "the keys to go")


@pytest.mark.long
def test_jobs_and_attempts_share_etcd_and_leave_no_keys_even_when_killed(etcd, tmp_path, network):
    # The first two differ only in their output prefix, as two attempts do.
    scripts = [
        script_on(etcd, tmp_path / folder, network, "1:2", name=name, rdzv={"last_call_timeout": 0})
        for folder, name in (("attempt-0", "job"), ("attempt-1", "job"), ("other", "other"))
    ]
    with contextlib.ExitStack() as jobs:
        for number, script in enumerate(scripts):
            jobs.enter_context(script.job).start(number)
        assert [script.next_round().pods for script in scripts] == [[0], [1], [2]]
        assert len({key.split("/")[2] for key in keys(etcd)}) == 3
    wait_for(lambda: not keys(etcd), "the leases to run out")


@pytest.mark.long
def test_plain_torchrun_trains_and_recovers(tmp_path):
    source = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        if dist.get_rank() == 1 and not os.path.exists("failed"):
            open("failed", "w").close()
            os._exit(1)
        dist.barrier()
        print("trained on", dist.get_world_size())
    """
    script = programs.write(tmp_path / "train.py", source, "")
    with Etcd(tmp_path) as etcd, contextlib.ExitStack() as stack:
        options = ("--nnodes=2", "--max-restarts=2", "--rdzv-backend=etcd-v3", f"--rdzv-endpoint={etcd.endpoints[0]}")
        agents = [stack.enter_context(programs.Program("torchrun", *options, script, cwd=tmp_path)) for _ in range(2)]
        assert all("trained on 2" in agent.finish() for agent in agents)
        assert (tmp_path / "failed").exists()
        assert not keys(etcd)


def test_a_restarted_torchrun_waits_for_its_peer_to_leave_the_closed_run(tmp_path, capsys):
    with Etcd(tmp_path) as etcd, ThreadPoolExecutor() as pool:
        spec = JoinSpec("job", NodeRange(2, 2), "node", backend="etcd-v3", endpoint=etcd.endpoints[0])

        def ranks_of(*nodes):
            return sorted(pool.map(lambda node: node.next_rendezvous().rank, nodes))

        peer = Rendezvous(spec)
        wait_for(lambda: any(key.endswith("view") for key in keys(etcd)), "the peer to lead")
        failed = Rendezvous(spec)
        assert ranks_of(peer, failed) == [0, 1]
        failed.shutdown()
        restarted = Rendezvous(spec)
        waiting = pool.submit(restarted.next_rendezvous)
        wait_for(lambda: "an earlier run of 'job' is over" in capsys.readouterr().err, "it to say why it waits")
        with pytest.raises(RendezvousClosedError, match="torchrun has ended on another of its nodes"):
            peer.next_rendezvous()
        peer.shutdown()
        peer = Rendezvous(spec)
        assert {peer.next_rendezvous().rank, waiting.result().rank} == {0, 1}
        list(pool.map(Rendezvous.shutdown, (peer, restarted)))


def test_the_entry_point_costs_other_programs_nothing():
    code = "import sys, torch.distributed.elastic.rendezvous; print(*sys.modules)"
    modules = set(programs.run(sys.executable, "-c", code).split())
    assert {name for name in modules if name.startswith("flytekitplugins_")} == {
        "flytekitplugins_elastic",
        "flytekitplugins_elastic.torchrun",
    }
    assert not modules & {"flytekit", "pyetcd", "grpc"}


@task(task_config=Elastic(nnodes="2:3", rdzv_backend="etcd-v3", rdzv_endpoint="127.0.0.1:1"))
def local() -> bool:
    return "pyetcd" in sys.modules


def test_a_local_run_starts_an_etcd_of_its_own_and_stops_it(capsys):
    require("etcd")
    assert local() is False
    (port,) = re.findall(r"PET_RDZV_BACKEND=etcd-v3 PET_RDZV_ENDPOINT=http://127.0.0.1:(\d+)", capsys.readouterr().err)
    assert int(port) not in [c.laddr.port for c in psutil.net_connections() if c.status == "LISTEN"]


def test_a_local_run_without_etcd_says_so(capsys, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    local()
    assert "there is no `etcd` on PATH" in capsys.readouterr().err


@contextlib.contextmanager
def joined(endpoint, **configs):
    spec = JoinSpec("job", NodeRange(1, 1), "node", backend="etcd-v3", endpoint=endpoint)
    node = Rendezvous(spec.configured(configs, os.environ))
    try:
        yield node
    finally:
        node.shutdown()


def test_a_compacted_watch_is_survived(tmp_path, monkeypatch):
    with Etcd(tmp_path) as etcd:
        import pyetcd

        original, compactions = pyetcd.MultiEndpointEtcd3Client.add_watch_prefix_callback, []

        def watch_too_late(*args, **kwargs):
            if len(compactions) < 2:
                revisions = [
                    json.loads(etcd.ctl("put", "other", "1", "-w", "json"))["header"]["revision"] for _ in range(3)
                ]
                compactions.append(etcd.ctl("compact", str(revisions[-1]), "--physical"))
            return original(*args, **kwargs)

        monkeypatch.setattr(pyetcd.MultiEndpointEtcd3Client, "add_watch_prefix_callback", watch_too_late)
        with joined(f"127.0.0.1:{unused_port()},{etcd.endpoints[0]}") as node:
            assert [node.next_rendezvous().world_size for _ in range(2)] == [1, 1]
        assert len(compactions) == 2


def test_ipv6(tmp_path):
    with Etcd(tmp_path, host="[::1]") as etcd, joined(f"http://{etcd.endpoints[0]}") as node:
        assert node.next_rendezvous().world_size == 1


class TestSecured:
    @pytest.fixture(scope="class")
    @staticmethod
    def secured(tmp_path_factory):
        folder = tmp_path_factory.mktemp("secured")
        (cert, key), (other_cert, other_key) = self_signed(folder), self_signed(tmp_path_factory.mktemp("other"))
        flags = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
        flags += [f"--auth-token=jwt,priv-key={key},sign-method=ES256,ttl=2s", "--bcrypt-cost=4"]
        with Etcd(folder, scheme="https", flags=flags) as etcd:
            for words in ("user add root:s3cret", "role add root", "user grant-role root root", "auth enable"):
                etcd.ctl(f"--cacert={cert}", f"--cert={cert}", f"--key={key}", *words.split())
            right = {"CA_CERT": cert, "CERT": cert, "KEY": key, "USER": "root", "PASSWORD": "s3cret"}
            yield etcd.endpoints[0], right, {"CERT": other_cert, "KEY": other_key}

    @staticmethod
    def use(monkeypatch, settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"FLYTE_ELASTIC_ETCD_{name}", str(value))

    def test_mutual_tls_and_a_login_whose_token_runs_out(self, secured, monkeypatch, tmp_path):
        from flytekitplugins_elastic.engine.rendezvous.etcd_client import (
            Connection,  # Not above: workers import this file.
        )

        endpoint, right, _ = secured
        (tmp_path / "password").write_text("s3cret\n")
        self.use(monkeypatch, right | {"PASSWORD": ""})
        logins, connect = [], Connection.__init__
        monkeypatch.setattr(Connection, "__init__", lambda *args: logins.append(connect(*args)))
        with joined(endpoint, password_file=str(tmp_path / "password")) as node:
            wait_for(lambda: node.next_rendezvous() and len(logins) > 1, "a second login")
            assert node.next_rendezvous().rank == 0

    def test_secrets_stay_out_of_the_template(self, secured, monkeypatch):
        self.use(monkeypatch, secured[1])
        assert "s3cret" not in str(serialize(local.with_config(Elastic(2, rdzv_backend="etcd-v3"))))

    @pytest.mark.parametrize(
        ("mistake", "message"),
        [
            ("password", "refused the user name or password"),
            ("authority", "is not trusted"),
            ("client", "refused this client's certificate"),
            ("file", "cannot read the etcd credential"),
            ("address", "cannot reach etcd at the address"),
        ],
    )
    def test_an_error_says_what_is_wrong(self, secured, monkeypatch, mistake, message):
        endpoint, right, other = secured
        wrong = {
            "password": {"PASSWORD": "gu3ss"},
            "authority": {"CA_CERT": other["CERT"]},
            "client": other,
            "file": {"KEY": "/no"},
        }
        self.use(monkeypatch, right | wrong.get(mistake, {}))
        address = f"127.0.0.1:{unused_port()}" if mistake == "address" else endpoint
        with joined(address, join_timeout=1) as node, pytest.raises(RendezvousConnectionError, match=message) as caught:
            node.next_rendezvous()
        assert ("Gave up after" in str(caught.value)) == (mistake == "address"), "only an address is worth waiting for"
        assert not re.search("s3cret|gu3ss", str(caught.value))
