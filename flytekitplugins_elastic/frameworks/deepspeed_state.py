"""A DeepSpeed engine's state, by parameter, so that it is kept and resharded like any other sharded state.

ZeRO joins parameters into flat buffers, and gives each rank a part of each. The cuts depend on the world size, and the
parameters do not. So what is saved of a buffer is the span of each parameter in it, which is a view and no copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint.format.modules import bare_name
from ..checkpoint.format.spans import Span
from . import adapters, global_batch, ranks
from .patches import class_names, refuse

_ELEMENTWISE = {
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD"),
    *("FusedAdam", "FusedLion", "DeepSpeedCPUAdagrad", "DeepSpeedCPUAdam", "DeepSpeedCPULion"),
}
"""The optimizers of torch and DeepSpeed whose state is some counters, and some numbers for each weight."""
_UNSAVED_FEATURES = ("compression_training", "curriculum_learning", "data_efficiency", "progressive_layer_drop")
_FLAT_WEIGHTS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
}
"""Under stages 1 and 2: each group's parameters, the buffer that they are views of, and this rank's float32 part."""
_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def is_engine(model: object) -> bool:
    return "DeepSpeedEngine" in class_names(model)


def savable_model(engine: Any) -> Any:
    _refuse_engine(engine)
    return PartitionedModel(engine) if engine.zero_optimization_stage() == 3 else adapters.savable(engine.module)


def refuse_a_fixed_batch(config: Any) -> None:
    """DeepSpeed would refuse it only once a node has come or gone. `config` is a dict, or a file's path."""
    from accelerate.utils import HfDeepSpeedConfig

    if global_batch.may_change_size() and HfDeepSpeedConfig(config).get_value("train_batch_size", "auto") != "auto":
        refuse("a number as DeepSpeed's train_batch_size when nnodes is a range", 'set it to "auto"')


def _refuse_engine(engine: Any) -> None:
    zero = engine.config.get("zero_optimization", {})
    offloads = [zero.get(name) or {} for name in ("offload_optimizer", "offload_param")]
    if engine.mpu is not None or engine.has_moe_layers or engine.dp_world_size != ranks.world_size():
        refuse("DeepSpeed's tensor, pipeline, sequence or expert parallelism", "use ZeRO alone")
    if any(each.get("device") == "nvme" or each.get("ratio", 1) < 1 or each.get("super_offload") for each in offloads):
        refuse("DeepSpeed's offloading to NVMe, partial offloading or SuperOffload", 'offload all to "cpu"')
    for name in [*filter(engine.config.get, _UNSAVED_FEATURES), *filter(zero.get, ["zenflow"])]:
        refuse(f"DeepSpeed's {name}", "leave it out of the configuration")


@dataclass(frozen=True)
class _Place:
    """This rank has `count` of a parameter's `length` elements, from `start` on. They are at `offset` in a buffer."""

    length: int
    start: int
    count: int
    offset: int

    def span_in(self, buffer: torch.Tensor) -> Span:
        return Span(buffer.detach()[self.offset : self.offset + self.count], self.start, self.length)


def _place_of(length: int, first: int, size: int, offset: int = 0) -> _Place:
    """The `size` elements at `offset` in a buffer begin with element `first` of a parameter, which may be negative."""
    start, end = (min(max(each, 0), length) for each in (first, first + size))
    return _Place(length, start, end - start, offset + start - first if end > start else 0)


def _stage_3_place(parameter: Any, offset: int = 0) -> _Place:
    size = parameter.ds_tensor.ds_numel
    return _place_of(parameter.ds_numel, ranks.rank() * size, size, offset)


class PartitionedModel:
    """Under stage 3, a parameter holds its values only while it is used."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        return {
            bare_name(name): _stage_3_place(each).span_in(each.ds_tensor) if hasattr(each, "ds_tensor") else each
            for name, each in self._tensors()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _check_names(state, self.state_dict())
        self._engine.empty_partition_cache()  # Small parameters stay gathered, and have the weights of before.
        if gather_again := getattr(self._engine.optimizer, "checkpoint_event_epilogue", None):
            gather_again()

    def _tensors(self) -> Iterator[tuple[str, Any]]:
        yield from self._engine.module.named_parameters()
        saved = self._engine.module.state_dict().keys()
        yield from ((name, buffer) for name, buffer in self._engine.module.named_buffers() if name in saved)


@dataclass(frozen=True)
class _Partition:
    """This rank's float32 weights of one buffer, which the optimizer inside ZeRO takes for one parameter."""

    group: int
    weights: torch.Tensor
    places: dict[str, _Place]


class ZeroOptimizer:
    """The float32 weights, the state of the optimizer inside, the loss scale and the engine's counters."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._zero, kind = engine, engine.optimizer, type(engine.optimizer).__name__
        if kind != _STAGE_3 and kind not in _FLAT_WEIGHTS:
            refuse(f"DeepSpeed with {kind} in the place of ZeRO's optimizer", "use ZeRO stage 1, 2 or 3")
        self._inner = self._zero.optimizer
        shipped = (each for each in type(self._inner).__mro__ if each.__module__.startswith(("torch.", "deepspeed.")))
        if next(shipped).__name__ not in _ELEMENTWISE:
            refuse(f"the optimizer {type(self._inner).__name__} under DeepSpeed", "use one such as AdamW")
        names = {id(parameter): bare_name(name) for name, parameter in engine.module.named_parameters()}
        self._partitions = [*(self._of_stage_3(names) if kind == _STAGE_3 else self._of_flat_weights(names))]
        if any(each.weights.dtype != torch.float32 for each in self._partitions):
            refuse("DeepSpeed's master weights in 16 bits", "leave them in float32")
        self._new: list[tuple[dict[str, Span], list[torch.Tensor]]] = []
        """Each set of spans that `load` has been given to fill, and the buffers behind it."""

    def _of_flat_weights(self, names: dict[int, str]) -> Iterator[_Partition]:
        lists = (getattr(self._zero, name) for name in _FLAT_WEIGHTS[type(self._zero).__name__])
        for group, (parameters, flat, weights) in enumerate(zip(*lists, strict=True)):
            first = flat.storage_offset() + ranks.rank() * len(weights)
            places = {names[id(p)]: _place_of(p.numel(), first - p.storage_offset(), len(weights)) for p in parameters}
            yield _Partition(group, weights, places)

    def _of_stage_3(self, names: dict[int, str]) -> Iterator[_Partition]:
        zero = self._zero
        for index, (parameters, weights) in enumerate(
            zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True)
        ):
            places, offset = {}, 0
            for parameter in parameters:
                places[names[id(parameter)]] = _stage_3_place(parameter, offset)
                offset += parameter.ds_tensor.ds_numel
            yield _Partition(zero.sub_group_to_group_id[index], weights, places)

    def state_dict(self) -> dict[str, Any]:
        # A new optimizer has no state. `load` takes the places for one from the factory, if both levels have one.
        moments: dict[str, dict[str, Span]] = defaultdict(self._new_moment)
        counters: list[dict[str, Any]] = [{} for _ in self._inner.param_groups]
        for partition in self._partitions:
            for name, value in self._inner.state.get(partition.weights, {}).items():
                if isinstance(value, torch.Tensor) and value.dim():
                    moments.setdefault(name, defaultdict(_no_span)).update(self._spans(partition, value))
                else:
                    counters[partition.group][name] = value
        scaler = getattr(self._zero, "loss_scaler", None)
        return {
            "weights": {name: span for p in self._partitions for name, span in self._spans(p, p.weights).items()},
            "moments": moments,
            "counters": counters,
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in self._inner.param_groups],
            "loss_scale": scaler and dict(vars(scaler)),
            "autocast_scale": getattr(self._zero, "torch_autocast_gradscaler", None),
            "scheduler": self._engine.lr_scheduler,
            "engine": {name: getattr(self._engine, name) for name in _COUNTERS},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        _check_names(state["weights"], own["weights"])
        for name, spans in state["moments"].items():
            _check_names(spans, own["weights"])
            if name not in own["moments"]:  # Otherwise it was filled where it is.
                (buffers,) = (buffers for new, buffers in self._new if new[min(new)] is spans[min(new)])
                for partition, buffer in zip(self._partitions, buffers, strict=True):
                    self._inner.state[partition.weights][name] = buffer
        self._new.clear()
        for partition in self._partitions:
            group = state["groups"][partition.group]
            device = partition.weights.device if group.get("fused") or group.get("capturable") else "cpu"
            kept = self._inner.state[partition.weights]
            for name in kept.keys() - state["moments"].keys():
                del kept[name]
            for name, value in state["counters"][partition.group].items():
                kept[name] = value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
        for group, settings in zip(self._inner.param_groups, state["groups"], strict=True):
            group.update(settings)
        if state["loss_scale"]:
            vars(self._zero.loss_scaler).update(state["loss_scale"])
        for name, count in state["engine"].items():
            setattr(self._engine, name, count)

    def _spans(self, partition: _Partition, buffer: torch.Tensor) -> dict[str, Span]:
        return {name: place.span_in(buffer) for name, place in partition.places.items()}

    def _new_moment(self) -> dict[str, Span]:
        buffers = [torch.zeros_like(partition.weights) for partition in self._partitions]
        spans = {k: v for pair in zip(self._partitions, buffers, strict=True) for k, v in self._spans(*pair).items()}
        self._new.append((spans, buffers))
        return spans


def _no_span() -> Span:
    raise KeyError("the optimizer has no such parameter")


def _check_names(saved: dict[str, Any], own: dict[str, Any]) -> None:
    if different := saved.keys() ^ own.keys():
        raise ValueError(f"only one of the two has {min(different)}")
    if any(isinstance(own[name], Span) and not isinstance(value, Span) for name, value in saved.items()):
        raise ValueError("DeepSpeed's state can only be loaded in place: use checkpoint.load(into=state)")
