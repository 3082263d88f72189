import json
import sys
from pathlib import Path

import programs
import pytest
from flytekit import FlyteDirectory, FlyteFile
from flytekit.extras.tasks.shell import OutputLocation
from specs import serialize

from flytekitplugins_elastic import Elastic, ElasticScript, WorkerFailedError
from flytekitplugins_elastic.engine.worker.failures import SetupError

TWO = Elastic(nproc_per_node=2)
DESCRIBE = """
    import json, os, sys
    folder = os.environ["DESCRIBE_TO"]
    seen = {"argv": sys.argv, "env": dict(os.environ), "name": __name__, "path": sys.path[0], "file": __file__}
    json.dump(seen, open(f"{folder}/{os.environ['RANK']}.json", "w"))
"""
AWKWARD = "a b 'c' \"d\" {inputs.text} ${local_rank} $(touch x); *"


def script(folder, source):
    return programs.write(folder / "script.py", source, "")


@pytest.mark.parametrize("launcher", ["torch.distributed.run", "torch.distributed.launch"])
def test_workers_see_what_torchrun_gives_them(tmp_path, monkeypatch, launcher):
    path = script(tmp_path, DESCRIBE)
    monkeypatch.setenv("DESCRIBE_TO", str(tmp_path))

    def described():
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    arguments = ["--lr", "0.1", "--device=${local_rank}"]
    programs.run(
        sys.executable, "-m", launcher, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", path, *arguments
    )
    expected = described()
    ElasticScript("t", script=path, args=arguments, pass_local_rank=launcher.endswith("launch"), task_config=TWO)()
    for ours, theirs in zip(described(), expected, strict=True):
        for name in ("TEST_MARK", "PYTHONUNBUFFERED", "TORCHELASTIC_SIGNALS_TO_HANDLE"):  # The test's and the agent's.
            theirs["env"].pop(name, None)
        for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"):  # New in each run.
            theirs["env"][name] = ours["env"][name]
        assert [side["env"].pop("TORCH_NCCL_ASYNC_ERROR_HANDLING") for side in (ours, theirs)] == ["3", "1"]
        ours["env"] = {name: ours["env"].get(name) for name in theirs["env"]}
        assert ours == theirs


@pytest.mark.parametrize("form", ["script", "module", "executable"])
def test_inputs_arrive_as_typed_and_outputs_are_collected(tmp_path, monkeypatch, form):
    source = """
        import json, os, sys
        if os.environ["RANK"] == "0":
            json.dump([open(sys.argv[3]).read(), *sys.argv[4:]], open(sys.argv[1], "w"))
        open(os.path.join(sys.argv[2], os.environ["RANK"]), "w").close()
        sys.exit(0)
    """
    path = programs.write(tmp_path / "package/__main__.py", source, f"#!{sys.executable}")
    path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("contents")
    task = ElasticScript(
        "t",
        **{form: "package" if form == "module" else path},
        args=[
            *("{outputs.words}", "{outputs.ranks}", "{inputs.file}", "{inputs.text}", "--text={inputs.text}"),
            *("{inputs.sizes}", '{"json": 1}', "{{lr}}", 5),
        ],
        inputs={"file": FlyteFile, "text": str, "sizes": list[int]},
        outputs={"words": FlyteFile, "ranks": FlyteDirectory},
        task_config=TWO,
    )
    words, ranks = task(file="in.txt", text=AWKWARD, sizes=[1, 2])
    assert json.loads(Path(words).read_text()) == [
        "contents",
        AWKWARD,
        f"--text={AWKWARD}",
        "1",
        "2",
        '{"json": 1}',
        "{lr}",
        "5",
    ]
    assert sorted(path.name for path in Path(ranks).iterdir()) == ["0", "1"]


def test_a_script_resumes_from_its_checkpoint_and_picks_its_own_output_path(tmp_path, monkeypatch):
    source = """
        import os, torch.distributed as dist
        from flytekitplugins_elastic import checkpoint
        dist.init_process_group("gloo")
        runs = (checkpoint.load() or 0) + 1
        checkpoint.save(runs, step=runs)
        dist.barrier()
        if runs < 3 and dist.get_rank() == 1:
            os._exit(1)
        dist.barrier()
        if dist.get_rank() == 0:
            open("runs.txt", "w").write(str(runs))
    """
    monkeypatch.chdir(tmp_path)
    outputs = [OutputLocation("runs", FlyteFile, "runs.txt")]
    task = ElasticScript("t", script=script(tmp_path, source), outputs=outputs, task_config=Elastic(2, max_restarts=2))
    assert Path(task()).read_text() == "3"


def test_a_scripts_exception_is_the_error(tmp_path):
    task = ElasticScript("t", script=script(tmp_path, "import os\n1 / (1 - int(os.environ['RANK']))"), task_config=TWO)
    with pytest.raises(WorkerFailedError, match=r"(?s)rank 1 .* ZeroDivisionError.*script.py\", line 2"):
        task()


def test_a_failed_executable_shows_its_status_and_last_words():
    task = ElasticScript("t", executable="sh", args=["-c", 'seq 100 >&2; echo "no disk on ${RANK}" >&2; exit 7'])
    with pytest.raises(WorkerFailedError, match=r"(?s)exited with status 7.*\| 100\n  \| no disk on 0$"):
        task()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": "nowhere.py"}, "There is no 'nowhere.py'"),
        (
            {"executable": "true", "args": ["{inputs.lr}"], "inputs": {"rate": float}},
            r"Unknown placeholder \{inputs.lr\}",
        ),
        ({"executable": "true", "args": "--lr 1"}, "use a list"),
        ({"executable": "true", "module": "m"}, "exactly one of"),
        ({"executable": "true", "outputs": {"loss": float}}, "'loss' must be a FlyteFile"),
    ],
)
def test_mistakes_are_refused_when_the_task_is_defined(options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ElasticScript("t", **options)


@pytest.mark.parametrize("options", [{"script": "/nowhere.py"}, {"module": "json.nowhere"}, {"executable": "nowhere"}])
def test_what_the_image_lacks_is_refused_before_any_worker_starts(options, capsys):
    with pytest.raises(SetupError, match="nowhere"):
        ElasticScript("t", **options)()
    assert "round" not in capsys.readouterr().err


def test_a_missing_output_is_named():
    with pytest.raises(FileNotFoundError, match="no output 'model'"):
        ElasticScript("t", executable="true", outputs={"model": FlyteFile})()


retried = ElasticScript("retried", executable="true", task_config=Elastic(nnodes=2), retries=3)


def test_it_takes_the_options_of_a_task():
    template = serialize(retried)
    assert (template.type, template.metadata.retries.retries, template.container.args[-1]) == ("pytorch", 3, "retried")
