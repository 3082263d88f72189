"""What DDP does differently in a worker's first step, or on each rank, and a resume has to match."""

from __future__ import annotations

import gc
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .patches import Method, class_names, refuse, wrapped
from .ranks import largest, world_size


def prepare(model: nn.Module) -> list[nn.Parameter]:
    """Before the first step. It gives the parameters that DDP leaves out because they are frozen."""
    if world_size() == 1 or (ddp := _wrapper_of(model)) is None:
        return []
    if any(class_names(state) & {"PowerSGDState", "PostLocalSGDState"} for _, state in ddp._comm_hooks):
        refuse("DDP's PowerSGD and post-local SGD hooks, which keep a state on each rank", "compress to bf16")
    _settle_buckets(ddp)
    return [parameter for parameter in ddp.parameters() if not parameter.requires_grad]


def without_first_broadcast(model: nn.Module) -> AbstractContextManager[None]:
    """For a resume that gives every rank the model's state dict anyway. DDP would first send each of them rank 0's."""

    def wrap_model(init: Method, ddp: Any, module: nn.Module, *args: Any, **options: Any) -> None:
        # Buffers that are not saved are sent before the first forward pass, unless that option says otherwise.
        if module is model and "forward_sync_buffers" not in options:
            saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
            options.setdefault("init_sync", not saved.issuperset(map(id, model.parameters())))
        init(ddp, module, *args, **options)

    return wrapped(nn.parallel.DistributedDataParallel, "__init__", wrap_model)


def average_gradients(left_out: list[nn.Parameter]) -> None:
    """Of those that have been unfrozen since. Each rank would train a copy of its own, and only one would be saved."""
    if not (unfrozen := [parameter for parameter in left_out if parameter.requires_grad]):
        return
    for parameter, is_used in zip(unfrozen, largest([each.grad is not None for each in unfrozen]), strict=True):
        if is_used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(world_size()))


def _settle_buckets(ddp: Any) -> None:
    """Has DDP choose its final buckets now, from a step in which every gradient is zero.

    It would choose them after the first real step, which each restart has again. Other buckets round the sums of
    three or more ranks differently.
    """
    if world_size() < 3 or ddp.find_unused_parameters or ddp.static_graph or ddp._has_rebuilt_buckets:
        return
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    if any(getattr(each, "sparse", None) is True for each in ddp.modules()) or any(p.grad is not None for p in trained):
        return

    def touch_all(*_: Any) -> Any:  # Gradients then come from the last parameter to the first, as DDP expects.
        return sum(parameter.sum().real.float() * 0 for parameter in trained)

    syncs, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
    with wrapped(ddp, "_run_ddp_forward", touch_all), torch.enable_grad():
        nn.parallel.DistributedDataParallel.forward(ddp, None).backward()  # With `device_ids`, it needs an input.
    ddp.require_backward_grad_sync = syncs
    ddp.zero_grad()


def _wrapper_of(model: nn.Module) -> Any:
    """Accelerate keeps only the module inside. A search of all objects may also find an earlier run's wrapper."""
    layers = dict.fromkeys(model.modules())
    if own := next((each for each in layers if isinstance(each, nn.parallel.DistributedDataParallel)), None):
        return own
    wrappers = (each for each in gc.get_objects() if nn.parallel.DistributedDataParallel in type(each).__mro__)
    return next((wrapper for wrapper in wrappers if getattr(wrapper, "module", None) in layers), None)


def statistics(model: nn.Module) -> list[torch.Tensor]:
    """Batch norm's, which each rank updates from its own batches. A node would save only its first rank's."""
    found = (getattr(module, name, None) for module in model.modules() for name in ("running_mean", "running_var"))
    return [tensor for tensor in found if type(tensor) is torch.Tensor]


def restore_statistics(model: nn.Module, saved: list[torch.Tensor]) -> None:
    for tensor, values in zip(statistics(model), saved, strict=True):
        tensor.copy_(values)
