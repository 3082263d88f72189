"""`flyte-elastic run`, alone and as the pods of a TrainJob."""

import contextlib
import os
import re
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import programs
import pytest
from servers import require
from testbed import Pod

from flytekitplugins_elastic.checkpoint.server.blob import store as blob
from flytekitplugins_elastic.launcher import job
from flytekitplugins_elastic.launcher.main import main

RUN = "flyte-elastic", "run"
TRAIN = """
    import os, sys, time
    import torch, torch.distributed as dist
    from flytekitplugins_elastic import checkpoint, log_metrics

    assert not {"flytekit", "flyte"} & sys.modules.keys()
    dist.init_process_group("gloo")
    rank, first = dist.get_rank(), checkpoint.load() or 0
    with open(f"pid-{rank}", "w") as file:
        file.write(str(os.getpid()))
    for step in range(first, 10**6):
        dist.all_reduce(is_over := torch.tensor(int(os.path.exists("finish"))))
        checkpoint.save(step + 1, step=step)
        log_metrics({"loss": 1 / (step + 1)}, step)
        if step == first + 2:
            print(f"{dist.get_world_size()} are up after {'a' if first else 'no'} save, with {sys.argv[1:]}")
            print("a warning", file=sys.stderr)
        if rank == 1 and os.path.exists("fail"):
            raise ZeroDivisionError("the real cause")
        if is_over and step >= first + 2:
            break
        time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs.write(tmp_path / "train.py", TRAIN, "")


@pytest.fixture
def start_pod(network, tmp_path):
    """With the variables of Kubeflow Trainer 2, and as process 1."""

    def start(number, *words, count=2):
        name, (host, _, port) = f"job-node-0-{number}", network.endpoint("job-node-0-0").rpartition(":")
        pet = {"NNODES": count, "NPROC_PER_NODE": 1, "NODE_RANK": number, "MASTER_ADDR": host, "MASTER_PORT": port}
        env = os.environ | {f"PET_{name}": str(value) for name, value in pet.items()}
        command = [*network.attach(name, True, tempfile.mkdtemp(dir=tmp_path)), *RUN, *words, "train.py"]
        pod = Pod(name, command, env, tmp_path, Path(tempfile.mkstemp(".log", name, tmp_path)[1]))
        stack.callback(lambda: print(f"--- {name}\n{pod.output}"))
        stack.callback(pod.process.wait)
        stack.callback(pod.signal_all, signal.SIGKILL)
        return pod

    with contextlib.ExitStack() as stack:
        yield start


def test_one_node_under_nohup_with_logs_a_report_and_checkpoints(tmp_path):
    options = "--nproc_per_node=2 --max-restarts=1 --log-dir=logs -t 1 -r 2 --local-ranks-filter=1 --pass-local-rank"
    words = *options.split(), "--report=report.html", "--checkpoint-path=steps", "train.py", "--nnodes", "${local_rank}"
    with programs.Program("nohup", *RUN, *words, env={"PYTHONPROFILEIMPORTTIME": "1"}) as program:
        assert "[default1]:2 are up after no save, with ['--local-rank=1', '--nnodes', '1']" in program.read_until(
            "up "
        )
        for process in program.survivors():
            process.send_signal(signal.SIGHUP)
        os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGKILL)
        program.read_until("are up after a save")
        (tmp_path / "finish").touch()
        output = program.finish()
        program.assert_nothing_is_left()
    assert "[default0]" not in output and "a warning" not in output
    assert "| torch\n" in output and not re.search(r"\| +flytekit\n", output)
    (logs,) = (tmp_path / "logs").iterdir()
    assert "2 are up after no save" in (logs / "attempt_0/0/stdout.log").read_text()
    assert "a warning\n" in (logs / "attempt_1/1/stderr.log").read_text()
    report = (tmp_path / "report.html").read_text()
    assert "Succeeded" in report and "<b>loss</b>" in report and "SIGKILL" in report
    assert list((tmp_path / "steps").glob("step-*/manifest.json"))


def test_a_shell_script_that_fails_for_good(tmp_path):
    programs.write(tmp_path / "fail.sh", 'echo "$ROLE_NAME says $1"; exit 3', "#!/bin/sh\n").chmod(0o755)
    output = programs.run(*RUN, "--standalone", "--role=trainer", "--no-python", "./fail.sh", "a b", status=70)
    assert re.search(r"(?s)the job has failed: rank 0 on \S+ exited with status 3.*\| trainer says a b", output)


def test_every_pod_exits_with_0_even_one_that_comes_back_after_the_end(start_pod, tmp_path):
    pods = [start_pod(number, "--min-nodes=1", count=3) for number in range(3)]
    pods[2].wait_for_line("3 are up")
    pods[0].kill()
    pods[2].wait_for_line("2 are up after a save")
    (tmp_path / "finish").touch()
    assert pods[2].process.wait(60) == 0
    pods[1].wait_for_line("to tell node rank 0 so")
    late = start_pod(0, "--min-nodes=1", count=3)
    assert (late.process.wait(90), pods[1].process.wait(60)) == (0, 0)
    assert "had finished before this node came" in late.output and "are up" not in late.output


@pytest.mark.long
def test_a_pod_that_starts_after_the_end_exits_with_0(start_pod, tmp_path):
    (tmp_path / "finish").touch()
    words = "--min-nodes=1", "--rdzv-conf=last_call_timeout=0"
    first = start_pod(0, *words, count=3)
    first.wait_for_line("to tell node rank 1, 2 so")
    assert start_pod(1, *words, count=3).process.wait(90) == 0
    first.terminate()
    assert first.process.wait(20) == 0


def test_a_final_failure_is_printed_on_every_pod(start_pod, tmp_path):
    (tmp_path / "fail").touch()
    for pod in [start_pod(number) for number in range(2)]:
        assert pod.process.wait(90) == 70
        assert re.search(r"(?s)failed: rank 1 on \S+ raised ZeroDivisionError: the real cause.*train.py", pod.output)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Sets how many GPUs torch counts in the pods that start from now on."""
    source = "import os, torch\ntorch.cuda.device_count = lambda: int(os.environ['GPUS'])\n"
    source += "from flytekitplugins_elastic.cli import main\nmain()\n"
    programs.write(tmp_path / "bin/flyte-elastic", source, f"#!{sys.executable}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return lambda count: monkeypatch.setenv("GPUS", str(count))


@pytest.mark.parametrize(("nproc", "why"), [("gpu", "found no GPU"), ("auto", "has no GPU, and the job's other")])
def test_the_job_goes_on_without_a_node_whose_gpus_are_gone(start_pod, gpus, tmp_path, nproc, why):
    pods = []
    for number in range(2):
        gpus(number)
        pods.append(start_pod(number, "--min-nodes=1", f"--nproc-per-node={nproc}"))
    pods[0].wait_for_line(why)
    pods[1].wait_for_line("1 are up")
    (tmp_path / "finish").touch()
    assert [pod.process.wait(60) for pod in pods] == [0, 0]
    assert "are up" not in pods[0].output


def test_a_jobs_only_node_asks_to_be_replaced_when_its_gpus_are_gone():
    assert "found no GPU" in programs.run(*RUN, "--nproc-per-node=gpu", "train.py", status=1)


def test_an_outage_of_the_blob_store_is_no_wrong_flag(monkeypatch, caplog):
    def unreachable(_):
        raise ConnectionError("the store is away")

    monkeypatch.setattr(blob, "OUTAGE_PATIENCE", 0)
    monkeypatch.setattr(job, "any_filesystem", unreachable)
    assert main(["--start-method=spawn", "--checkpoint-path=steps", "train.py"]) == 1
    assert "could not start: Gave up on the blob store" in caplog.text


def test_process_1_heeds_sigterm_while_it_imports(start_pod, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    pod = start_pod(1)
    pod.wait_for_line("launcher.flags")
    pod.terminate()
    assert pod.process.wait(20) == 143


@pytest.mark.long
def test_an_embedded_etcd_takes_a_second_agent(tmp_path):
    require("etcd")
    with programs.Program(*RUN, "--nnodes=2", "--with-etcd", "train.py", "--with-etcd") as first:
        line = first.read_until("to add a node, run: ").partition("run: ")[2]
        with programs.Program(*shlex.split(line)) as second:
            assert "2 are up after no save, with ['--with-etcd']" in second.read_until("are up")
            (tmp_path / "finish").touch()
            second.finish()
        first.finish()
        first.assert_nothing_is_left()
