"""How many workers a node runs, and the variables that torchrun would give them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...limits import usable_cpus
from ..worker.failures import SetupError

if TYPE_CHECKING:
    from torch.distributed.elastic.agent.server import Worker, WorkerGroup

AGENT_PID = "FLYTE_ELASTIC_AGENT_PID"


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()  # Unlike is_available(), this leaves CUDA unstarted.


def count_workers(nproc: int | str) -> int:
    if isinstance(nproc, int):
        return nproc
    gpus = 0 if nproc == "cpu" else count_gpus()
    if nproc == "gpu" and not gpus:
        raise SetupError('nproc_per_node="gpu" found no GPU: request one for the task, or use "auto".')
    return gpus or usable_cpus()


def node_environment(workers_on_machine: int) -> dict[str, str]:
    """The part that every worker shares, which the warm process must have before it imports torch."""
    env = dict(os.environ)
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if workers_on_machine > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # Or each worker starts a thread for every core.
    return env


def worker_environment(node: Mapping[str, str], group: WorkerGroup, worker: Worker, restarts: int) -> dict[str, str]:
    spec = group.spec
    variables = {
        "RANK": worker.global_rank,
        "LOCAL_RANK": worker.local_rank,
        "GROUP_RANK": group.group_rank,
        "ROLE_RANK": worker.role_rank,
        "ROLE_NAME": spec.role,
        "WORLD_SIZE": worker.world_size,
        "LOCAL_WORLD_SIZE": spec.local_world_size,
        "GROUP_WORLD_SIZE": group.group_world_size,
        "ROLE_WORLD_SIZE": worker.role_world_size,
        "MASTER_ADDR": group.master_addr,
        "MASTER_PORT": group.master_port,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.rdzv_handler.get_run_id(),
        "TORCHELASTIC_USE_AGENT_STORE": spec.rdzv_handler.use_agent_store,
        "TORCHELASTIC_ERROR_FILE": "",  # torch's `@record` then logs, and the exception reaches us as any other.
        AGENT_PID: os.getpid(),
    }
    return {**node, **{name: str(value) for name, value in variables.items()}}
