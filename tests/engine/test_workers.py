"""What a task's function sees and returns, with the caller in this process."""

import os
import random
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import flytekit
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import torch.distributed as dist
from flytekit import Artifact, Deck, FlyteDirectory, FlyteFile, Resources, Secret, StructuredDataset, task, workflow
from flytekit.core.context_manager import FlyteContextManager, OutputMetadataTracker
from servers import wait_for

from flytekitplugins_elastic import Elastic, heartbeat
from flytekitplugins_elastic.engine import planning
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.flyte1.job_request import TaskFacts, request_of

RANK_AT_IMPORT = os.environ.get("RANK")
TWO = Elastic(nproc_per_node=2)


def gather(value):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@task(task_config=TWO)
def ranks() -> list[str]:
    return gather(f"{os.environ['GROUP_RANK']}/{os.environ['LOCAL_RANK']}/{RANK_AT_IMPORT}")


@pytest.mark.parametrize("method", ["warm", "spawn", "forkserver"])
def test_a_module_reads_its_rank_at_import(method):
    assert ranks.with_config(Elastic(nproc_per_node=2, start_method=method))() == ["0/0/0", "0/1/1"]


def test_a_call_from_threads():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ranks).result() == ["0/0/0", "0/1/1"]


@pytest.mark.parametrize("method", ["warm", "fork"])
def test_threads_work_after_the_caller_has_used_its_own(method, monkeypatch):
    torch.ones(2000, 2000).sum()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")

    @task(task_config=Elastic(start_method=method))
    def threads() -> int:
        assert torch.ones(2000, 2000).sum() == 4e6
        return torch.get_num_threads()

    assert threads() == 2


def test_mkl_has_chosen_its_kernels_before_two_threads_can_race():
    @task(task_config=Elastic())
    def error_of_tanh() -> float:
        os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"  # What the slower thread reads, on a machine with AVX-512.
        points = torch.linspace(-2, 2, 999)
        return float(np.abs(points.tanh().numpy() - np.tanh(points.double().numpy())).max())

    assert error_of_tanh() < 1e-6


@pytest.mark.cold
def test_several_workers_get_one_thread_each(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    @task(task_config=TWO)
    def threads() -> tuple[int, str]:
        return torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]

    assert threads() == (1, "1")


def test_workers_follow_the_callers_environment_folder_and_path(tmp_path, monkeypatch):
    @task(task_config=TWO)
    def look() -> list[str]:
        import late_module

        return [os.environ["COLOUR"], os.getcwd(), late_module.NAME]

    ranks()  # The warm process is older than the changes.
    (tmp_path / "late_module.py").write_text("NAME = 'late'")
    monkeypatch.setenv("COLOUR", "green")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert look() == ["green", str(tmp_path), "late"]


def test_workers_follow_the_callers_umask_and_limits():
    @task(task_config=TWO)
    def look() -> list[int]:
        return [os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]]

    ranks()  # The warm process is older than the changes.
    limits, umask = resource.getrlimit(resource.RLIMIT_NOFILE), os.umask(0o067)
    try:
        assert look() == [0o067, limits[0]]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] - 1, limits[1]))
        assert look() == [0o067, limits[0] - 1]
    finally:
        os.umask(umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_caller_is_left_as_it_was():
    def snapshot():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        return dict(os.environ), handlers, list(sys.path), torch.get_rng_state().tolist(), random.getstate()

    def leftovers():
        ours = {thread for thread in threading.enumerate() if thread.name.startswith("elastic")}
        return ours - threads, max(0, psutil.Process().num_fds() - descriptors)

    two_nodes = ranks.with_config(Elastic(nnodes=2))
    two_nodes()
    before, threads, descriptors = snapshot(), set(threading.enumerate()), psutil.Process().num_fds()
    ranks()
    two_nodes()
    assert snapshot() == before
    wait_for(lambda: leftovers() == (set(), 0), lambda: f"{leftovers()} to go", timeout=20)


def test_workers_see_the_flyte_context(monkeypatch):
    monkeypatch.setenv("_FSEC_GROUP_KEY", "s3cret")

    @task(task_config=TWO, secret_requests=[Secret("group", "key")], enable_deck=True)
    def look() -> list[str]:
        ctx = flytekit.current_context()
        Deck("mine", f"<b>rank {os.environ['RANK']}</b>")
        ctx.stats.incr("steps")
        return [ctx.execution_id.name, ctx.task_id.project, ctx.secrets.get("group", "key"), str(ctx.execution_date)]

    ctx = flytekit.current_context()
    assert look() == ["local", "local", "s3cret", str(ctx.execution_date)]
    assert [deck.html for deck in ctx.decks if deck.name == "mine"] == ["<b>rank 0</b>"]


def test_artifact_metadata_comes_back():
    model = Artifact(name="model", partition_keys=["region"])

    @task(task_config=TWO)
    def make() -> tuple[Annotated[pd.DataFrame, model], int]:
        return model.create_from(pd.DataFrame({"a": [1]}), region="eu"), 1

    ctx = FlyteContextManager.current_context()
    with FlyteContextManager.with_context(ctx.with_output_metadata_tracker(OutputMetadataTracker())) as ctx:
        frame, _ = make.execute()
        assert ctx.output_metadata_tracker.get(frame).dynamic_partitions == {"region": "eu"}


def test_files_and_dataframes_as_inputs_and_a_folder_as_output(tmp_path):
    @task
    def dataset() -> StructuredDataset:
        return StructuredDataset(pd.DataFrame({"a": [10, 20]}))

    @task(task_config=TWO)
    def write(file: FlyteFile["txt"], frame: pd.DataFrame, lazy: StructuredDataset) -> FlyteDirectory:  # noqa: F821
        folder = Path(flytekit.current_context().working_directory, "out")
        folder.mkdir(exist_ok=True)
        total = frame.a.sum() + lazy.open(pd.DataFrame).all().a.sum()
        (folder / os.environ["RANK"]).write_text(f"{Path(file).read_text()} {total}")
        return FlyteDirectory(str(folder))

    @workflow
    def flow(file: FlyteFile["txt"], frame: pd.DataFrame) -> FlyteDirectory:  # noqa: F821
        return write(file=file, frame=frame, lazy=dataset())

    (tmp_path / "in.txt").write_text("hello")
    folder = Path(flow(file=str(tmp_path / "in.txt"), frame=pd.DataFrame({"a": [1, 2]})))
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"0": "hello 33", "1": "hello 33"}


@pytest.mark.parametrize("method", ["warm", "fork"])
def test_ranks_have_their_own_inputs_and_random_numbers(method):
    @task(task_config=Elastic(nproc_per_node=2, start_method=method))
    def draw(tensor: torch.Tensor) -> int:
        tensor += 1
        gather(None)
        assert tensor.item() == 1
        path = FlyteContextManager.current_context().file_access.get_random_local_path()
        first, second = gather([random.random(), np.random.rand(), torch.rand(1).item(), path])
        return sum(a != b for a, b in zip(first, second, strict=True))

    torch.seed()
    assert draw(tensor=torch.zeros(1)) == 4


def test_a_seed_set_at_import_is_kept(tmp_path, monkeypatch):
    (tmp_path / "seeded.py").write_text("import torch\ntorch.manual_seed(7)\ndef draw(): return torch.rand(1).item()")
    monkeypatch.syspath_prepend(tmp_path)
    from seeded import draw

    @task(task_config=TWO)
    def drawn() -> list[float]:
        return gather(draw())

    assert drawn() == [draw()] * 2


class Results(NamedTuple):
    many: list[torch.Tensor]
    with_gradient: torch.Tensor
    model: torch.nn.Module


def test_awkward_results_travel_and_other_ranks_need_not():
    @task(task_config=TWO)
    def results() -> Results:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        if dist.get_rank():
            return threading.Lock()
        return Results([torch.full((3,), i) for i in range(1000)], torch.ones(2, requires_grad=True) * 3, model)

    many, with_gradient, model = results.execute()
    assert [tensor[0].item() for tensor in many] == list(range(1000))
    assert with_gradient.tolist() == [3, 3]
    assert type(model) is torch.nn.Linear


@pytest.mark.long
def test_a_result_over_two_gigabytes():
    @task(task_config=TWO)
    def large() -> torch.Tensor:
        tensor = torch.empty(2**31 + 8 if os.environ["RANK"] == "0" else 1, dtype=torch.uint8)
        tensor[-1] = 7
        return tensor

    tensor = large.execute()
    assert (len(tensor), tensor[-1]) == (2**31 + 8, 7)


def test_destroying_the_process_group_right_after_a_step_does_not_deadlock():
    @task(task_config=Elastic(nproc_per_node=4, hang_timeout=30))
    def step():
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
        heartbeat()
        model(torch.ones(32)).sum().backward()
        dist.destroy_process_group()

    assert [step() for _ in range(10)] == [None] * 10


def test_a_file_left_open_and_exit_handlers_are_finished(tmp_path):
    @task(task_config=TWO)
    def careless(folder: str):
        import atexit

        sys.left_open = open(f"{folder}/open", "w")  # noqa: SIM115
        sys.left_open.write("kept")
        atexit.register(Path(folder, "handler").touch)

    careless(folder=str(tmp_path))
    assert (tmp_path / "open").read_text() == "kept"
    assert (tmp_path / "handler").exists()


@pytest.mark.parametrize("method", ["warm", "fork"])
def test_nodes_are_simulated_with_a_warning(method, capsys):
    at_import = "0 1 2 3".split() if method == "warm" else ["None"] * 4  # noqa: SIM905
    expected = [f"{rank // 2}/{rank % 2}/{at_import[rank]}" for rank in range(4)]
    assert ranks.with_config(Elastic(nnodes="2:4", nproc_per_node=2, start_method=method))() == expected
    assert "warning: nnodes='2:4', but no operator started this process" in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 3])
def test_a_variable_picks_the_number_of_local_nodes(count, monkeypatch):
    monkeypatch.setenv("FLYTE_ELASTIC_LOCAL_NODES", str(count))
    assert len(ranks.with_config(Elastic(nnodes=2, nproc_per_node=2))()) == 2 * count


def test_a_local_run_listens_on_loopback_only():
    of_other_tests = [tuple(c.laddr) for c in psutil.Process().net_connections() if c.status == "LISTEN"]

    @task(task_config=Elastic(nnodes=2))
    def listeners() -> list[str]:
        agent = psutil.Process(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]))
        own = [c.laddr.ip for c in agent.net_connections() if c.status == "LISTEN" and c.laddr not in of_other_tests]
        return [address for addresses in gather(own) for address in addresses]

    assert set(listeners()) == {"127.0.0.1"}


def test_workers_that_cannot_fit_are_refused(monkeypatch):
    with pytest.raises(SetupError, match="limit is 64. Set FLYTE_ELASTIC_LOCAL_NODES"):
        ranks.with_config(Elastic(nnodes=16, nproc_per_node=8))()
    with pytest.raises(SetupError, match="found no GPU"):
        ranks.with_config(Elastic(nproc_per_node="gpu"))()
    monkeypatch.setattr(planning, "count_gpus", lambda: 2)
    with pytest.raises(SetupError, match="this machine has 2. Set FLYTE_ELASTIC_LOCAL_NODES"):
        task(ranks.task_function, task_config=Elastic(2, 2), limits=Resources(gpu="2"))()


def test_simulated_nodes_share_the_gpus_out(monkeypatch):
    monkeypatch.setattr(planning, "count_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    placed = planning.plan_job(
        request_of(TaskFacts("t", Elastic(2, 2), True), FlyteContextManager.current_context())
    ).spec
    assert [spec.env["CUDA_VISIBLE_DEVICES"] for spec in (placed, *placed.simulated)] == ["4,5", "6,7"]


def test_a_killed_warm_process_is_replaced():
    @task(task_config=Elastic(nproc_per_node=2, max_restarts=1))
    def survive() -> int:
        gather(None)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "0":
            (warm := psutil.Process().parent().parent()).kill()
            wait_for(lambda: psutil.Process().parent().ppid() != warm.pid, "its end")
            os.kill(os.getpid(), signal.SIGKILL)
        return len(gather(None))

    assert survive() == 2
