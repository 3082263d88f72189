"""Faults in torch that a worker steps around, as soon as torch is loaded."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from itertools import count
from typing import Any

from .imports import hook


def apply() -> None:
    """It does not import torch, since the program may have variables to set first."""

    def after_torch(module: str, names: Sequence[str], importer: str) -> hook.AfterImport | None:
        if "torch" in sys.modules or module.partition(".")[0] != "torch":
            return None
        return lambda _: _apply(agents_port) if "torch" in sys.modules else None

    agents_port = os.environ.get("MASTER_PORT")
    if "torch" in sys.modules:
        _apply(agents_port)
    else:
        hook.listen(after_torch)


def _apply(agents_port: str | None) -> None:
    _keep_process_groups_of_ddp()
    _let_mkl_detect_the_cpu()
    _give_each_rendezvous_a_store(agents_port)


def _keep_process_groups_of_ddp() -> None:
    """Avoids a deadlock in torch that ends many a function with `destroy_process_group()`.

    DDP then holds the group's last reference. Freeing it joins gloo's threads with the GIL held,
    while one of them may still need the GIL to free the last gradient.
    """
    import torch

    kept = set()

    def keep(parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel):
            kept.add(vars(parent).get("process_group"))

    torch.nn.modules.module.register_module_module_registration_hook(keep)


def _let_mkl_detect_the_cpu() -> None:
    """MKL does so in its first vector function, and a second thread that looks meanwhile picks a less exact kernel.

    Every restart has such a first call, so a job that restarts often would drift from an undisturbed one.
    See https://github.com/pytorch/pytorch/issues/188792.
    """
    import torch

    torch.ones(1, dtype=torch.float32, device="cpu").sqrt()  # One element takes one thread.


def _give_each_rendezvous_a_store(agents_port: str | None) -> None:
    """torch takes any address for the agent's store, and a second process group finds the first one's keys there."""
    from torch.distributed import PrefixStore, TCPStore

    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    connect, numbers = rendezvous._create_c10d_store, count()

    def create_store(host: str, port: int, rank: int, world_size: int, timeout: Any, *args: Any, **kwargs: Any) -> Any:
        if str(port) == agents_port or not 0 <= port < 2**16:
            store = connect(host, port, rank, world_size, timeout, *args, **kwargs)
        else:
            store = TCPStore(host, port, world_size, is_master=rank == 0, timeout=timeout, multi_tenant=True)
        if str(world_size) != os.environ.get("WORLD_SIZE"):  # The ranks that stay out would lose count.
            return store
        return PrefixStore(f"rendezvous-{number}", store) if (number := next(numbers)) else store

    rendezvous._create_c10d_store = create_store
