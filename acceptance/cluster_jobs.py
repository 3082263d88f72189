"""The short jobs that `make cluster-test` runs. They need no GPU."""

import json
import os
import signal
import time

from flytekit import Resources, task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins_elastic import Elastic, RunPolicy, checkpoint

MARK = "cluster-test rounds: "
SMALL = Resources(cpu="500m", mem="1536Mi")
DEADLINE = RunPolicy(active_deadline_seconds=1800)


def common_time() -> float:
    """A state must be the same on every rank."""
    import torch
    import torch.distributed as dist

    dist.all_reduce(now := torch.tensor(time.time(), dtype=torch.float64), dist.ReduceOp.MAX)
    return now.item()


@task(task_config=Elastic(nnodes=2, run_policy=DEADLINE), requests=SMALL, limits=SMALL, retries=1)
def fail_twice() -> None:
    """The second error tells where the retry has resumed."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if (saved := checkpoint.load()) is None:
        checkpoint.save({"step": 7, "time": common_time()}, step=7)
    dist.barrier()
    if dist.get_rank() == 1 and saved is None:
        raise FlyteRecoverableException("found no checkpoint")
    if dist.get_rank() == 1:
        raise ValueError(f"resumed from step {saved['step']} after {time.time() - saved['time']:.1f} s")
    dist.barrier()  # Rank 0 fails here too, and that is only a symptom.


@task(task_config=Elastic(nnodes="1:2", run_policy=DEADLINE), requests=SMALL, limits=SMALL)
def survive() -> None:
    """It prints each round's size, and the seconds from the last round's last step to its first.

    In its second round of two pods, it kills worker-0. In a round of one after its third, it returns.
    """
    import torch.distributed as dist

    dist.init_process_group("gloo")
    size, state = dist.get_world_size(), checkpoint.load() or {"step": 0, "time": common_time(), "rounds": []}
    for step in range(first := state["step"], 10**9):
        now = common_time()
        rounds = [*state["rounds"], *[[size, round(now - state["time"], 2)]] * (step == first)]
        checkpoint.save(state := {"step": step + 1, "time": now, "rounds": rounds}, step=step)
        if step == first + 10:
            print(MARK + json.dumps(rounds))
            pairs = sum(each == 2 for each, _ in rounds)
            if (size, pairs, dist.get_rank()) == (2, 2, 0):
                os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]), signal.SIGKILL)
            if size == 1 and pairs >= 3:
                return
        time.sleep(0.05)
