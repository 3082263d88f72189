"""What a Lightning module has added up so far in this epoch. Early stopping, schedulers and logs depend on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from ..system.log import logger
from .repeats import state_of

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "enable_graph", "add_dataloader_idx", "metric_attribute")
_MERGES: dict[Any, Callable[[Any, Any], Any]] = {
    dim_zero_sum: torch.add,
    dim_zero_max: torch.maximum,
    dim_zero_min: torch.minimum,
}


class EpochSums:
    """Those of `self.log(on_epoch=True)`. A saved one waits until Lightning makes it, as it is first logged."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sums: dict[str, Any] = {}
        self._options: dict[str, Any] = {}

    def describe(self) -> dict[str, Any]:
        logged = self._logged()
        sums = {
            key: (each.value, getattr(each, "cumulated_batch_size", None))
            for key, each in logged.items()
            if each.is_tensor
        }
        options = {key: _options_of(each.meta) for key, each in logged.items() if each.meta.sync.group is None}
        return {"epoch_sums": self._sums | sums, "logged_with": self._options | options}

    def restore(self, own: dict[str, Any]) -> None:
        self._results.reset(metrics=False)  # The hooks that started the epoch have logged again.
        self._sums, self._options = dict(own["epoch_sums"]), dict(own.get("logged_with", {}))

    def restore_evenly(self, saved: list[dict[str, Any]]) -> None:
        """At another world size, each rank gets an equal part of what all ranks had added up."""
        sums, options = {}, saved[0].get("logged_with", {})
        for key in options.keys() & saved[0]["epoch_sums"].keys():
            values, counts = zip(*(own["epoch_sums"][key] for own in saved if key in own["epoch_sums"]), strict=True)
            extreme = {"max": max, "min": min}.get(options[key]["reduce_fx"])
            value = extreme(values) if extreme else sum(values) / self._trainer.world_size
            sums[key] = value, None if counts[0] is None else sum(counts) / self._trainer.world_size
        self.restore({"epoch_sums": sums, "logged_with": {key: each for key, each in options.items() if key in sums}})

    def add_the_saved(self) -> None:
        for key, metric in self._logged().items() if self._sums else ():
            if saved := self._sums.pop(key, None):
                is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
                combine = metric.meta.reduce_fx if is_extreme else torch.add
                metric.value = combine(saved[0].to(metric.value.device), metric.value)
                if metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = metric.cumulated_batch_size + saved[1].item()

    def end_epoch(self) -> None:
        """Some may not have been logged since the resume."""
        self.add_the_saved()
        module, logged = self._trainer.lightning_module, self._logged()
        for key, options in self._options.items():
            if key not in logged:
                saved = self._sums.get(key)
                value = saved[0].to(module.device) if saved else module.get_submodule(options["metric_attribute"])
                self._results.log(value=value, batch_size=1, sync_dist_fn=self._trainer.strategy.reduce, **options)
                if saved:
                    self._results[key].value = value
                    if saved[1] is not None:
                        self._results[key].cumulated_batch_size = saved[1].to(module.device)
        self._sums, self._options = {}, {}

    @property
    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def _logged(self) -> dict[str, Any]:
        return {key: each for key, each in self._results.items() if each.meta.on_epoch and not each.has_reset}


def _options_of(meta: Any) -> dict[str, Any]:
    options = {name: getattr(meta, name) for name in _OPTIONS}
    syncing = {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    return options | syncing | {"reduce_fx": meta.reduce_fx.__name__}


def torchmetrics_states(trainer: Any) -> dict[str, dict[str, Any]]:
    """A `state_dict` has none of them, unless the program asks for that, and then only rank 0's."""
    return {name: state_of(metric) for name, metric in torchmetrics_in(trainer) if metric.update_called}


def restore_torchmetrics(trainer: Any, saved: dict[str, dict[str, Any]]) -> None:
    for name, metric in torchmetrics_in(trainer):
        for key, value in saved.get(name, {}).items():
            tensors = [each.to(metric.device) if torch.is_tensor(each) else each for each in _as_list(value)]
            setattr(metric, key, tensors if isinstance(value, list) else tensors[0])
            metric._computed = None


def merge_torchmetrics(trainer: Any, saved: list[dict[str, dict[str, Any]]]) -> None:
    """At another world size, the saved ranks' states are dealt to the present ones, whose `compute` adds them up."""
    merged = {}
    for name, metric in torchmetrics_in(trainer):
        merges = {
            key: _join if isinstance(default, list) else _MERGES.get(metric._reductions[key])
            for key, default in metric._defaults.items()
        }
        states = [each[name] for each in saved if name in each]
        if states and None in merges.values():
            if trainer.is_global_zero:
                logger.warning("the metric %s starts again, since the states of its ranks cannot be added up", name)
        elif own := states[trainer.global_rank :: trainer.world_size]:
            merged[name] = {key: reduce(merges.get(key) or max, (each[key] for each in own)) for key in own[0]}
    restore_torchmetrics(trainer, merged)


def _join(first: Any, second: Any) -> list[Any]:
    return [*_as_list(first), *_as_list(second)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def torchmetrics_in(trainer: Any) -> Iterator[tuple[str, Metric]]:
    owners = {"": trainer.lightning_module}
    for callback in trainer.callbacks:
        owners |= {
            f"{callback.state_key}.{key}": each for key, each in vars(callback).items() if isinstance(each, nn.Module)
        }
    for prefix, owner in owners.items():
        yield from ((name, each) for name, each in owner.named_modules(prefix=prefix) if isinstance(each, Metric))
