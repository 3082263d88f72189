"""Looks a backend up in torch's registry of rendezvous handlers."""

from __future__ import annotations

from collections.abc import Callable

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters, rendezvous_handler_registry

from ..config import BUILT_IN_BACKENDS


def find_creator(backend: str) -> Callable[[RendezvousParameters], RendezvousHandler]:
    registered = rendezvous_handler_registry._registry  # It has no public look-up.
    if backend not in registered:
        names = ", ".join(sorted({*registered, *BUILT_IN_BACKENDS}))
        raise ValueError(f"rdzv_backend={backend!r} is not in torch's handler registry: register it, or use {names}.")
    return registered[backend]
