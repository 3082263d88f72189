"""Faults in torch that a worker steps around before it runs the user's code."""

from __future__ import annotations


def apply() -> None:
    _keep_process_groups_of_ddp()
    _let_mkl_detect_the_cpu()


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
