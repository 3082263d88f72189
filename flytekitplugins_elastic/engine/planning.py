"""Turns the options and the variables into a spec: for a job's only node, one of a cluster's, or all of them."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import socket
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoint.format.location import BlobLocation, Claimant, UploadPolicy
from ..cluster.operator import OperatorEnvironment
from ..config import (
    BUILT_IN_BACKENDS,
    LONGEST_WAIT,
    Elastic,
    NodeRange,
    check_rdzv_configs,
    check_standby,
    parse_count,
    parse_nproc,
    parse_switch,
)
from ..system.cuda import count_gpus
from ..system.log import logger
from ..system.sockets import LOOPBACK, free_port
from .agent.environment import count_workers, node_environment
from .agent.local_etcd import find_etcd
from .checkpoint_path import Run
from .output import Output
from .secret import SECRET, SecretFile, command_digest, given_secret, new_secret
from .spec import JoinSpec, NodeSetupError, Spec
from .worker.failures import SetupError

LOCAL_NODES = "FLYTE_ELASTIC_LOCAL_NODES"
SEPARATE_FOLDERS = "FLYTE_ELASTIC_SEPARATE_FOLDERS"
SHARED_FOLDER = "FLYTE_ELASTIC_SHARED_FOLDER"
GRACE = "FLYTE_ELASTIC_GRACE_SECONDS"
MAX_LOCAL_WORKERS = 64
CONTAINER_SHARED_MEMORY = 64 << 20

_calls_by_hand: Counter[str] = Counter()


@dataclass(frozen=True)
class Attempt:
    """One attempt of a task on a cluster."""

    execution: str
    output_prefix: str

    @property
    def job_id(self) -> str:
        """The execution's name is shared by its nodes and retries. The output prefix is not."""
        return f"{self.execution}-{hashlib.sha256(self.output_prefix.encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class JobRequest:
    """What a front end knows of the work, and of where it runs."""

    name: str
    config: Elastic
    libraries: Sequence[str]
    filesystem: Callable[[str], Any]
    attempt: Attempt | None = None
    shared_prefix: str | None = None
    """In a store that every node reaches."""
    checkpoints: BlobLocation | None = None
    """The front end's own place for them, which `checkpoint_path` overrules."""
    wants_gpus: bool = False
    is_program: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    """For workers, where the environment has no value of its own."""

    def shared(self, name: str) -> BlobLocation | None:
        return BlobLocation(self.filesystem, f"{self.shared_prefix.rstrip('/')}/{name}") if self.shared_prefix else None

    def lasting(self, run: Run | None, job_id: str) -> BlobLocation | None:
        """A retry has another job id, and its checkpoint folders show which job it follows."""
        if run and self.attempt and "://" not in run.folder:
            _mind_own_disk(run.folder)
        own = self.checkpoints if self.attempt else None
        claimant = Claimant(job_id, own.folder, own.previous) if own else Claimant(job_id)
        return BlobLocation(self.filesystem, run.folder, claimant=replace(claimant, inputs=run.inputs)) if run else None


@dataclass(frozen=True)
class JobPlan:
    spec: Spec
    is_local: bool = True
    """Whether this call owns the whole job, and so its store."""
    problem: str = ""
    """Why this node cannot run workers. Other nodes may be able to."""

    def check_fitness(self) -> None:
        if self.problem:
            raise NodeSetupError(self.problem)


def plan_job(request: JobRequest) -> JobPlan:
    config, nodes = request.config, NodeRange.parse(request.config.nnodes)
    operator = OperatorEnvironment.read(os.environ, socket.gethostname()) if nodes.max > 1 else None
    if operator:
        job_id = request.attempt.job_id if request.attempt else _job_id_by_hand(operator, request.name)
        command = () if request.attempt else (request.name, os.path.basename(sys.argv[0]), *sys.argv[1:])
        return as_one_node(request, operator, job_id, command)
    if nodes.max > 1 and request.attempt:
        raise SetupError(
            f"nnodes={config.nnodes!r}, but this pod has none of the operator's PET_* variables. Most likely Flyte's "
            "`pytorch` task plugin is not enabled, and it ran the task as one plain pod: `flyte-elastic doctor` checks."
        )
    plan = as_whole_job(request, _local_job_id(uuid.uuid4().hex[:8], request.name))
    if (join := plan.spec.join).nodes.max > 1 and join.backend != "static":
        logger.info("to add a node, run: %s", _join_command(join))
    return plan


def _join_command(join: JoinSpec) -> str:
    variables = {
        SECRET: str(join.secret),
        "PET_NNODES": str(join.nodes),
        "PET_RDZV_BACKEND": join.backend,
        "PET_RDZV_ENDPOINT": join.endpoint,
        "PET_RDZV_ID": join.job_id.partition("/")[0],
    }
    return " ".join(
        [*(f"{k}={shlex.quote(v)}" for k, v in variables.items()), shlex.join([sys.executable, *sys.orig_argv[1:]])]
    )


def _job_id_by_hand(operator: OperatorEnvironment, task_name: str) -> str:
    job_id = _local_job_id(operator.rdzv_id or "none", task_name)
    _calls_by_hand[job_id] += 1
    return job_id if _calls_by_hand[job_id] == 1 else f"{job_id}-{_calls_by_hand[job_id]}"


def _local_job_id(rdzv_id: str, task_name: str) -> str:
    return f"{rdzv_id}/{task_name.rpartition('.')[2]}"


def as_one_node(
    request: JobRequest, operator: OperatorEnvironment, job_id: str, command: Sequence[str], secret: str = ""
) -> JobPlan:
    """`command` tells this job from others, if it has no name that does. `secret` overrules the environment's."""
    config = request.config
    backend = operator.backend or config.rdzv_backend
    nodes = operator.nodes or NodeRange.parse(config.nnodes)
    configs = {**config.rdzv_configs, **operator.rdzv_configs}
    check_rdzv_configs(backend, operator.rdzv_configs)
    check_standby(config.standby, backend)
    number = operator.pod_number if operator.node_rank is None else operator.node_rank
    if backend == "static":
        number = _static_rank(
            nodes, parse_count("rdzv_configs['rank']", configs["rank"]) if "rank" in configs else number
        )
    hosts_store = number == 0 if backend == "static" or operator.pod_name else None
    if "is_host" in configs and backend in BUILT_IN_BACKENDS:
        hosts_store = parse_switch("rdzv_configs['is_host']", configs["is_host"])
    store = replace(request, shared_prefix=os.environ.get(SHARED_FOLDER) or request.shared_prefix)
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
        ledger=store.shared(f"{job_id}.hosts"),
        secret=secret or _secret(store.shared(f"{job_id}.secret")),
        command=command_digest(command) if command and operator.rdzv_id in (None, "none") else "",
        local_addr=operator.local_addr,
        standby=config.standby,
    ).configured(configs, os.environ)
    nproc = parse_nproc(config.nproc_per_node)
    if isinstance(nproc, int):  # For a word, the operator's number only stands in.
        nproc = operator.nproc or nproc
    try:
        (workers, device), problem = count_workers(nproc), ""
    except NodeSetupError as error:
        workers, device, problem = 1, None, str(error)
    spec = _spec(request, replace(join, device=device), workers, node_environment(workers, request.variables))
    if operator.pod_name and request.attempt:
        spec = replace(spec, life_record=f"/dev/shm/flyte-elastic-{job_id}-{operator.pod_number}")
    return JobPlan(spec, is_local=False, problem=problem)


def _secret(folder: BlobLocation | None) -> str | SecretFile:
    secret = given_secret(os.environ) or (SecretFile(folder) if folder else "")
    if not secret:
        logger.info(
            "this job has no secret, so whoever reaches its ports can join it and read its checkpoints: "
            "give all its nodes one %s or %s",
            *(SECRET, SHARED_FOLDER),
        )
    return secret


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


def as_whole_job(request: JobRequest, job_id: str) -> JobPlan:
    config = request.config
    count = (nodes := NodeRange.parse(config.nnodes)).min
    if nodes.max > 1 and os.environ.get(LOCAL_NODES):
        count = parse_count(LOCAL_NODES, os.environ[LOCAL_NODES], least=1)
    nproc = parse_nproc(config.nproc_per_node)
    total, device = count_workers(nproc)
    workers = total if isinstance(nproc, int) else max(1, total // count)
    gpus = _share_gpus(count, workers, request.wants_gpus or nproc in ("gpu", "auto"))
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
        job_id=job_id,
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
        secret=new_secret(),
        device=device,
        standby=config.standby,
    ).configured({k: v for k, v in config.rdzv_configs.items() if k not in ("is_host", "rank")}, os.environ)
    env = node_environment(count * workers, request.variables)
    if nodes.max == 1:
        return JobPlan(_spec(request, join, workers, env))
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
    specs = [_spec(request, each, workers, env | own) for each, own in zip(joins, gpus, strict=True)]
    if are_separate:
        specs[1:] = [replace(spec, own_folder=_temporary_path("node")) for spec in specs[1:]]
    return JobPlan(replace(specs[0], simulated=specs[1:], starts_etcd=backend == "etcd-v3"))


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


def _spec(request: JobRequest, join: JoinSpec, workers: int, env: dict[str, str]) -> Spec:
    config, grace = request.config, os.environ.get(GRACE)
    if request.attempt and config.increase_shared_mem:
        _mind_shared_memory()
    return Spec(
        join=join.with_grace(min(parse_count(GRACE, grace), LONGEST_WAIT)) if grace else join,
        nproc=workers,
        env=env,
        start_method=config.start_method,
        libraries=request.libraries,
        preload=config.preload,
        hang_timeout=None if config.hang_timeout is None else float(config.hang_timeout),
        output=_output(request, join),
        is_program=request.is_program,
        blob=None if config.checkpoint_path else request.checkpoints,
        keeps_last_step=config.checkpoint_path is not None,
        uploads=UploadPolicy.parse(os.environ),
        extra_buffers=parse_count("FLYTE_ELASTIC_EXTRA_BUFFERS", os.environ.get("FLYTE_ELASTIC_EXTRA_BUFFERS") or 0),
    )


def _output(request: JobRequest, join: JoinSpec) -> Output:
    """The operator deletes a job's pods as it ends, and their logs with them, so those are always stored."""
    config = request.config
    store = request.shared(f"{join.job_id}.logs") if request.attempt else None
    if config.log_dir is not None:
        folder = os.path.join(os.path.abspath(os.path.expanduser(config.log_dir)), join.job_id.replace("/", "-"))
        return Output(config.log_ranks, folder, store)
    if store and join.nodes.max > 1:
        return Output(config.log_ranks, _temporary_path("logs"), store, is_temporary=True)
    return Output(config.log_ranks)


def _temporary_path(kind: str) -> str:
    return os.path.join(tempfile.gettempdir(), f"flyte-elastic-{kind}-{uuid.uuid4().hex}")


def _mind_own_disk(folder: str) -> None:
    nearest = next(path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path))
    if nearest.stat().st_dev == os.stat("/").st_dev:
        logger.warning("checkpoint_path %s is on no volume, so it ends with this pod: use a URI, or mount one", folder)


def _mind_shared_memory() -> None:
    """A task that names a PodTemplate gets none from us, since Flyte fails it if that template has one."""
    if shutil.disk_usage("/dev/shm").total <= CONTAINER_SHARED_MEMORY:
        logger.warning("/dev/shm has only 64 MiB, which DataLoader workers soon fill: mount more in the PodTemplate")
