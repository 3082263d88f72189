"""Handlers from torch's registry, and the variables that a node is started with."""

import os
import signal

import own_handler
import programs
import pytest
import torch.distributed as dist
from flytekit import task
from flytekit.core.context_manager import FlyteContextManager

from flytekitplugins_elastic import Elastic, WorkerFailedError
from flytekitplugins_elastic.engine.planning import plan_job
from flytekitplugins_elastic.flyte1.job_request import TaskFacts, request_of


@task(task_config=Elastic())
def count(failures: int) -> list[int]:
    dist.init_process_group("gloo")
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if restarts < failures and dist.get_rank() == 1:
        raise KeyError("the real cause")
    dist.barrier()
    return [dist.get_world_size(), restarts]


def with_own_handler(folder):
    return count.with_config(
        Elastic(2, max_restarts=1, rdzv_backend="shared-file", rdzv_configs={"folder": str(folder)})
    )


def test_a_users_own_handler_recovers(tmp_path):
    assert with_own_handler(tmp_path)(failures=1) == [2, 1]


def test_a_users_own_handler_gives_the_first_cause(tmp_path):
    with pytest.raises(WorkerFailedError, match="the real cause"):
        with_own_handler(tmp_path)(failures=2)


def test_a_lost_node_spends_no_restart_under_a_users_own_handler(tmp_path):
    configs = {"folder": str(tmp_path), "keep_alive_interval": 1}

    @task(task_config=Elastic(2, rdzv_backend="shared-file", rdzv_configs=configs))
    def survive(marker: str) -> list[int]:
        dist.init_process_group("gloo")
        if dist.get_rank() == 1 and not os.path.exists(marker):
            os.mkdir(marker)
            os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]), signal.SIGKILL)
            signal.pause()
        dist.barrier()
        return [dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])]

    assert survive(marker=str(tmp_path / "killed")) == [2, 0]


@pytest.mark.long
def test_a_node_that_joins_under_a_users_own_handler_is_admitted(tmp_path):
    source = f"""
        import own_handler

        configs = {{"folder": {str(tmp_path)!r}, "last_call_timeout": 1}}

        @task(task_config=Elastic("1:2", rdzv_backend="shared-file", rdzv_configs=configs))
        def train() -> int:
            print("training")
            while os.environ["WORLD_SIZE"] == "1":
                time.sleep(1000)
            return 2

        if __name__ == "__main__":
            print("world size", train())
    """
    env = {"PYTHONPATH": os.path.dirname(own_handler.__file__)}
    with programs.Program(programs.write(tmp_path / "wf.py", source), env=env) as first:
        line = first.read_until("to add a node, run: ").partition("run: ")[2]
        first.read_until("training")
        programs.run("sh", "-c", line, env=env)
        assert "world size 2" in first.finish()


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="'ectd' is not in torch's handler registry.*etcd-v3"):
        count.with_config(Elastic(rdzv_backend="ectd"))(failures=0)


def placed(monkeypatch, config, **variables):
    for name, value in ({"PET_RDZV_ENDPOINT": "job-worker-0:23456"} | variables).items():
        monkeypatch.setenv(name, value)
    return plan_job(request_of(TaskFacts("task", config), FlyteContextManager.current_context())).spec


def test_the_operators_stand_in_does_not_overrule_auto(monkeypatch):
    monkeypatch.setattr("flytekitplugins_elastic.engine.agent.environment.usable_cpus", lambda: 6)
    assert placed(monkeypatch, Elastic(2, "auto"), PET_NPROC_PER_NODE="1").nproc == 6
    assert placed(monkeypatch, Elastic(2, 4), PET_NPROC_PER_NODE="3").nproc == 3


def test_a_static_rank_comes_from_the_pods_name(monkeypatch):
    join = placed(monkeypatch, Elastic(12, rdzv_backend="static"), _F_WN="job-worker-10").join
    assert (join.number, join.hosts_store) == (10, False)


@pytest.mark.parametrize(
    ("backend", "variables", "message"),
    [
        ("static", {"PET_NNODES": "1:2", "PET_NODE_RANK": "0"}, "is a range"),
        ("static", {}, "has no rank: the static backend needs a PET_NODE_RANK from 0 to 1"),
        ("static", {"PET_NODE_RANK": "2"}, "has rank 2"),
        ("c10d", {"PET_NNODES": "two"}, "PET_NNODES='two' is not valid"),
        ("c10d", {"PET_RDZV_CONF": "join_timout=3"}, "use 'join_timeout'"),
        ("etcd-v3", {"_F_WN": "job-worker-1"}, "has no address to meet at: set Elastic.rdzv_endpoint"),
    ],
)
def test_wrong_variables_are_named(monkeypatch, backend, variables, message):
    with pytest.raises(Exception, match=message):
        placed(monkeypatch, Elastic(2, rdzv_backend=backend), **variables)
