"""A run remembers what it was started with."""

import dataclasses
import datetime
import enum
import re
import shutil
from pathlib import Path

import programs
import pydantic
import pytest
from checkpoint_servers import Cluster, in_folder, loaded_steps, save
from flytekit import FlyteFile, task
from servers import wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic, ElasticScript, checkpoint
from flytekitplugins_elastic.checkpoint.format.inputs import RunInputs
from flytekitplugins_elastic.checkpoint.format.location import Claimant
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError
from flytekitplugins_elastic.checkpoint.server import server
from flytekitplugins_elastic.engine.run_inputs import of_arguments, of_task
from flytekitplugins_elastic.engine.worker.failures import SetupError

TESTS = Path(__file__).parents[1]


class Size(enum.Enum):
    SMALL, LARGE = "small", "large"


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    steps: int = 1
    data: FlyteFile | None = None


class Model(pydantic.BaseModel):
    layers: list[int]


def execute(folder, given, may_change=(), saves=True):
    """One execution, on a real server. Gives the step that it found."""
    is_script = isinstance(given, str)
    inputs = RunInputs(of_arguments(given.split()) if is_script else of_task(given), may_change, is_script, is_script)
    with Cluster(in_folder(folder, claimant=Claimant("job", inputs=inputs))) as cluster:
        ranks = cluster.start_round(node := cluster.new_node())
        (found,) = loaded_steps(ranks)
        if saves:
            save(ranks, (found or 0) + 1)
            node.flush().result()
        node.release().result()
    return found


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


NOON = datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.timezone.utc)


@pytest.mark.parametrize(
    ("first", "second", "may_change", "message"),
    [
        ({"lr": 0.1, "steps": 1}, {"lr": 0.2, "steps": 2}, ("steps",), ": lr was 0.1 and is now 0.2. "),
        ({"on": True}, {"on": 1}, (), "on was True and is now 1"),
        ({"size": Size.SMALL}, {"size": Size.LARGE}, (), "size was Size.SMALL and is now Size.LARGE"),
        ({"day": NOON.date()}, {"day": None}, (), "day was 2026-01-01 and is now None"),
        ({"data": "a"}, {"data": "b"}, (), "data has changed"),
        ({"data": ["a", "b"]}, {"data": ["b", "a"]}, (), "data has changed"),
        ({"data": {"a": [Settings()]}}, {"data": {"a": [Settings(lr=1)]}}, (), "data has changed"),
        ({"c": Settings()}, {"c": Settings(0.2, 2)}, ("c.steps",), 'may_change=["c.steps","c.lr"]'),
        ({"c": Settings()}, {"c": Settings(data=FlyteFile("a"))}, (), "c.data was None"),
        ({"c": Model(layers=[1])}, {"c": Model(layers=[2])}, (), "c.layers has changed"),
        ({}, {"steps_2": 1}, ("steps",), "steps_2 was not given and is now 1"),
        ("--lr 3e-4", "--lr=-1", (), "--lr was 3e-4 and is now -1"),
        ("--lr 1 --fp16", "--lr 1", (), "--fp16 was given and is now not given"),
        ("--steps 1 a.txt", "--steps 2 b.txt", ("steps",), "use --may-change=steps,steps+."),
        ("--train a b --test c", "--train a --test c b", (), "--train+ is now not given"),
        (
            "a.yaml optim.lr=1 -n5",
            "b.yaml optim.lr=2 -n6",
            (),
            "arg1 has changed; optim.lr was 1 and is now 2; -n was 5",
        ),
        ("--tag a --tag b", "--tag b", (), "--tag has changed"),
    ],
)
def test_other_values_are_refused_and_nothing_is_touched(tmp_path, first, second, may_change, message):
    execute(tmp_path, first)
    before = snapshot(tmp_path)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        execute(tmp_path, second, may_change)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("first", "second", "may_change"),
    [
        ({"a": {"x": 1, "y": {2, 10}}, "b": (float("nan"),)}, {"b": [float("nan")], "a": {"y": {10, 2}, "x": 1.0}}, ()),
        ({"at": NOON}, {"at": NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2)))}, ()),
        ({"name": "a", "lr": 1}, {"name": "a"}, ()),
        ({"c": Settings()}, {"c": Settings(0.2, 2)}, ("c",)),
        ("--max_steps 1 --lr=2", "--lr 2 --max-steps=1", ()),
        ("--max_steps 1 a.steps=1", "a.steps=2 --eval", ("--max-steps", "eval", "a.steps")),
    ],
)
def test_the_same_run_goes_on(tmp_path, first, second, may_change):
    execute(tmp_path, first)
    assert execute(tmp_path, second, may_change) == 1


def test_a_file_is_not_compared_and_the_log_says_so(tmp_path, caplog):
    execute(tmp_path, {"files": [FlyteFile("a")], "c": Settings(data=FlyteFile("a"))})
    assert execute(tmp_path, {"files": [FlyteFile("b")], "c": Settings(data=FlyteFile("b"))}) == 1
    assert "cannot tell whether it began with the same data in files, c.data" in caplog.text


@pytest.mark.parametrize(
    "given", [{"key": "hunter2", "keys": {"hunter2": 1}}, "hunter2 --key hunter2 --k=hunter2 -khunter2 --b hunter2=a"]
)
def test_no_text_is_stored_or_shown(tmp_path, given):
    execute(tmp_path, given)
    assert b"hunter2" not in b"".join(snapshot(tmp_path).values())
    with pytest.raises(CheckpointError) as refusal:
        execute(tmp_path, "--other" if isinstance(given, str) else {"key": "hunter3"})
    assert "hunter" not in str(refusal.value)


def test_a_run_that_stored_nothing_binds_no_one(tmp_path):
    execute(tmp_path, {"lr": 1}, saves=False)
    assert execute(tmp_path, {"lr": 2}) is None
    with pytest.raises(CheckpointError, match="lr was 2 and is now 1"):
        execute(tmp_path, {"lr": 1})


def test_steps_without_a_record_resume_and_a_damaged_record_is_named(tmp_path):
    execute(tmp_path, {"lr": 1})
    (record := tmp_path / "inputs.json").write_bytes(b"")
    with pytest.raises(CheckpointError, match=f"{record} is damaged"):
        execute(tmp_path, {"lr": 1})
    record.unlink()
    assert execute(tmp_path, {"lr": 2}) == 1
    with pytest.raises(CheckpointError, match="lr was 2 and is now 3"):
        execute(tmp_path, {"lr": 3})


def test_a_long_job_hears_early_that_it_saves_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(server, "IDLE_NOTICE_DELAY", 1)
    with Cluster() as cluster:
        cluster.start_round(node := cluster.new_node())
        node.use(in_folder(tmp_path, claimant=Claimant("job"))).result()
        wait_for(lambda: f"this job has stored nothing in {tmp_path}" in caplog.text, "the warning")


def test_a_stored_record_matches_in_later_releases(tmp_path):
    given = {"c": Settings(), "at": NOON, "size": Size.SMALL, "more": {"a": [1, {"b"}, b"c", None]}}
    execute(tmp_path, {})
    shutil.copy(TESTS / "data/inputs.json", tmp_path)
    assert execute(tmp_path, given) == 1


@task(task_config=Elastic(nnodes=2, checkpoint_path="{inputs.folder}/run", may_change=["steps"]))
def train(folder: str, lr: float, steps: int) -> int:
    Path(folder, f"started-{lr}").touch()
    found = checkpoint.load() or 0
    checkpoint.save(steps, step=steps)
    return found


def test_a_flyte_task_is_refused_before_its_workers_start(tmp_path, network):
    assert [train(folder=str(tmp_path), lr=0.1, steps=steps) for steps in (1, 2)] == [0, 1]
    inputs = {"folder": str(tmp_path), "lr": 0.2, "steps": 3}
    with pytest.raises(SetupError, match=r"lr was 0.1 and is now 0.2.* another checkpoint_path.*load\(source=.*may_ch"):
        train(**inputs)
    env = {"PYTHONPATH": ":".join(str(TESTS / name) for name in ("checkpoint", "support", "startup"))}
    with Job.of_task(train, inputs, tmp_path / "job", network, env) as job:
        job.start()
        verdict = job.finish()
    assert "values: lr was 0.1 and is now 0.2. " in verdict.error.message and not verdict.recoverable
    assert ("is on no volume" in job.logs()) == (tmp_path.stat().st_dev == Path("/").stat().st_dev)
    assert not (tmp_path / "started-0.2").exists()


def test_may_change_names_an_input():
    with pytest.raises(ValueError, match="there is no input 'stpes': use 'steps'"):
        train.with_config(Elastic(may_change=["stpes"]))


SCRIPT = """
    import sys
    from flytekitplugins_elastic import checkpoint

    if "--idle" not in sys.argv:
        print("found", step := checkpoint.load() or 0)
        checkpoint.save(step + 1, step=step)
"""


def test_a_script_tasks_own_arguments_count_too(tmp_path):
    def run(rate, steps):
        config = Elastic(checkpoint_path=tmp_path / "run", may_change=["steps"])
        args = ["--lr", rate, "--steps", "{inputs.steps}"]
        ElasticScript("train", script=script, args=args, inputs={"steps": int}, task_config=config)(steps=steps)

    script = programs.write(tmp_path / "train.py", SCRIPT, "")
    run(0.1, 1)
    with pytest.raises(SetupError, match="values: --lr was 0.1 and is now 0.2. "):
        run(0.2, 2)


def test_the_command_line(tmp_path):
    def run(line, status=0):
        return programs.run("flyte-elastic", "run", "--checkpoint-path=run", *line.split(), cwd=tmp_path, status=status)

    programs.write(tmp_path / "train.py", SCRIPT, "")
    assert f"has stored nothing in {tmp_path}/run" in run("train.py --idle")
    assert "has stored nothing" not in run("train.py --steps 1")
    refusal = run("train.py --steps 2", status=70)
    assert "--steps was 1 and is now 2" in refusal and "use --may-change=steps." in refusal and "found" not in refusal
    assert "found 1" in run("--may-change=a,b --may-change steps train.py --steps 2")


def test_flyte_2(tmp_path):
    source = """
        import flyte, flyte.errors
        from flyte.io import File
        from flytekitplugins_elastic import checkpoint
        from flytekitplugins_elastic.flyte2 import Elastic

        env = flyte.TaskEnvironment("train", plugin_config=Elastic(checkpoint_path="run", may_change=["steps"]))

        @env.task
        def train(steps: int, data: File, lr: float = 0.1) -> int:
            found = checkpoint.load() or 0
            checkpoint.save(steps, step=steps)
            return found

        if __name__ == "__main__":
            print("found", [train(steps, File(path=str(steps))) for steps in (1, 2)])
            try:
                train(3, File(path="3"), lr=0.2)
            except flyte.errors.NonRecoverableError as error:
                print(error)
    """
    env = {"DO_NOT_TRACK": "1", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    output = programs.run(programs.write(tmp_path / "wf.py", source, ""), env=env, cwd=tmp_path)
    assert "found [0, 1]" in output and "values: lr was 0.1 and is now 0.2. " in output
