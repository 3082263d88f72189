"""Turns the options and the variables into a spec: for a job's only node, one of a cluster's, or all of them."""

from __future__ import annotations

import hashlib
import os
import shlex
import socket
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from flytekit.core.context_manager import ExecutionState, FlyteContext

from ..checkpoint.format.location import BlobLocation, UploadPolicy
from ..cluster.operator import OperatorEnvironment
from ..config import BUILT_IN_BACKENDS, LONGEST_WAIT, Elastic, NodeRange, check_rdzv_configs, parse_count, parse_nproc
from ..engine import JoinSpec, Spec, Work
from ..engine.agent.environment import count_gpus, count_workers, node_environment
from ..engine.agent.local_etcd import find_etcd
from ..engine.worker.failures import SetupError
from ..log import logger
from ..sockets import LOOPBACK, free_port
from .call import Call
from .context import share_downloads
from .storage import blob_location, lasting_location, ledger_location

LOCAL_NODES = "FLYTE_ELASTIC_LOCAL_NODES"
SEPARATE_FOLDERS = "FLYTE_ELASTIC_SEPARATE_FOLDERS"
GRACE = "FLYTE_ELASTIC_GRACE_SECONDS"
MAX_LOCAL_WORKERS = 64
WORKER_LIBRARIES = (
    "flytekitplugins_elastic.flyte1.script",
    "flytekitplugins_elastic.flyte1.warm_up",
    "flytekitplugins_elastic.checkpoint.client.session",
)

_calls_by_hand: Counter[str] = Counter()


@dataclass(frozen=True)
class TaskFacts:
    name: str
    config: Elastic
    wants_gpus: bool = False
    is_program: bool = False
    with_deck: bool = False


@dataclass(frozen=True)
class Placement:
    spec: Spec
    is_local: bool = True
    """Whether this call owns the whole job, and so its store."""
    problem: str = ""
    """Why this node cannot run workers. Other nodes may be able to."""

    def work(self, ctx: FlyteContext, prepare: Callable[[], Call]) -> Work:
        call: Call | None = None

        def prepare_if_fit() -> Call:
            nonlocal call
            if self.problem:
                raise SetupError(self.problem)
            return (call := prepare())

        def locate() -> BlobLocation | None:
            path = call and call.checkpoint_path
            return lasting_location(ctx, path, self.spec.join.job_id, is_on_cluster(ctx)) if path else None

        return Work(prepare_if_fit, share_downloads, locate, lambda: call and call.directories)


def is_on_cluster(ctx: FlyteContext) -> bool:
    return ctx.execution_state is not None and ctx.execution_state.mode is ExecutionState.Mode.TASK_EXECUTION


def place(task: TaskFacts, ctx: FlyteContext) -> Placement:
    config, nodes = task.config, NodeRange.parse(task.config.nnodes)
    operator = OperatorEnvironment.read(os.environ, socket.gethostname()) if nodes.max > 1 else None
    if operator:
        return _as_one_node(task, ctx, operator)
    if nodes.max > 1 and is_on_cluster(ctx):
        raise SetupError(
            f"nnodes={config.nnodes!r}, but this pod has none of the operator's PET_* variables. Most likely Flyte's "
            "`pytorch` task plugin is not enabled, and it ran the task as one plain pod: `flyte-elastic doctor` checks."
        )
    return _as_whole_job(task, ctx, nodes)


def join_command(join: JoinSpec) -> str:
    """The line that adds a node to a local run."""
    variables = {
        "PET_NNODES": str(join.nodes),
        "PET_RDZV_BACKEND": join.backend,
        "PET_RDZV_ENDPOINT": join.endpoint,
        "PET_RDZV_ID": join.job_id.partition("/")[0],
    }
    return " ".join(
        [*(f"{k}={shlex.quote(v)}" for k, v in variables.items()), shlex.join([sys.executable, *sys.orig_argv[1:]])]
    )


def _shared_job_id(operator: OperatorEnvironment, task_name: str, ctx: FlyteContext) -> str:
    if is_on_cluster(ctx) and ctx.user_space_params:
        # The execution's name is shared by its nodes and retries. The output prefix is not.
        digest = hashlib.sha256(str(ctx.user_space_params.output_metadata_prefix).encode()).hexdigest()[:16]
        return f"{ctx.user_space_params.execution_id.name}-{digest}"
    job_id = _local_job_id(operator.rdzv_id or "none", task_name)
    _calls_by_hand[job_id] += 1
    return job_id if _calls_by_hand[job_id] == 1 else f"{job_id}-{_calls_by_hand[job_id]}"


def _local_job_id(rdzv_id: str, task_name: str) -> str:
    return f"{rdzv_id}/{task_name.rpartition('.')[2]}"


def _as_one_node(task: TaskFacts, ctx: FlyteContext, operator: OperatorEnvironment) -> Placement:
    config = task.config
    backend = operator.backend or config.rdzv_backend
    nodes = operator.nodes or NodeRange.parse(config.nnodes)
    configs = {**config.rdzv_configs, **operator.rdzv_configs}
    check_rdzv_configs(backend, operator.rdzv_configs)
    number = operator.pod_number if operator.node_rank is None else operator.node_rank
    if backend == "static":
        number = _static_rank(
            nodes, parse_count("rdzv_configs['rank']", configs["rank"]) if "rank" in configs else number
        )
    hosts_store = number == 0 if backend == "static" or operator.pod_name else None
    if "is_host" in configs:
        hosts_store = str(configs["is_host"]).lower() in ("1", "true", "t", "yes", "y")
    job_id = _shared_job_id(operator, task.name, ctx)
    join = JoinSpec(
        job_id=job_id,
        nodes=nodes,
        name=operator.pod_name or f"{socket.gethostname()}-{os.getpid()}",
        number=number,
        backend=backend,
        endpoint=_endpoint(config, operator, backend),
        max_restarts=int(config.max_restarts) if operator.max_restarts is None else operator.max_restarts,
        hosts_store=hosts_store,
        fails_over=backend == "c10d",
        ledger=ledger_location(ctx, job_id, on_cluster=is_on_cluster(ctx)),
        local_addr=operator.local_addr,
    ).configured(configs, os.environ)
    nproc = parse_nproc(config.nproc_per_node)
    if isinstance(nproc, int):  # For a word, the operator's number only stands in.
        nproc = operator.nproc or nproc
    try:
        workers, problem = count_workers(nproc), ""
    except SetupError as error:
        workers, problem = 1, str(error)
    spec = _spec(task, ctx, join, workers, node_environment(workers))
    if operator.pod_name and is_on_cluster(ctx):
        spec = replace(spec, life_record=f"/dev/shm/flyte-elastic-{job_id}-{operator.pod_number}")
    return Placement(spec, is_local=False, problem=problem)


def _static_rank(nodes: NodeRange, rank: int | None) -> int:
    if nodes.min != nodes.max:
        raise SetupError(f"PET_NNODES={nodes} is a range, but the static backend has a fixed size: use a count.")
    if rank is None or rank >= nodes.max:
        found = "has no rank" if rank is None else f"has rank {rank}"
        raise SetupError(f"This node {found}: the static backend needs a PET_NODE_RANK from 0 to {nodes.max - 1}.")
    return rank


def _endpoint(config: Elastic, operator: OperatorEnvironment, backend: str) -> str:
    given = config.rdzv_endpoint
    configured = given if given is None or isinstance(given, str) else ",".join(given)
    if backend in ("c10d", "static"):
        endpoint = (operator.master if backend == "static" else None) or operator.endpoint or operator.master
    elif operator.pod_name and not operator.rdzv_id:  # The operator's endpoint always names worker-0.
        endpoint = configured or (None if backend == "etcd-v3" else operator.endpoint)
    else:
        endpoint = operator.endpoint or configured
    if not endpoint:
        where = 'Elastic(rdzv_endpoint="host:2379")' if backend == "etcd-v3" else "PET_RDZV_ENDPOINT=host:port"
        raise SetupError(f"The {backend} backend has no address to meet at: set {where}.")
    return endpoint


def _as_whole_job(task: TaskFacts, ctx: FlyteContext, nodes: NodeRange) -> Placement:
    config, count = task.config, nodes.min
    if nodes.max > 1 and os.environ.get(LOCAL_NODES):
        count = parse_count(LOCAL_NODES, os.environ[LOCAL_NODES], least=1)
    nproc = parse_nproc(config.nproc_per_node)
    workers = count_workers(nproc) if isinstance(nproc, int) else max(1, count_workers(nproc) // count)
    gpus = _share_gpus(count, workers, task.wants_gpus or nproc in ("gpu", "auto"))
    if count > 1 and count * workers > MAX_LOCAL_WORKERS:
        raise SetupError(_too_many(count, workers, f"the limit is {MAX_LOCAL_WORKERS}"))
    backend = config.rdzv_backend
    # torch's etcd handlers need a server, and a local run never contacts the cluster's.
    if backend in ("etcd", "etcd-v2") or (nodes.max == 1 and backend in BUILT_IN_BACKENDS):
        backend = "c10d"
    if backend == "etcd-v3" and not find_etcd():
        logger.warning("there is no `etcd` on PATH, so the simulated nodes meet on the built-in c10d store")
        backend = "c10d"
    address = f"{'http://' * (backend == 'etcd-v3')}{LOOPBACK}:{free_port()}"
    join = JoinSpec(
        job_id=_local_job_id(uuid.uuid4().hex[:8], task.name),
        nodes=NodeRange(count, count)
        if backend == "static"
        else NodeRange(min(nodes.min, count), max(nodes.max, count)),
        name=socket.gethostname(),
        number=0,
        backend=backend,
        endpoint="" if nodes.max == 1 and backend == "c10d" else address,
        max_restarts=int(config.max_restarts),
        expected_nodes=count,
        needs_first_node=True,
        hosts_store=True,
        local_addr=LOOPBACK,
    ).configured({k: v for k, v in config.rdzv_configs.items() if k not in ("is_host", "rank")}, os.environ)
    env = node_environment(count * workers)
    if nodes.max == 1:
        return Placement(_spec(task, ctx, join, workers, env))
    are_separate = bool(parse_count(SEPARATE_FOLDERS, os.environ.get(SEPARATE_FOLDERS) or 0))
    hint = f" They share a working directory, which pods do not: {SEPARATE_FOLDERS}=1 gives each its own."
    logger.warning(
        "nnodes=%r, but no operator started this process (no PET_* variables): simulating %s on this machine. "
        "%s picks another count.%s",
        *(config.nnodes, f"{count} nodes" if count > 1 else "1 node", LOCAL_NODES),
        hint if count > 1 and not are_separate else "",
    )
    joins = [
        replace(join, name=f"node-{i}", number=i, hosts_store=i == 0, takes_rank_zero=i == 0) for i in range(count)
    ]
    specs = [_spec(task, ctx, each, workers, env | own) for each, own in zip(joins, gpus, strict=True)]
    if are_separate:
        specs[1:] = [replace(spec, own_folder=ctx.file_access.get_random_local_path()) for spec in specs[1:]]
    return Placement(replace(specs[0], simulated=specs[1:], starts_etcd=backend == "etcd-v3"))


def _share_gpus(nodes: int, workers: int, needed: bool) -> list[dict[str, str]]:
    """Each simulated node's own devices, so that `LOCAL_RANK` picks a different one on each."""
    gpus = count_gpus() if nodes > 1 else 0
    if gpus >= nodes * workers:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = visible if visible != [""] else [str(index) for index in range(gpus)]
        return [{"CUDA_VISIBLE_DEVICES": ",".join(names[i * workers : (i + 1) * workers])} for i in range(nodes)]
    if gpus and needed:
        raise SetupError(_too_many(nodes, workers, f"each needs a GPU and this machine has {gpus}"))
    return [{} for _ in range(nodes)]


def _too_many(nodes: int, workers: int, why: str) -> str:
    return f"Cannot simulate {nodes} nodes of {workers} workers here: {why}. Set {LOCAL_NODES} to a smaller count."


def _spec(task: TaskFacts, ctx: FlyteContext, join: JoinSpec, workers: int, env: dict[str, str]) -> Spec:
    config, grace = task.config, os.environ.get(GRACE)
    return Spec(
        join=replace(join, grace=min(parse_count(GRACE, grace), LONGEST_WAIT)) if grace else join,
        nproc=workers,
        env=env,
        start_method=config.start_method,
        libraries=WORKER_LIBRARIES,
        preload=config.preload,
        hang_timeout=None if config.hang_timeout is None else float(config.hang_timeout),
        log_ranks=config.log_ranks,
        is_program=task.is_program,
        blob=None if config.checkpoint_path else blob_location(ctx),
        keeps_last_step=config.checkpoint_path is not None,
        uploads=UploadPolicy.parse(os.environ),
    )
