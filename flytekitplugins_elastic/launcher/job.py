"""Turns the flags into a spec and into work."""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import socket
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checkpoint.format.location import any_filesystem
from ..cluster.operator import OperatorEnvironment
from ..config import LONGEST_WAIT, Elastic, NodeRange, parse_count
from ..engine import Spec, Work, checkpoint_path
from ..engine.agent.local_etcd import find_etcd
from ..engine.planning import SHARED_FOLDER, JobPlan, JobRequest, as_one_node, as_whole_job
from ..engine.secret import SECRET, new_secret
from ..engine.worker.programs import Program
from ..system.log import logger
from ..system.sockets import LOOPBACK, free_port
from .output import TorchrunOutput

WORKER_LIBRARIES = (
    "flytekitplugins_elastic.engine.worker.programs",
    "flytekitplugins_elastic.checkpoint.client.session",
)


def job_of(flags: argparse.Namespace, words: Sequence[str]) -> tuple[Spec, Work]:
    """Raises a `ValueError` or a `SetupError` that names what is wrong."""
    nodes, program = _nodes(flags), _program(flags).confirmed()
    config = Elastic(
        nproc_per_node=flags.nproc_per_node,
        start_method=flags.start_method,
        monitor_interval=flags.monitor_interval,
        max_restarts=flags.max_restarts,
        hang_timeout=flags.hang_timeout,
        preload=tuple(filter(None, flags.preload.split(","))),
        checkpoint_path=flags.checkpoint_path,
        standby=flags.standby,
        may_change=[name.strip() for given in flags.may_change for name in given.split(",") if name.strip()],
    )
    if (program.form, config.start_method) == ("executable", "warm"):  # It would import torch for nothing.
        config = replace(config, start_method="forkserver")
    request = JobRequest(flags.script, config, WORKER_LIBRARIES, any_filesystem, is_program=True)
    plan = _plan(flags, words, request, nodes)
    spec, join = plan.spec, plan.spec.join
    if flags.shutdown_timeout:
        join = join.with_grace(min(parse_count("--shutdown-timeout", flags.shutdown_timeout), LONGEST_WAIT))
    # Two jobs that have no name must not pass for one in a checkpoint_path.
    claimant = f"{join.job_id}-{join.command[:8]}@{join.endpoint}" if join.command else join.job_id
    blob = request.lasting(checkpoint_path.of_command_line(config, flags.arguments), claimant)
    output = TorchrunOutput.parse(flags, join.job_id)
    spec = replace(spec, join=join, blob=blob, role=flags.role, output=output, outlasts_setup_errors=True)
    arguments = [*(["--local-rank=${local_rank}"] if flags.pass_local_rank else []), *flags.arguments]

    def prepare() -> Callable[[], object]:
        plan.check_fitness()  # After it has joined, so that the job can go on without it.
        return partial(program.run_with_macros, arguments)

    return spec, Work(prepare)


def _nodes(flags: argparse.Namespace) -> NodeRange:
    nodes = NodeRange.parse(flags.nnodes, "--nnodes")
    if flags.min_nodes:
        nodes = NodeRange.parse(
            f"{parse_count('--min-nodes', flags.min_nodes, least=1)}:{nodes.max}", "--min-nodes:--nnodes"
        )
    if flags.standalone and nodes.min > 1:
        raise ValueError(f"--standalone runs one node, so --nnodes cannot be {flags.nnodes}.")
    return NodeRange(1, 1) if flags.standalone and not flags.with_etcd else nodes


def _program(flags: argparse.Namespace) -> Program:
    if flags.no_python and not flags.run_path:
        return Program("executable", flags.script)
    is_module = flags.module and not flags.run_path
    if (python := os.environ.get("PYTHON_EXEC", sys.executable)) != sys.executable and not flags.run_path:
        return Program("executable", python, first_arguments=("-u", *["-m"] * is_module, flags.script))
    if is_module:
        return Program("module", flags.script)
    return Program("script", flags.script, (os.path.dirname(os.path.realpath(flags.script)),))


def _plan(flags: argparse.Namespace, words: Sequence[str], request: JobRequest, nodes: NodeRange) -> JobPlan:
    backend, endpoint, job_id = flags.rdzv_backend, flags.rdzv_endpoint, flags.rdzv_id
    secret = new_secret() if flags.with_etcd else ""
    if flags.with_etcd:
        backend, endpoint, job_id = "etcd-v3", f"http://{LOOPBACK}:{free_port()}", job_id or uuid.uuid4().hex[:8]
        _announce_etcd(flags, words, endpoint, job_id, secret)
    elif flags.standalone or (nodes.max == 1 and backend in ("static", "c10d")):
        return as_whole_job(request, job_id if job_id and not flags.standalone else str(uuid.uuid4()))
    elif not job_id and (backend == "etcd-v3" or os.environ.get(SHARED_FOLDER)):
        raise ValueError(
            "Jobs that share a store are told apart by their names: give this one an --rdzv-id of its own."
        )
    rank = flags.node_rank or ("0" if backend == "static" else "")
    configs = flags.rdzv_conf
    if backend == "static" and nodes.min < nodes.max and flags.min_nodes:  # The same address can serve a range.
        backend, configs = "c10d", f"is_host={rank == '0'},{configs}"
    variables = {
        "PET_NNODES": str(nodes),
        "PET_RDZV_BACKEND": backend,
        "PET_RDZV_ENDPOINT": endpoint or "",
        "PET_MASTER_ADDR": "" if endpoint else flags.master_addr,
        "PET_MASTER_PORT": flags.master_port,
        "PET_RDZV_CONF": configs,
        "PET_NODE_RANK": rank,
        "PET_LOCAL_ADDR": flags.local_addr or "",
    }
    operator = OperatorEnvironment.read(variables, socket.gethostname())
    assert operator is not None, "it has PET_NNODES"
    job_id = job_id or "none"
    plan = as_one_node(request, replace(operator, rdzv_id=job_id), job_id, _command(flags), secret)
    # A scheduler that gives a count starts that many nodes, and needs each of them to exit with 0.
    is_counted = bool(rank) and ":" not in flags.nnodes and not os.environ.get(SHARED_FOLDER)
    join = replace(plan.spec.join, awaits_every_number=is_counted and nodes.max > 1)
    if flags.with_etcd:
        join = replace(join, expected_nodes=nodes.min)
    return replace(plan, spec=replace(plan.spec, join=join, starts_etcd=flags.with_etcd))


def _command(flags: argparse.Namespace) -> list[str]:
    """Every project has a train.py, and each node may keep it in another folder."""
    script = Path(flags.script)
    source = script.read_bytes() if script.is_file() and os.access(script, os.R_OK) else b""
    return [script.name, hashlib.sha256(source).hexdigest(), flags.checkpoint_path or "", *flags.arguments]


def _announce_etcd(flags: argparse.Namespace, words: Sequence[str], endpoint: str, job_id: str, secret: str) -> None:
    if flags.rdzv_endpoint:
        raise ValueError("--with-etcd picks its own address: leave --rdzv-endpoint out.")
    if not find_etcd():
        raise ValueError("--with-etcd needs `etcd` on PATH: install Debian's etcd-server, or conda-forge's etcd.")
    count = len(words) - len(flags.arguments) - 1
    own = [word for word in words[:count] if word.replace("_", "-") not in ("--with-etcd", "--standalone")]
    meeting = ["--rdzv-backend=etcd-v3", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={job_id}"]
    command = ["env", f"{SECRET}={secret}", "flyte-elastic", "run", *own, *meeting, *words[count:]]
    logger.info("to add a node, run: %s", shlex.join(command))
