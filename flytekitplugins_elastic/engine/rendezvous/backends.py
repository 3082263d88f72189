"""Picks the backend for a job."""

from __future__ import annotations

import os
import socket

from torch.distributed.elastic.rendezvous import RendezvousParameters

from ...config import NodeRange, check_rdzv_configs
from .c10d import C10dMembership
from .handler import Rendezvous
from .membership import JoinSpec, Membership, SoloMembership
from .torch_adapter import HandlerCreator, TorchAdapter, find_creator


def open_membership(spec: JoinSpec, creator: HandlerCreator | None = None) -> Membership:
    if not spec.endpoint:
        return SoloMembership(spec)
    if spec.backend in ("c10d", "static"):
        return C10dMembership(spec)
    if spec.backend == "etcd-v3":
        from .etcd import EtcdMembership  # Only a job that uses the client pays for it.

        return EtcdMembership(spec)
    return TorchAdapter(spec, creator or find_creator(spec.backend))


def handler_for_torchrun(parameters: RendezvousParameters) -> Rendezvous:
    check_rdzv_configs(parameters.backend, parameters.config)
    if not parameters.endpoint:
        raise ValueError(f"The {parameters.backend} backend needs --rdzv-endpoint=host:port.")
    spec = JoinSpec(
        job_id=parameters.run_id,
        nodes=NodeRange(parameters.min_nodes, parameters.max_nodes),
        name=f"{socket.gethostname()}-{os.getpid()}",
        backend=parameters.backend,
        endpoint=parameters.endpoint,
        configs=parameters.config,
        local_addr=parameters.local_addr,
    )
    return Rendezvous(open_membership(spec))
