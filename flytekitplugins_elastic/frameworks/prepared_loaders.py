"""Follows a loader that Accelerate has prepared, by way of the plain one inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .global_batch import may_change_size
from .patches import refuse
from .position import Position
from .ranks import world_size


def refuse_setup(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("MEGATRON_LM", "XLA"):
        refuse({"MEGATRON_LM": "Megatron-LM"}.get(kind, kind))
    if kind == "DEEPSPEED" and accelerator.state.backend is None and may_change_size():
        refuse(
            "a range of nodes while Accelerate has no backend, so that each rank takes itself for the only one",
            'on CPUs, begin with PartialState(backend="gloo"), as examples/with_deepspeed.py does',
        )
    if kind == "FSDP" and not accelerator.is_fsdp2:
        refuse("FSDP1", "set fsdp_version to 2")


def is_dispatcher(loader: Any) -> bool:
    """Rank 0 alone reads from such a loader, and sends the others their batches."""
    return type(loader).__name__ == "DataLoaderDispatcher"


def fetches_per_batch(loader: Any) -> int:
    return int(loader.state.num_processes) if is_dispatcher(loader) and not loader.split_batches else 1


def follow(loader: Any, ahead: int) -> Position:
    """Accelerate itself loads one batch more than the `ahead` that its user has taken."""
    from .padding import pad_with_own_rows  # Not above: it imports Accelerate.

    pad_with_own_rows(loader)
    inner = loader.base_dataloader
    splits = getattr(inner.batch_sampler, "split_batches", False)
    ranks = 1 if is_dispatcher(loader) or splits else world_size()
    position = Position(inner, ranks, (ahead + 1) * fetches_per_batch(loader))
    loader.base_dataloader = position.tracked
    return position


def leave_out_an_epoch(loader: Any) -> None:
    """Its next iterator is empty. An empty loader inside would not do, since a dispatcher takes that for an error."""
    kind, set_class = type(loader), vars(object)["__class__"].__set__  # The loader's own `__class__` is a disguise.

    def iterate(_: Any) -> Iterator[Any]:
        set_class(loader, kind)
        return iter(())

    set_class(loader, type(kind.__name__, (kind,), {"__iter__": iterate}))
