"""In a standby, wraps a Trainer's model in DDP before the pause. A Trainer would do so only after a resume has begun.

DDP connects the ranks and sends each of them every weight, which takes longer than the rest of a resume.
"""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Callable
from typing import Any

from torch import nn

from ..system import pause
from .patches import Method, replaced, wrapped


class EarlyWrapper:
    def __init__(self, ddp: nn.parallel.DistributedDataParallel, options: Callable[[], object]) -> None:
        """`options` gives a copy of those that the Trainer would pass to DDP now."""
        self._ddp: Any = ddp
        self._options, self._made_from = options, (_tensors_of(ddp.module), options())

    def take(self, model: nn.Module) -> Any:
        """Once, and only if it is what the Trainer would make now.

        A hook may have pruned, frozen or added to the model since. Transformers 4 turns gradient checkpointing on only
        in `train`, and then gives DDP other options.
        """
        ddp, self._ddp = self._ddp, None
        if ddp is None or (ddp.module is model and (_tensors_of(model), self._options()) == self._made_from):
            return ddp
        ddp._remove_autograd_hooks()
        del ddp
        gc.collect()  # Its buckets are as large as the gradients.
        return None


def for_transformers(trainer: Any, stack: contextlib.ExitStack) -> None:
    accelerator, model = trainer.accelerator, trainer.model
    if not pause.began_as_standby() or not _is_plain_ddp(trainer) or trainer._wrap_model(model) is not model:
        return
    with replaced(accelerator, native_amp=False, _models=[]):  # The rest of `prepare_model` comes at its usual time.
        ddp = accelerator.prepare_model(model)
    if not isinstance(ddp, nn.parallel.DistributedDataParallel):
        return
    early = EarlyWrapper(ddp, lambda: copy.copy(accelerator.ddp_handler))

    def prepare(prepare_model: Method, given: nn.Module, *args: Any, **options: Any) -> Any:
        is_for_training = given is model and not args and not options.get("evaluation_mode")
        if not is_for_training or (wrapper := early.take(given)) is None:
            return prepare_model(given, *args, **options)
        prepare_model(given, device_placement=False, evaluation_mode=True)
        vars(given).pop("_is_accelerate_prepared", None)  # Or a later Trainer would train this model without DDP.
        return wrapper

    stack.enter_context(wrapped(accelerator, "prepare_model", prepare))


def for_lightning(trainer: Any, stack: contextlib.ExitStack) -> None:
    strategy = trainer.strategy
    if type(strategy).__name__ != "DDPStrategy" or strategy._layer_sync:
        return
    trainer.precision_plugin.convert_module(strategy.model)
    strategy.model_to_device()
    early = EarlyWrapper(strategy._setup_model(strategy.model), lambda: dict(strategy._ddp_kwargs))
    stack.enter_context(wrapped(strategy, "_setup_model", lambda set_up, model: early.take(model) or set_up(model)))


def _is_plain_ddp(trainer: Any) -> bool:
    accelerator, model = trainer.accelerator, trainer.model
    return (
        accelerator.distributed_type.value.startswith("MULTI_")
        and accelerator.state.dynamo_plugin.backend.value == "NO"
        and accelerator.mixed_precision != "fp8"
        and not accelerator.parallelism_config
        and trainer.model_init is None
        and trainer.model_wrapped is model
        and not getattr(model, "_is_accelerate_prepared", False)
        and not any(hasattr(parameter, "to_local") for parameter in model.parameters())
    )


def _tensors_of(model: nn.Module) -> list[tuple[Any, ...]]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [(name, id(each), each.shape, each.dtype, each.device, each.requires_grad) for name, each in tensors]
