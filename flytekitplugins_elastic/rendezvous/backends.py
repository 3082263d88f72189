"""Picks the backend for a job. Each is imported only when it is used."""

from __future__ import annotations

from .foreign import ForeignMembership, HandlerCreator, find_creator
from .membership import JoinSpec, Membership, SoloMembership


def open_membership(spec: JoinSpec, creator: HandlerCreator | None = None) -> Membership:
    if not spec.endpoint:
        return SoloMembership(spec)
    if spec.backend in ("c10d", "static"):
        from .c10d import C10dMembership

        return C10dMembership(spec)
    if spec.backend == "etcd-v3":
        from .etcd import EtcdMembership

        return EtcdMembership(spec)
    return ForeignMembership(spec, creator or find_creator(spec.backend))
