"""`resumable`, which picks the support for a library without importing any other."""

from __future__ import annotations

import os
import sys
from typing import Any

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_OLDEST = {"transformers": "4.57", **dict.fromkeys(_LIGHTNING, "2.5")}


def resumable(trainer: Any, *, name: str | None = None, every: int | None = None, hold_batch: bool = True) -> Any:
    """Makes a Transformers or Lightning `Trainer` save as it trains and resume after any fault, and returns it.

    It saves as often as costs under 2% of the time, or else after `every` steps.

    Outside an Elastic task the trainer is left as it is. For an `Accelerator` or a `Fabric`, the result is an
    object to put in a checkpoint's state.
    """
    from ..checkpoint.server.server import ADDRESS_VARIABLE  # Not above: a task is serialized without torch.
    from .options import DEFAULTS, RunOptions
    from .patches import require_version

    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(trainer).__mro__}
    is_in_task = ADDRESS_VARIABLE in os.environ
    options = RunOptions(every=every, name=name, hold_batch=hold_batch)
    for package in _OLDEST.keys() & {package for package, _ in kinds}:
        require_version(package, sys.modules[package].__version__, _OLDEST[package])
    if ("transformers", "Trainer") in kinds:
        from . import transformers_predict, transformers_trainer

        for support in (transformers_trainer, transformers_predict) if is_in_task else ():
            support.make_resumable(trainer, options)
        return trainer
    if any((package, "Trainer") in kinds for package in _LIGHTNING):
        from . import lightning_predict, lightning_trainer

        for support in (lightning_trainer, lightning_predict) if is_in_task else ():
            support.make_resumable(trainer, options)
        return trainer
    if options != DEFAULTS:
        raise TypeError(
            "`name`, `every` and `hold_batch` are for a Trainer. In a loop of your own, call checkpoint.save as often "
            "as you like."
        )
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
