"""Notebooks, debuggers, preloading, and Flyte's other ways to call a task."""

import os
import re
import sys
import uuid

import pexpect
import programs
import pytest
from flytekit import dynamic, map_task, task, workflow
from jupyter_client.manager import start_new_kernel

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.engine.worker.failures import SetupError


@task(task_config=Elastic(nproc_per_node=2))
def scale(x: int) -> int:
    return x * int(os.environ["WORLD_SIZE"])


def test_map_task_and_dynamic():
    @dynamic
    def twice(x: int) -> int:
        return scale.with_config(Elastic(nproc_per_node=3))(x=scale(x=x))

    @workflow
    def flow() -> tuple[list[int], int]:
        return map_task(scale)(x=[1, 2]), twice(x=1)

    assert flow() == ([2, 4], 6)


def test_caching(tmp_path, monkeypatch):
    monkeypatch.setattr("flytekit.core.local_cache.CACHE_LOCATION", str(tmp_path))

    @task(task_config=Elastic(nproc_per_node=2), cache=True, cache_version="1")
    def draw(key: int) -> str:
        return uuid.uuid4().hex

    assert draw(key=1) == draw(key=1) != draw(key=2)


def test_a_notebook_with_types_defined_in_cells():
    cells = [
        programs.HEADER + "from dataclasses import dataclass",
        "@dataclass\nclass Point:\n    x: int\ndef invert(x):\n    return 6 // x",
        "@task(task_config=Elastic(nproc_per_node=2))\ndef move(p: Point) -> Point:\n"
        "    print('hello')\n    return Point(invert(p.x))",
        "assert move(p=Point(2)) == Point(3)",
        "try:\n    move(p=Point(0))\nexcept Exception as error:\n    print(error)",
    ]
    manager, client = start_new_kernel(startup_timeout=120)
    printed = []
    try:
        for cell in cells:
            reply = client.execute_interactive(
                cell, timeout=120, output_hook=lambda m: printed.append(m["content"].get("text", ""))
            )
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "[rank 1] hello" in "".join(printed)
    assert "return 6 // x" in "".join(printed)


@pytest.mark.long
def test_a_breakpoint_on_rank_0_at_a_terminal(tmp_path):
    source = """
        @task(task_config=Elastic(nproc_per_node=2))
        def train() -> int:
            answer = 21
            if os.environ["RANK"] == "0":
                breakpoint()
            return answer

        if __name__ == "__main__":
            print("result", train())
    """
    with pexpect.spawn(sys.executable, [str(programs.write(tmp_path / "wf.py", source))], timeout=120) as terminal:
        terminal.expect_exact("[rank 0] (Pdb) ")
        terminal.sendline("answer *= 2; print(answer + 100)")
        terminal.expect_exact("142")
        terminal.sendline("continue")
        terminal.expect_exact("result 42")
        terminal.expect(pexpect.EOF)


@pytest.fixture
def preloading(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    name = f"library_{uuid.uuid4().hex}"

    def make(source, start_method="warm"):
        (tmp_path / f"{name}.py").write_text(f"import os\n{source}")

        @task(task_config=Elastic(start_method=start_method, preload=[name]))
        def look() -> str:
            return __import__(name).VALUE

        return look

    return make


def test_a_preloaded_library_is_imported_again_when_a_variable_that_it_read_changes(preloading, monkeypatch):
    look = preloading("VALUE = f\"{os.getenv('COLOUR')} {os.getpid()}\"")
    first = look()
    monkeypatch.setenv("UNRELATED", "1")
    assert look() == first
    monkeypatch.setenv("COLOUR", "red")
    assert look().startswith("red")


def test_a_library_that_cannot_be_imported_is_refused_by_name(preloading):
    with pytest.raises(SetupError, match=r"preload='library_\w+' cannot be imported: ModuleNotFoundError"):
        preloading("import nowhere")()


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("import sys, types; sys.modules.setdefault('torch', types.SimpleNamespace(cuda=CUDA))", "starts CUDA"),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "starts a thread"),
        ("import subprocess as s; CAT = s.Popen(['cat'], stdin=s.PIPE)", "starts a process"),
        ("LOG = open(__file__)", "opens a file"),
        ("import signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(1))", "sets a handler"),
        ("import random; random.seed(0)", "seeds or draws"),
    ],
)
def test_a_library_that_a_fork_would_change_is_left_to_each_worker(preloading, caplog, source, why):
    cuda = "class CUDA: is_initialized = lambda: True"
    guarded = f"if 'GROUP_RANK' not in {{*os.environ}}: {source}" if "CUDA" in why else source
    method = "forkserver" if "CUDA" in why else "warm"  # The stand-in needs a process without torch.
    assert preloading(f"{cuda}\n{guarded}\nVALUE = str('RANK' in {{*os.environ}})", method)() == "True"
    assert re.search(rf"preload='library_\w+' {why}.* at import, so it is not preloaded", caplog.text)
