"""Keeps a pass of weight 0 out of the metrics. It has to be made all the same, since it may have collectives."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

COUNTS = ("_update_count", "_num_vals_seen")


@contextlib.contextmanager
def uncounted(owners: Callable[[], Iterable[Any]]) -> Iterator[None]:
    """The torchmetrics in the modules among `owners` end as they began. Any that is new ends empty."""
    before = {id(each): {k: _copy(v) for k, v in state_of(each).items()} for each in _metrics_in(owners())}
    yield
    for metric in _metrics_in(owners()):
        if id(metric) in before:
            vars(metric).update(before[id(metric)], _computed=None)
        else:
            sys.modules["torchmetrics"].Metric.reset(metric)  # Lightning's would also reset the metric that it logs.


def _metrics_in(owners: Iterable[Any]) -> Iterator[Any]:
    if torchmetrics := sys.modules.get("torchmetrics"):
        for owner in owners:
            if isinstance(owner, nn.Module):
                yield from (each for each in owner.modules() if isinstance(each, torchmetrics.Metric))


def state_of(metric: Any) -> dict[str, Any]:
    """All that an update changes. These are the metric's own values, not copies."""
    return {name: vars(metric)[name] for name in (*metric._defaults, *COUNTS) if name in vars(metric)}


def _copy(value: Any) -> Any:
    """An update adds to a tensor in place, or appends to a list."""
    return value.clone() if torch.is_tensor(value) else [*value] if isinstance(value, list) else value
