"""The unmodified `pyflyte`, a real MinIO, and pods that get their code through `pyflyte-fast-execute`."""

import contextlib
import json
import shutil
import tarfile
from pathlib import Path

import programs
import pytest
from flyte_backend import FlyteBackend
from servers import Minio, wait_for

import flytekitplugins_elastic

PROJECT = """
    from pathlib import Path

    import torch
    import torch.distributed as dist
    from flytekit import FlyteDirectory, FlyteFile

    from flytekitplugins_elastic import ElasticScript

    @task(task_config=Elastic(nnodes=2, nproc_per_node=2, max_restarts=1), enable_deck=True)
    def train(file: FlyteFile, folder: FlyteDirectory) -> str:
        dist.init_process_group("gloo")
        target = float(Path(file).read_text()) + float(Path(folder, "more.txt").read_text())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for _ in range(20):
            optimizer.zero_grad()
            ((model(torch.ones(1)) - target) ** 2).backward()
            optimizer.step()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 3:
            raise RuntimeError("a passing fault")
        return f"{model.module(torch.ones(1)).item():.2f} on {dist.get_world_size()}"

    @task(task_config=Elastic(nnodes="1:2"), enable_deck=True)
    def fail() -> None:
        signal.signal(signal.SIGTERM, lambda *_: print("the worker got SIGTERM") or sys.exit())
        if os.environ["WORLD_SIZE"] == "1":
            raise ValueError("all alone")
        print("waiting for company")
        time.sleep(1000)

    script = ElasticScript(
        "script",
        script="tools/train.py",
        args=["{inputs.file}", "{outputs.result}"],
        inputs={"file": FlyteFile},
        outputs={"result": FlyteFile},
        task_config=Elastic(nnodes=2),
    )

    @workflow
    def both(file: FlyteFile, folder: FlyteDirectory) -> str:
        script(file=file).with_overrides(task_config=Elastic(nnodes=3))
        return train(file=file, folder=folder)
"""


@pytest.fixture
def backend(tmp_path, network):
    project = tmp_path / "project"
    programs.write(project / "wf.py", PROJECT)
    programs.write(project / "tools/shout.py", "def shout(text): return text + '!'", "")
    source = "import sys, shout; open(sys.argv[2], 'w').write(shout.shout(open(sys.argv[1]).read()))"
    programs.write(project / "tools/train.py", source, "")
    programs.write(tmp_path / "data/folder/more.txt", "2", "")
    programs.write(tmp_path / "data/folder/other.txt", "", "# pyflyte uploads a folder of one file as that file.")
    programs.write(tmp_path / "data/file.txt", "40", "")
    with (
        Minio(tmp_path, network.address) as minio,
        contextlib.closing(FlyteBackend(tmp_path, network, minio)) as backend,
    ):
        backend.pyflyte = lambda *words: programs.Program("pyflyte", "-c", backend.config, *words, cwd=project)
        yield backend


def run_remote(backend, *words):
    options = ("--remote", "--name", "run", "--image", "example.com/train:1", "--wait", "--poll-interval", "1")
    return backend.pyflyte("run", *options, "wf.py", *words)


@pytest.mark.cold
def test_two_nodes_train_on_inputs_in_s3(backend):
    with run_remote(backend, "train", "--file", "../data/file.txt", "--folder", "../data/folder") as pyflyte:
        assert "has succeeded" in pyflyte.finish()
    assert backend.jobs["run"].finish().text == "42.00 on 4"
    assert "Unclosed" not in backend.jobs["run"].logs()
    stored = backend.read("run/outputs/")
    assert "rank 3 on run-worker-1 raised RuntimeError: a passing fault" in stored["deck.html"].decode()
    events = [json.loads(line)["kind"] for line in stored["elastic-events.jsonl"].splitlines()]
    story = ["begin", "round", "training", "stop", "round", "training", "end"]
    assert [kind for kind in events if kind != "waiting"] == story


@pytest.mark.long
def test_sigterm_passes_through_and_an_error_reaches_the_user(backend):
    with run_remote(backend, "fail") as pyflyte:
        job = wait_for(lambda: backend.jobs.get("run"), "the execution")
        job.pods[1].wait_for_line("waiting for company")
        live = wait_for(lambda: backend.read("run/outputs/").get("deck.html"), "the live Deck")
        assert b"<b>Running</b>" in live
        job.pods[1].terminate()
        assert job.pods[1].wait() != 0
        assert "the worker got SIGTERM" in job.pods[1].output
        assert "rank 0 on run-worker-0 raised ValueError: all alone" in pyflyte.finish(status=255)
    job.finish()
    assert b"<b>Failed</b>" in backend.read("run/outputs/")["deck.html"]


@pytest.mark.long
def test_a_script_travels_with_what_it_imports(backend):
    with run_remote(backend, "script", "--file", "../data/file.txt") as pyflyte:
        pyflyte.finish()
    uri = backend.jobs["run"].finish().outputs.literals["result"].scalar.blob.uri
    assert backend.read(uri.removeprefix(f"s3://{backend.bucket}/")) == {"": b"40!"}


def test_register(backend):
    with backend.pyflyte("register", "--image", "example.com/train:1", "wf.py") as pyflyte:
        pyflyte.finish()
    nodes = [backend.tasks[node.task_node.reference_id.name] for node in backend.workflows["wf.both"].nodes]
    assert [template.custom["workerReplicas"]["replicas"] for template in nodes] == [3, 2]
    assert [template.container.args[-1] for template in nodes] == ["script", "train"]
    assert all(template.container.args[0] == "pyflyte-fast-execute" for template in nodes)


def test_a_workflow_in_a_clone_takes_the_whole_plugin_along(tmp_path):
    package = tmp_path / "flytekitplugins_elastic"
    shutil.copytree(Path(flytekitplugins_elastic.__file__).parent, package)
    programs.write(tmp_path / "wf.py", "@task(task_config=Elastic(nnodes=2))\ndef train() -> None: ...")
    editable = {"PYTHONPATH": str(tmp_path)}
    programs.run(
        "pyflyte", "--pkgs=wf", "package", "--copy=auto", "--image=example.com/a:1", cwd=tmp_path, env=editable
    )
    with tarfile.open(tmp_path / "flyte-package.tgz") as outer:
        (code,) = (name for name in outer.getnames() if name.endswith(".tar.gz"))
        with tarfile.open(fileobj=outer.extractfile(code)) as inner:
            assert {tmp_path / name for name in inner.getnames()} >= set(package.rglob("*.py"))
