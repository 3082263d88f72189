"""The warm process that starts with `python workflow.py`."""

import os
import re
import sys
import threading

import psutil
import pytest
from programs import Program, run, write
from servers import wait_for

from flytekitplugins_elastic.flyte1.head_start import has_one_worker

long = pytest.mark.long

SCRIPT = """
    import os, psutil, sys

    early = psutil.Process().children()

    import torch
    from flytekit import task
    from flytekitplugins_elastic import Elastic

    @task(task_config=Elastic({options}))
    def train() -> int:
        print("sees", {seen})
        return psutil.Process().parent().ppid()

    if __name__ == "__main__":
        {change}
        print("from the head start:", train() == early[0].pid)
"""

IDLE = """
    import os, psutil, sys

    def define():
        from flytekitplugins_elastic import Elastic
        return Elastic(nproc_per_node=2)

    if __name__ == "__main__":
        print("children:", *(child.pid for child in psutil.Process().children()))
"""


def run_script(folder, options="nproc_per_node=2", change="pass", seen="None"):
    script = write(folder / "flows/wf.py", SCRIPT.format(options=options, change=change, seen=seen), header="")
    return run(script, cwd=folder)


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("options", "change", "seen", "expected"),
    [
        ("nproc_per_node=2", "pass", "torch.get_num_threads()", "1"),
        ("", "os.environ['RUN_NAME'] = 'a'", "os.getenv('RUN_NAME'), os.getenv('OMP_NUM_THREADS')", "a None"),
        pytest.param("nnodes=2", "import sklearn, torch._dynamo", "torch.get_num_threads()", "1", marks=long),
    ],
)
def test_it_serves_the_first_call(tmp_path, options, change, seen, expected):
    output = run_script(tmp_path, options, change, seen)
    assert "from the head start: True" in output
    assert f"sees {expected}\n" in output
    assert "replaced" not in output


@pytest.mark.parametrize(
    ("change", "seen", "expected", "reason"),
    [
        ("os.umask(0o027)", "oct(os.umask(0))", "0o27", "the umask differs"),
        (
            "os.environ['FLYTE_SDK_LOGGING_LEVEL'] = '40'",
            "sys.modules['flytekit'].logger.level",
            "40",
            "FLYTE_SDK_LOGGING_LEVEL differs",
        ),
        ("sys.path.insert(0, '/patched')", "'/patched' in sys.path", "True", "sys.path differs"),
        ("early[0].kill(); early[0].wait()", "None", "None", "it does not answer"),
        pytest.param("os.chdir('/')", "os.getcwd()", "/", "the working directory differs", marks=long),
        pytest.param(
            "os.environ['OMP_NUM_THREADS'] = '2'", "torch.get_num_threads()", "2", "OMP_NUM_THREADS differs", marks=long
        ),
        pytest.param(
            "os.waitid(os.P_PID, early[0].pid, os.WEXITED | os.WNOWAIT)",
            "None",
            "None",
            "the first call came after 60 s",
            marks=long,
            id="it ends by itself",
        ),
    ],
)
def test_it_is_replaced_where_a_new_one_would_differ(tmp_path, change, seen, expected, reason):
    output = run_script(tmp_path, change=change, seen=seen)
    assert "from the head start: False" in output
    assert f"sees {expected}\n" in output
    assert f"the warm process that started with this script is replaced, since {reason}\n" in output


def test_it_is_replaced_if_the_script_took_a_library_from_elsewhere(tmp_path):
    import flytekit

    (tmp_path / "flytekit").symlink_to(os.path.dirname(flytekit.__file__))
    source = SCRIPT.format(options="", change="pass", seen="sys.modules['flytekit'].__file__")
    header = "import os, sys; sys.path.insert(0, os.getcwd())"
    output = run(write(tmp_path / "flows/wf.py", source, header), cwd=tmp_path)
    assert "since the location of flytekit differs" in output
    assert f"sees {tmp_path}/flytekit/__init__.py" in output


def test_it_is_gone_before_a_script_that_calls_no_task_has_ended(tmp_path):
    with Program(write(tmp_path / "wf.py", IDLE, header="")) as program:
        label, pid = program.finish().split()
        assert (label, psutil.pid_exists(int(pid))) == ("children:", False)


def test_it_ends_with_a_script_that_is_killed(tmp_path):
    source = IDLE + "        os.fork()  # The fork holds the socket open.\n        signal.pause()\n"
    with Program(write(tmp_path / "wf.py", source, header="import signal")) as program:
        started = psutil.Process(int(program.read_until("children:").split()[1]))
        wait_for(lambda: any("libtorch" in each.path for each in started.memory_maps()), "its import of torch")
        program.process.kill()
        wait_for(lambda: started not in program.survivors(), "its end", timeout=20)


def test_a_fork_of_the_script_leaves_it_to_the_script(tmp_path):
    output = run_script(tmp_path, change="(pid := os.fork()) and os.waitpid(pid, 0)")
    assert re.findall(r"from the head start: (\w+)", output) == ["False", "True"]


@pytest.mark.parametrize(
    ("options", "env", "source"),
    [
        ([], {"FLYTE_ELASTIC_HEAD_START": "0"}, IDLE),
        ([], {"LOCAL_RANK": "0"}, IDLE),
        (["-I"], {}, IDLE),
        ([], {}, IDLE.replace("nproc_per_node=2", "start_method='spawn'")),
        ([], {}, IDLE.replace("flytekitplugins_elastic", "flytekitplugins.kfpytorch")),
    ],
    ids=["turned off", "a worker", "isolated", "another start method", "another plugin"],
)
def test_other_scripts_get_none(tmp_path, options, env, source):
    assert run(sys.executable, *options, write(tmp_path / "wf.py", source, header=""), env=env) == "children:\n"


def test_a_script_in_a_pipe_is_left_for_python_to_read(tmp_path):
    os.mkfifo(script := tmp_path / "wf.py")
    threading.Thread(target=write, args=(script, IDLE, ""), daemon=True).start()
    assert run(script) == "children:\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Elastic(max_restarts=count)", True),
        ("plugin.Elastic(nnodes='1:4', nproc_per_node=1)", True),
        ("Elastic(nnodes='10:12')", False),
        ("Elastic(nproc_per_node='gpu')", False),
        ("Elastic(nproc_per_node=count)", False),
        ("Elastic(**options)", False),
        ("Elastic(2)", False),
        ("Elastic(); Elastic(nnodes=2)", False),
    ],
)
def test_the_guess_of_workers(source, expected):
    assert has_one_worker(source.encode()) is expected
