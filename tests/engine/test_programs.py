"""Whole programs, started as a user would start them."""

import signal

import programs
import pytest
from programs import Program, run, write

ORDINARY = """
    from dataclasses import dataclass

    import pydantic, torch
    from torch.utils.data import DataLoader, Dataset

    import sibling

    @dataclass
    class Options:
        size: int

    class Summary(pydantic.BaseModel):
        total: int
        rank: str

    class Squares(Dataset):
        def __init__(self, size):
            self.size = size
        def __len__(self):
            return self.size
        def __getitem__(self, index):
            return square(index)

    def square(x):
        return x * x

    @task(task_config=Elastic(nproc_per_node=2))
    def train(options: Options) -> Summary:
        assert isinstance(options, Options)
        loader = DataLoader(Squares(options.size), batch_size=2, num_workers=1, collate_fn=lambda batch: sum(batch))
        return Summary(total=sum(loader), rank=sibling.RANK)

    @workflow
    def flow(size: int = 4) -> Summary:
        return train(options=options(size=size))

    @task
    def options(size: int) -> Options:
        return Options(size)

    if __name__ == "__main__":
        assert isinstance(train.execute(options=Options(1)), Summary)
        print(repr(flow()))

        @dataclass
        class Guarded:
            value: int

        @task(task_config=Elastic(nproc_per_node=2))
        def guarded(given: Guarded) -> Guarded:
            return Guarded(square(given.value))

        assert guarded(given=Guarded(3)) == Guarded(9)
"""


@pytest.mark.parametrize(
    "command",
    [["code/wf.py"], pytest.param(["pyflyte", "run", "code/wf.py", "flow"], marks=pytest.mark.cold)],
    ids=["python", "pyflyte"],
)
def test_ordinary_code_runs_from_another_folder(tmp_path, command):
    write(tmp_path / "code/wf.py", ORDINARY)
    write(tmp_path / "code/sibling.py", "RANK = os.environ.get('RANK')", "import os\n")
    output = run(*command, cwd=tmp_path)
    assert "total=14" in output
    assert "rank='0'" in output
    assert "warning" not in output.lower()


def test_a_missing_guard_gets_one_line(tmp_path):
    source = """
        @task(task_config=Elastic(nproc_per_node=2, max_restarts=3))
        def train() -> None: ...

        try:
            train()
        except Exception as error:
            print(error)
    """
    output = run(write(tmp_path / "wf.py", source))
    assert (
        output.splitlines()[-1].strip()
        == 'Workers import wf.py, so put its call to the task under `if __name__ == "__main__":`.'
    )
    assert "round 2" not in output


def test_a_failure_prints_once_and_briefly(tmp_path):
    source = """
        def helper():
            raise ValueError("bad batch")

        @task(task_config=Elastic(nproc_per_node=2) if "elastic" in sys.argv else None)
        def train() -> None:
            helper()

        if __name__ == "__main__":
            train()
    """
    script = write(tmp_path / "wf.py", source)
    plain, elastic = run(script, status=1), run(script, "elastic", status=1)
    assert len(elastic.splitlines()) <= len(plain.splitlines()) + 25, elastic
    assert elastic.count('raise ValueError("bad batch")') == 1
    assert "raised ValueError: bad batch" in elastic


STUBBORN = """
    import subprocess

    @task(task_config=Elastic(nnodes=2, nproc_per_node=2))
    def train() -> None:
        import torch.distributed as dist
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        dist.init_process_group("gloo")
        dist.barrier()
        print("training")
        time.sleep(1000)

    if __name__ == "__main__":
        try:
            train()
        except KeyboardInterrupt:
            print("interrupted")
"""


def test_ctrl_c_ends_in_keyboard_interrupt(tmp_path):
    with Program(write(tmp_path / "wf.py", STUBBORN)) as program:
        program.read_until("training")
        program.process.send_signal(signal.SIGINT)
        program.read_until("gets up to 30 s for its signal handler")
        program.process.send_signal(signal.SIGINT)
        program.read_until("interrupted")
        assert "Traceback" not in program.finish()
        assert "killing it" not in program.output, "a second Ctrl-C waits for nothing"
        program.assert_nothing_is_left()


def test_nothing_outlives_a_killed_caller(tmp_path):
    with Program(write(tmp_path / "wf.py", STUBBORN)) as program:
        program.read_until("training")
        assert len(program.survivors()) > 12
        program.process.kill()
        program.assert_nothing_is_left()


def test_sigterm_gives_workers_their_grace_period(tmp_path):
    source = """
        @task(task_config=Elastic())
        def train() -> None:
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit()))
            print("training")
            time.sleep(1000)

        if __name__ == "__main__":
            train()
    """
    with Program(write(tmp_path / "wf.py", source)) as program:
        program.read_until("training")
        program.process.terminate()
        assert "saved" in program.finish(status=143)


@pytest.mark.long
def test_the_logged_line_adds_a_node(tmp_path):
    source = """
        @task(task_config=Elastic(nnodes="1:2"))
        def train() -> int:
            print("training")
            while os.environ["WORLD_SIZE"] == "1":
                time.sleep(1000)
            return int(os.environ["WORLD_SIZE"])

        if __name__ == "__main__":
            print("world size", train())
    """
    with Program(write(tmp_path / "a b.py", source)) as first:
        line = first.read_until("to add a node, run: ").partition("run: ")[2]
        first.read_until("training")
        assert "rank 0's node has its result" in programs.run("sh", "-c", line)
        assert "world size 2" in first.finish()
