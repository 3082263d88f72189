"""`engine.run` and the agent's own trouble: its threads, its listeners, its console and what it leaves behind."""

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import forks
import programs
import psutil
import pytest
import torch.distributed as dist
from flytekit import task
from programs import Program, run, write
from servers import require, wait_for

from flytekitplugins_elastic import Elastic, WorkerFailedError, checkpoint, engine
from flytekitplugins_elastic.config import NodeRange
from flytekitplugins_elastic.engine.rendezvous import stores
from flytekitplugins_elastic.system.sockets import MAX_STRANGERS, listen


def agent():
    return psutil.Process(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]))


def test_it_needs_no_flyte(tmp_path):
    source = """
        import os, sys
        sys.modules["flytekit"] = None
        from flytekitplugins_elastic import engine
        from flytekitplugins_elastic.config import NodeRange

        class Printer(engine.Sink):
            def convert(self, outcome):
                self.value = outcome.result.load()

            def store(self):
                print("stored", self.value)

        def world_size():
            return os.environ["WORLD_SIZE"]

        if __name__ == "__main__":
            spec = engine.Spec(engine.JoinSpec("job", NodeRange(1, 1), "node"), 2, dict(os.environ), "fork")
            print(engine.run(spec, engine.Work(lambda: world_size), Printer()).kind)
    """
    assert run(write(tmp_path / "run.py", source, "")).splitlines()[-2:] == ["stored 2", "succeeded"]


def test_a_thread_that_dies_makes_the_node_leave_and_say_why(capsys):
    class Broken(engine.Sink):
        def record(self, events):
            if any(event.kind == "round" for event in events):
                raise OverflowError("the real one")

    spec = engine.Spec(engine.JoinSpec("job", NodeRange(1, 1), "node"), 1, dict(os.environ), "fork")
    children = set(psutil.Process().children())
    with pytest.raises(OverflowError, match="the real one"):
        engine.run(spec, engine.Work(lambda: partial(time.sleep, 1000)), Broken())
    assert "this node leaves the job, since the journal task died: OverflowError" in capsys.readouterr().err
    assert set(psutil.Process().children()) <= children


def test_a_killed_heartbeat_server_is_started_again(capsys):
    def servers():
        return {child for child in agent().children() if "heartbeat_server.py" in " ".join(child.cmdline())}

    @task(task_config=Elastic(nnodes=2))
    def train() -> None:
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            (first,) = servers()
            first.kill()
            wait_for(lambda: not first.is_running() and servers(), "another")
        dist.barrier()

    train()
    log = capsys.readouterr().err
    assert "the heartbeat server ended, and was started again" in log
    assert "round 2" not in log


def test_threads_do_not_grow_with_the_workers():
    def threads_with(workers):
        @task(task_config=Elastic(nproc_per_node=workers))
        def count() -> int:
            dist.init_process_group("gloo")
            checkpoint.save(1, step=1, per_rank=1)
            checkpoint.persist()  # The first step is uploaded at once, on threads that end with that.
            dist.barrier()
            fewest = min(time.sleep(0.01) or agent().num_threads() for _ in range(20))  # Some come and go.
            dist.barrier()
            return fewest

        return count()

    threads_with(2)
    assert threads_with(8) <= threads_with(2)


@pytest.mark.parametrize("backend", ["c10d", "etcd-v3"])
def test_the_longest_durations_work(backend, monkeypatch):
    if backend == "etcd-v3":
        require("etcd")
    for name in ("UPLOAD_INTERVAL", "UPLOAD_MIB_PER_SECOND"):
        monkeypatch.setenv(f"FLYTE_ELASTIC_{name}", "1e30")
    monkeypatch.setenv("FLYTE_ELASTIC_GRACE_SECONDS", str(10**400))
    keys = "join_timeout last_call_timeout close_timeout read_timeout heartbeat_timeout keep_alive_interval"
    configs = dict.fromkeys([*keys.split(), "keep_alive_max_attempt"], sys.maxsize)

    @task(task_config=Elastic(2, max_restarts=1, hang_timeout=1e30, rdzv_backend=backend, rdzv_configs=configs))
    def train() -> int:
        dist.init_process_group("gloo")
        if checkpoint.load() is None:
            checkpoint.save(7, step=1, per_rank=1)
            dist.barrier()
            raise RuntimeError("once")
        return checkpoint.load()

    assert train() == 7


def test_a_huge_exit_text_keeps_its_start_and_end_under_etcd():
    require("etcd")

    @task(task_config=Elastic(nnodes=2, rdzv_backend="etcd-v3"))
    def train() -> None:
        print("early " + "\0" * 100_000 + " late")
        sys.exit("first " + "x" * 3_000_000 + " last")

    with pytest.raises(WorkerFailedError, match=r"(?s)first x+ \[\.\.\. [\d,]+ characters \.\.\.\] x+ last") as caught:
        train()
    assert len(str(caught.value)) < 10_000


def test_idle_strangers_at_every_listener_cost_nothing(tmp_path):
    source = """
        import resource

        @task(task_config=Elastic(nnodes=2))
        def train() -> int:
            import torch.distributed as dist
            from flytekitplugins_elastic import checkpoint
            dist.init_process_group("gloo")
            if state := checkpoint.load():
                return state
            checkpoint.save(7, step=1, per_rank=1)
            dist.barrier()
            print("training with agent", os.environ["FLYTE_ELASTIC_AGENT_PID"], "as rank", dist.get_rank())
            time.sleep(1000)

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            print("resumed", train())
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Program(write(tmp_path / "wf.py", source)) as program, contextlib.ExitStack() as strangers:
        other = int(program.read_until("as rank 1").split()[-4])
        caller = psutil.Process(program.process.pid)
        ports = [found.laddr.port for found in caller.net_connections() if found.status == "LISTEN"]
        assert len(ports) == 4, "the two stores, the heartbeat server and the checkpoint server"
        for port in ports * 1100:
            strangers.enter_context(socket.create_connection(("127.0.0.1", port)))
        os.kill(other, signal.SIGKILL)
        assert "resumed 7" in program.finish()


def is_cut_off(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionResetError:
        return True


@pytest.mark.long
def test_strangers_that_say_a_little_are_bounded_in_number_and_time(tmp_path):
    source = """
        @task(task_config=Elastic(nnodes=2))
        def train() -> None:
            print("training")
            time.sleep(1000)

        if __name__ == "__main__":
            train()
    """
    with Program(write(tmp_path / "wf.py", source)) as program, contextlib.ExitStack() as stack:
        program.read_until("training")
        ports = [c.laddr.port for c in psutil.Process(program.process.pid).net_connections() if c.status == "LISTEN"]
        strangers = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for port in ports * 100]
        for stranger in strangers:
            stranger.send(b"\0")
        wait_for(lambda: all(map(is_cut_off, strangers)), "every stranger to be cut off")
        program.process.send_signal(signal.SIGINT)
        assert "round 2" not in program.process.stdout.read()


def test_a_stores_own_clients_are_not_strangers(monkeypatch):
    monkeypatch.setattr(stores, "STRANGER_TIMEOUT", 1e9)
    server = stores.serve_store(listen("127.0.0.1"))
    client = dist.TCPStore("127.0.0.1", server.port)
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(100)]
        for stranger in strangers:
            stranger.send(b"\0")

        def left():
            stores.cut_off_strangers({server.port})
            return sum(not is_cut_off(stranger) for stranger in strangers)

        wait_for(lambda: left() == MAX_STRANGERS, lambda: f"all but the newest to go, and {left()} are left")
        monkeypatch.setattr(stores, "STRANGER_TIMEOUT", 0)
        wait_for(lambda: not left(), "the rest to go")
    assert client.add("key", 1) == 1


@pytest.mark.parametrize(
    "joined", [pytest.param(False, marks=pytest.mark.long), True], ids=["stdout", "stdout and stderr"]
)
def test_output_that_nobody_reads_stops_nothing(tmp_path, joined):
    source = """
        @task(task_config=Elastic(nproc_per_node=2, max_restarts=1))
        def train() -> None:
            for _ in range(3000):
                print("x" * 1000)
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os._exit(1)
            open(f"finished-{os.environ['RANK']}", "w").close()

        if __name__ == "__main__":
            train()
    """
    command = [sys.executable, write(tmp_path / "wf.py", source)]
    with open(tmp_path / "log", "w") as log:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT if joined else log}
        with forks.Popen(command, cwd=tmp_path, **pipes) as process:
            try:
                wait_for(lambda: len(list(tmp_path.glob("finished-*"))) == 2, "the second round's end")
                if joined:  # The caller's own last line waits for a reader, as any program's does.
                    process.stdout.read()
                assert process.wait(100) == 0
            finally:
                process.kill()
    assert joined or "nothing reads stdout" in (tmp_path / "log").read_text()


def test_a_slow_reader_loses_nothing(monkeypatch):
    class Slow:
        encoding, text, isatty, flush = "utf-8", "", staticmethod(lambda: False), staticmethod(lambda: None)

        def write(self, text):
            threading.Event().wait(0.005)
            self.text += text

    @task(task_config=Elastic())
    def flood():
        for line in range(5000):
            print(f"{line:1000}")

    monkeypatch.setattr(sys, "stdout", reader := Slow())
    flood()
    assert list(map(int, reader.text.split())) == list(range(5000))


@pytest.mark.parametrize(("method", "restarts"), [("warm", 10), pytest.param("spawn", 1, marks=pytest.mark.long)])
def test_restarts_leave_no_folders(tmp_path, method, restarts):
    source = f"""
        import glob, json

        @task(task_config=Elastic(start_method={method!r}, max_restarts={restarts}))
        def train(failures: int) -> None:
            if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < failures:
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            train(failures=0)
            before = glob.glob(os.environ["TMPDIR"] + "/*")
            train(failures={restarts})
            print(json.dumps(before))
    """
    (folder := tmp_path / "tmp").mkdir()
    output = run(write(tmp_path / "wf.py", source), env={"TMPDIR": str(folder)})
    assert set(map(str, folder.iterdir())) <= set(json.loads(output.splitlines()[-1]))


def test_a_killed_warm_process_leaves_no_zombies_where_the_agent_inherits_orphans(tmp_path):
    source = """
        import ctypes, psutil

        @task(task_config=Elastic(nproc_per_node=2, max_restarts=1))
        def train() -> None:
            import torch.distributed as dist
            dist.init_process_group("gloo")
            dist.barrier()
            if (os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()) == ("0", 0):
                (warm := psutil.Process().parent().parent()).kill()
                while psutil.Process().parent().ppid() == warm.pid:
                    time.sleep(0.01)
                os._exit(1)
            dist.barrier()

        if __name__ == "__main__":
            ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER, as if it were a container's process 1.
            train()
            print("zombies:", sum(child.status() == "zombie" for child in psutil.Process().children()))
    """
    output = run(write(tmp_path / "wf.py", source))
    assert "the warm process ended with status -9" in output
    assert "zombies: 0" in output


@pytest.mark.cold
def test_a_task_that_is_never_called_starts_nothing(tmp_path):
    source = """
        import psutil, threading
        from specs import serialize

        @task(task_config=Elastic(nnodes=2))
        def train() -> None: ...

        serialize(train)
        print(psutil.Process().children(), [thread for thread in threading.enumerate() if "elastic" in thread.name])
    """
    assert run(write(tmp_path / "wf.py", source), env={"PYTHONPATH": os.path.dirname(programs.__file__)}) == "[] []\n"
