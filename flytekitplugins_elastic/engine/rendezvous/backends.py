"""Picks the backend for a job."""

from __future__ import annotations

from ..spec import JoinSpec
from .c10d_endpoint import EndpointMembership
from .c10d_ledger import LedgerMembership
from .membership import Membership, SoloMembership, ViewCallback
from .torch_adapter import TorchAdapter


def open_membership(spec: JoinSpec, listener: ViewCallback) -> Membership:
    if spec.create_handler:
        return TorchAdapter(spec, listener)
    if not spec.endpoint:
        return SoloMembership(spec, listener)
    if spec.backend == "etcd-v3":
        from .etcd import EtcdMembership  # Only a job that uses the client pays for it.

        return EtcdMembership(spec, listener)
    if spec.fails_over and spec.ledger:
        return LedgerMembership(spec, listener, spec.ledger)
    return EndpointMembership(spec, listener)
