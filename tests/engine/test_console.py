import os
import re
import sys
import tracemalloc

from flytekit import task

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.engine.agent.console import Console
from flytekitplugins_elastic.engine.agent.relay import Relay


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
    console = Console()
    bar, other = (Relay("stdout", prefix, console, lambda _: None) for prefix in ("[0] ", "[1] "))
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
