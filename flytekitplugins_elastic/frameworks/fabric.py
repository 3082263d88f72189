"""`resumable` for a Fabric: the models, optimizers and loaders that it has set up, and the place in each loader."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from typing import Any

from .lightning_strategy import data_parallel_size, refuse_strategy
from .own_loop import Loader, LoopState
from .patches import class_names, refuse, wrap
from .position import Position, Saved

_WRAPPERS = {"_FabricModule", "_FabricOptimizer", "_FabricDataLoader"}


class FabricState(LoopState):
    def __init__(self, fabric: Any) -> None:
        super().__init__()
        refuse_strategy(fabric.strategy)
        self._fabric = fabric
        self._take_up(_set_up_so_far(fabric))
        for method in ("setup", "setup_module", "setup_optimizers", "setup_dataloaders"):
            wrap(fabric, method, self._set_up)

    def _set_up(self, set_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = set_up(*args, **kwargs)
        self._take_up(made if isinstance(made, list | tuple) else [made])
        return made

    def _take_up(self, wrappers: Iterable[Any]) -> None:
        ranks = data_parallel_size(self._fabric.strategy)
        for wrapper in wrappers:
            names = class_names(wrapper)
            if "_FabricModule" in names:
                self._add_model(wrapper._forward_module)
            elif "_FabricOptimizer" in names:
                self._add_optimizer(wrapper.optimizer)
            elif "_FabricDataLoader" in names:
                self._loaders.append(_FabricLoader(wrapper, ranks))

    def _others(self) -> dict[str, Any]:
        return {"precision": [self._fabric.strategy.precision]}


def _set_up_so_far(fabric: Any) -> list[Any]:
    """A Fabric keeps no list of them. They are put in an order that every start finds again."""
    gc.collect()
    kinds = {kind for kind in set(map(type, gc.get_objects())) if _WRAPPERS & {base.__name__ for base in kind.__mro__}}
    found: dict[str, Any] = {}
    for wrapper in (each for each in gc.get_objects() if type(each) in kinds):
        if getattr(wrapper, "_strategy", fabric.strategy) is not fabric.strategy:
            continue
        if found.setdefault(_signature(wrapper), wrapper) is not wrapper:
            refuse("two models, optimizers or loaders that look alike", "call resumable(fabric) before fabric.setup")
    return [found[signature] for signature in sorted(found)]


def _signature(wrapper: Any) -> str:
    if "_FabricDataLoader" in class_names(wrapper):
        dataset = wrapper.dataset
        return f"loader {type(dataset).__name__} {len(dataset) if hasattr(dataset, '__len__') else None}"
    if "_FabricModule" in class_names(wrapper):
        return f"model {[(name, *weight.shape) for name, weight in wrapper.module.named_parameters()]}"
    shapes = [tuple(weight.shape) for group in wrapper.param_groups for weight in group["params"]]
    return f"optimizer {type(wrapper.optimizer).__name__} {shapes}"


class _FabricLoader(Loader):
    def __init__(self, loader: Any, ranks: int) -> None:
        self._loader, self._position = loader, Position(loader._dataloader, ranks, ahead=0)
        loader._dataloader, self.samples = self._position.tracked, self._position.stride

    def state(self, generators_now: bytes) -> Saved:
        position, epochs = self._position, self._loader._num_iter_calls
        if position.is_iterated:
            return position.state(position.fetched, generators_now) | {"epoch": epochs - 1}
        return position.state(None) | {"epoch": epochs}

    def resume(self, saved: Saved, is_own: bool) -> None:
        self._loader._num_iter_calls = saved["epoch"]
        self._position.resume(saved, is_own)
