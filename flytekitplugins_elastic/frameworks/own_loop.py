"""The state of a hand-written loop on an Accelerator or a Fabric."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from ..checkpoint.format.modules import unwrap
from . import ddp, generators, global_batch, ranks
from .patches import refuse_optimizers
from .position import Saved


class Loader(ABC):
    """A library's wrapper of a loader, which counts epochs by itself."""

    samples: int
    """In each of its batches, over all ranks."""

    @abstractmethod
    def state(self, generators_now: bytes) -> Saved: ...

    @abstractmethod
    def resume(self, saved: Saved, is_own: bool) -> None: ...


class LoopState(ABC):
    """`state_dict` is a collective, so every rank has to save, as `checkpoint.save` asks anyway."""

    def __init__(self) -> None:
        self._models: list[nn.Module] = []
        self._saved_models: list[Any] = []
        """What stands for each of them in the state."""
        self._optimizers: list[Any] = []
        self._loaders: list[Loader] = []

    def _add_model(self, model: nn.Module, saved: Any = None) -> None:
        ddp.prepare(model)
        self._models.append(model)
        self._saved_models.append(model if saved is None else saved)

    def _add_optimizer(self, optimizer: Any) -> None:
        refuse_optimizers([optimizer])
        self._optimizers.append(optimizer)

    @abstractmethod
    def _others(self) -> dict[str, Any]:
        """Objects with a state_dict, and plain values."""

    def state_dict(self) -> dict[str, Any]:
        now = generators.capture()
        own = {
            "generators": now,
            "loaders": [loader.state(now) | {"samples": loader.samples} for loader in self._loaders],
            "statistics": [ddp.statistics(model) for model in self._models],
        }
        shared = {"models": self._saved_models, "optimizers": self._optimizers, **self._others()}
        return shared | {"ranks": ranks.gather(ranks.pack(own))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`load(into=)` has restored the objects by now. Without it, their places hold state dicts."""
        own, is_own = ranks.unpack(state["ranks"])
        objects = {"models": self._saved_models, "optimizers": self._optimizers, **self._others()}
        _check_count("loaders", self._loaders, own["loaders"])
        for kind, mine in objects.items():
            if isinstance(mine, list):
                _check_count(kind, mine, state[kind])
                for target, value in zip(mine, state[kind], strict=True):
                    if value is not target:
                        (unwrap(target) if isinstance(target, nn.Module) else target).load_state_dict(value)
        for model, statistics in zip(self._models, own["statistics"], strict=True):
            ddp.restore_statistics(model, statistics)
        for loader, saved in zip(self._loaders, own["loaders"], strict=True):
            loader.resume(saved, is_own)
        if self._loaders:  # The first is for training, as a rule.
            now = self._loaders[0].samples
            global_batch.tell_change(own["loaders"][0].get("samples", now), now, per="batch of the loader")
        if is_own:
            generators.restore(own["generators"])


def _check_count(kind: str, mine: list[Any], saved: list[Any]) -> None:
    if len(mine) != len(saved):
        raise ValueError(f"it has {len(mine)} {kind}, and {len(saved)} were saved. Set all up before `load`")
