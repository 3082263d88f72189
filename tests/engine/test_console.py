import os
import re
import sys
import tracemalloc

from flytekit import task

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.engine.agent import log_files
from flytekitplugins_elastic.engine.agent.console import Console
from flytekitplugins_elastic.engine.agent.relay import Relay
from flytekitplugins_elastic.engine.output import Output, Route


def chatter():
    for line in range(200):
        for _ in range(5):
            sys.stdout.write(os.environ["RANK"] * 100)
        sys.stdout.write(f" {line}\n")
    sys.stdout.write("no newline")


def test_lines_carry_their_rank_and_stay_whole(capsys):
    task(chatter, task_config=Elastic(nnodes=2, nproc_per_node=2))()
    lines = capsys.readouterr().out.splitlines()
    for rank in "0123":
        expected = [f"[rank {rank}] {rank * 500} {line}" for line in range(200)] + [f"[rank {rank}] no newline"]
        assert [line for line in lines if line.startswith(f"[rank {rank}]")] == expected
    assert len(lines) == 4 * 201


def test_log_ranks_filters(capsys):
    task(chatter, task_config=Elastic(nproc_per_node=2, log_ranks=[1]))()
    assert {line[:8] for line in capsys.readouterr().out.splitlines()} == {"[rank 1]"}


def test_a_progress_bar_takes_few_lines_in_a_log(capsys):
    @task(task_config=Elastic(nproc_per_node=2, log_ranks=[0]))
    def bar():
        from tqdm import trange

        for _ in trange(500, mininterval=0, miniters=1):
            pass

    bar()
    lines = [line for line in capsys.readouterr().err.split("\n") if "/500" in line]
    assert all(re.fullmatch(r"\[rank 0\] +\d+%\|[^|\r]*\| \d+/500 \[[^\r]*\] *", line) for line in lines)
    assert len(lines) < 10
    assert "500/500" in lines[-1]


def test_a_terminal_keeps_the_bar_below_other_lines(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    console = Console(Output(), "node")
    bar, other = (Relay("stdout", Route(prefix=prefix), console, lambda _: None) for prefix in ("[0] ", "[1] "))
    for relay, data in ((bar, b"\r10%"), (other, b"hello\n"), (bar, b"\r20%"), (bar, b"\n")):
        relay.feed(data)
    console.close()
    assert capsys.readouterr().out.split("\r\x1b[K") == ["[0] 10%", "[1] hello\n[0] 10%", "[0] 20%\n"]


def test_a_flood_does_not_grow_memory(monkeypatch):
    @task(task_config=Elastic(nproc_per_node=2))
    def flood():
        for _ in range(1000):
            sys.stdout.write("x" * 50_000 + "\n" * int(os.environ["RANK"]))

    with open(os.devnull, "w") as nowhere:
        monkeypatch.setattr(sys, "stdout", nowhere)
        flood()
        tracemalloc.start()
        flood()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 10_000_000


def test_log_dir_keeps_every_ranks_output_of_every_round(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_FILE", 80_000)

    @task(task_config=Elastic(nproc_per_node=2, max_restarts=1, log_ranks=[0], log_dir=tmp_path))
    def talk() -> None:
        rank, restarts = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
        print(f"rank {rank} begins after {restarts}")
        if (rank, restarts) == ("1", "0"):
            for number in range(50_000):
                print("line", number, file=sys.stderr)
            raise ValueError("once")

    talk()
    assert "rank 1 begins" not in capsys.readouterr().out
    (folder,) = tmp_path.iterdir()
    assert [(folder / f"round-2/rank-{rank}.log").read_text() for rank in (0, 1)] == [
        f"rank {rank} begins after 1\n" for rank in (0, 1)
    ]
    long = (folder / "round-1/rank-1.log").read_text()
    assert len(long) <= 80_000
    assert re.search(r"(?s)line 0\n.*was left out.*line 49999\n", long)
    (own,) = folder.glob("*.log")
    assert "round 1 stopped: rank 1" in own.read_text()


def test_a_log_dir_that_cannot_be_written_costs_one_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    task(chatter, task_config=Elastic(nproc_per_node=2, log_dir=tmp_path / "file"))()
    assert capsys.readouterr().err.count("log files cannot be written") == 1
