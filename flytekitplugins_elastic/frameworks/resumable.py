"""`resumable`, which picks the support for a library without importing any other."""

from __future__ import annotations

import os
from typing import Any

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def resumable(trainer: Any) -> Any:
    """Makes a Transformers or Lightning `Trainer` save as it trains and resume after any fault, and returns it.

    Outside an Elastic task the trainer is left as it is. For an `Accelerator` or a `Fabric`, the result is an
    object to put in a checkpoint's state.
    """
    from ..checkpoint.server.server import ADDRESS_VARIABLE  # Not above: a task is serialized without torch.

    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(trainer).__mro__}
    is_in_task = ADDRESS_VARIABLE in os.environ
    if ("transformers", "Trainer") in kinds:
        from . import transformers_trainer

        return transformers_trainer.make_resumable(trainer) if is_in_task else trainer
    if any((package, "Trainer") in kinds for package in _LIGHTNING):
        from . import lightning_trainer

        return lightning_trainer.make_resumable(trainer) if is_in_task else trainer
    if ("accelerate", "Accelerator") in kinds:
        from .accelerator import AcceleratorState

        return AcceleratorState(trainer)
    if any((package, "Fabric") in kinds for package in _LIGHTNING):
        from .fabric import FabricState

        return FabricState(trainer)
    raise TypeError(
        f"resumable got a {type(trainer).__qualname__}: give it a Trainer of Transformers or Lightning, an Accelerator "
        "or a Fabric. In a loop of your own, call checkpoint.save and checkpoint.load."
    )
