"""A program cannot tell that it was forked: each prints the same under torchrun."""

import os
import sys
import textwrap

import programs
import pytest

from flytekitplugins_elastic import Elastic, ElasticScript, WorkerFailedError

HEADER = """
import os, signal, sys, time
def say(*words):
    with open(f"{os.environ['SAY_TO']}/{os.environ['RANK']}", "a") as file:
        print(*words, file=file)
ROUND = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""
LIBRARIES = {
    "parallel": "import torch; torch.set_num_threads(2); TOTAL = torch.ones(2000, 2000).sum().item()",
    "threaded": "from concurrent.futures import ThreadPoolExecutor; POOL = ThreadPoolExecutor(1); POOL.submit(int)",
    "probing": "import subprocess; STATUS = subprocess.run(['sh', '-c', 'exit 3']).returncode",
    "setting": "import os; os.environ['SET_BY_LIBRARY'] = 'yes'",
    "reading": "import os; COLOUR = os.environ.get('COLOUR')",
}
PROGRAMS = {
    "variables above the imports": """
        os.environ.update(OMP_NUM_THREADS="2", TORCH_COMPILE_DISABLE="1", TORCH_LOGS="recompiles")
        os.environ.update(TORCH_DISTRIBUTED_DEBUG="DETAIL", COLOUR="red")
        import torch, torch._dynamo, reading
        say(torch.get_num_threads(), torch._dynamo.config.disable, torch.distributed.get_debug_level(), reading.COLOUR)
        say(torch._logging._internal.log_state.is_artifact_enabled("recompiles"))
    """,
    "libraries that act at import": """
        say(os.environ.get("SET_BY_LIBRARY"))
        import parallel, threaded, probing, setting, torch
        os.environ["OMP_NUM_THREADS"] = "3"
        import numpy
        say(torch.ones(2000, 2000).sum().item(), threaded.POOL.submit(int, "7").result(30), probing.STATUS)
        say(os.environ.get("SET_BY_LIBRARY"), "/" in os.environ["TORCHELASTIC_RUN_ID"])
    """,
    "shared memory and a crash": """
        import atexit
        from multiprocessing.shared_memory import SharedMemory
        if os.environ["RANK"] == "0":
            memory = SharedMemory(os.path.basename(os.environ["SAY_TO"]) + str(os.getuid()), create=True, size=1)
            say("round", ROUND)
            if ROUND == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            memory.unlink()
            if ROUND == 1:
                sys.excepthook = lambda kind, error, _: say("hook", kind.__name__, error)
                atexit.register(lambda: (time.sleep(0.6), say("handler")))
                raise ValueError("bad batch")
    """,
}


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture
def said(tmp_path, monkeypatch):
    def run(launch):
        (folder := tmp_path / f"said-{os.getpid()}-{len(list(tmp_path.iterdir()))}").mkdir()
        monkeypatch.setenv("SAY_TO", str(folder))
        launch()
        return {file.name: file.read_text() for file in folder.iterdir()}

    return run


def as_task(path, **options):
    return ElasticScript("program", script=path, task_config=Elastic(nproc_per_node=2, **options))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.cold] * ("variables" in name)) for name in PROGRAMS]
)
def test_a_program_prints_the_same(tmp_path, libraries, said, name, caplog):
    path = programs.write(tmp_path / "script.py", PROGRAMS[name], HEADER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    expected = said(lambda: programs.run(*torchrun, "--nproc-per-node=2", "--max-restarts=2", path))
    assert expected
    preload = ("parallel", "threaded", "probing", "setting") if "libraries" in name else ()
    assert said(as_task(path, max_restarts=2, preload=preload)) == expected
    assert caplog.text.count("starting it again in a new interpreter") == ("variables" in name)
    assert caplog.text.count("so it is not preloaded") == (2 if preload else 0)
    if "variables" in name:
        assert said(as_task(path, start_method="spawn")) == expected


def test_a_port_of_the_scripts_own_and_a_second_process_group(tmp_path, said):
    from servers import unused_port

    source = f"""
        import torch, torch.distributed as dist
        ranks = {{"rank": int(os.environ["RANK"]), "world_size": 2}}
        for method in ["env://", "env://", *2 * ["tcp://127.0.0.1:{unused_port()}"], "env://"]:
            time.sleep(0.2 * ranks["rank"])  # So that rank 0 would find what the last group left.
            dist.init_process_group("gloo", method, **ranks)
            dist.all_reduce(total := torch.ones(1))
            say(total.item())
            dist.barrier()
            dist.destroy_process_group()
    """
    assert said(as_task(programs.write(tmp_path / "script.py", source, HEADER))) == dict.fromkeys("01", "2.0\n" * 5)


def test_an_exit_handler_that_never_ends_gets_the_grace_period(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLYTE_ELASTIC_GRACE_SECONDS", "1")
    source = "import atexit; atexit.register(time.sleep, 1000); 1 / 0"
    with pytest.raises(WorkerFailedError, match="ZeroDivisionError"):
        as_task(programs.write(tmp_path / "script.py", textwrap.dedent(source), HEADER))()
    assert "has had 1 s for its threads and exit handlers" in caplog.text


def test_other_nodes_stop_while_a_crashed_scripts_handler_runs(tmp_path, said):
    source = """
        import atexit, psutil, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.broadcast_object_list(other := [os.getpid()], src=1)
        if dist.get_rank() == 1:
            time.sleep(1000)

        @atexit.register
        def outlast_the_other_worker():
            while psutil.pid_exists(other[0]):
                time.sleep(0.02)
            say("the other node has stopped")

        raise ValueError("bad batch")
    """
    task = ElasticScript("t", script=programs.write(tmp_path / "s.py", source, HEADER), task_config=Elastic(nnodes=2))

    def crash():
        with pytest.raises(WorkerFailedError, match="bad batch"):
            task()

    assert said(crash) == {"0": "the other node has stopped\n"}
