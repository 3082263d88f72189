"""How many workers a node runs, and the variables that torchrun would give them."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ...system.cuda import count_gpus
from ...system.limits import usable_cpus
from ...system.log import logger
from ..output import WorkerPlace
from ..protocol.messages import Device, View
from ..spec import NodeSetupError, Spec
from ..worker.node_record import ROUND, describe_round
from .process import ProcessSpec

AGENT_PID = "FLYTE_ELASTIC_AGENT_PID"
MIN_NODES = "FLYTE_ELASTIC_MIN_NODES"
MAX_NODES = "FLYTE_ELASTIC_MAX_NODES"


def count_workers(nproc: int | str) -> tuple[int, Device | None]:
    """Gives the device too, where the count depends on whether this node has GPUs."""
    if isinstance(nproc, int):
        return nproc, None
    gpus = 0 if nproc == "cpu" else count_gpus()
    if nproc == "gpu" and not gpus:
        raise NodeSetupError('nproc_per_node="gpu" found no GPU: request one for the task, or use "auto".')
    return (gpus, "gpu") if gpus else (usable_cpus(), "cpu" if nproc == "auto" else None)


def node_environment(workers_on_machine: int, defaults: Mapping[str, str]) -> dict[str, str]:
    """The part that every worker shares, which the warm process must have before it imports torch."""
    env = {**defaults, **os.environ}
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env:  # Its older name, which the newer would overrule.
        env.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # The flight recorder finds hangs and stragglers.
    # After an error, NCCL's watchdog sleeps for four times this before it ends the worker: a minute by default.
    env.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")
    if env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "2"):
        logger.warning(
            "with TORCH_NCCL_ASYNC_ERROR_HANDLING=%s, a collective that times out releases the kernels behind it, so a "
            "checkpoint may hold weights from unreduced gradients. The default, 3, ends the worker without that",
            env["TORCH_NCCL_ASYNC_ERROR_HANDLING"],
        )
    if workers_on_machine > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # Or each worker starts a thread for every core.
    return env


def worker_specs(spec: Spec, view: View, node_rank: int, work: int, extra: Mapping[str, str]) -> list[ProcessSpec]:
    first_rank = sum(member.offer.nproc for member in view.members[:node_rank])
    shared = {
        "GROUP_RANK": node_rank,
        "ROLE_NAME": spec.role,
        "WORLD_SIZE": view.world_size,
        "LOCAL_WORLD_SIZE": spec.nproc,
        "GROUP_WORLD_SIZE": len(view.members),
        "ROLE_WORLD_SIZE": view.world_size,
        "MASTER_ADDR": view.members[0].node.host,
        "MASTER_PORT": view.members[0].offer.store_port,
        "TORCHELASTIC_RESTART_COUNT": view.restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.join.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.join.job_id.replace("/", "-"),  # Programs name files after it.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_ERROR_FILE": "",  # torch's `@record` then logs, and the exception reaches us as any other.
        AGENT_PID: os.getpid(),
        MIN_NODES: spec.join.nodes.min,
        MAX_NODES: spec.join.nodes.max,
        ROUND: describe_round(view, node_rank),
    }
    env = {**spec.env, **extra, **{name: str(value) for name, value in shared.items()}}
    return [
        ProcessSpec(
            work=work,
            env=env | {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(rank - first_rank)},
            host=spec.join.name,
            rank=rank,
            routes=spec.output.routes(WorkerPlace(view.round, view.restarts, rank, rank - first_rank, view.world_size)),
            reads_stdin=rank == 0,
            is_program=spec.is_program,
        )
        for rank in range(first_rank, first_rank + spec.nproc)
    ]
