"""`predict` of a resumable Lightning Trainer.

What `predict_step` returns is kept, and after a restart it is given back in place of that call. Lightning deals the
samples out and calls its hooks as it always does, so a writer sees every batch and needs no state of its own.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sized
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset

from ..progress import keep_alive
from ..system.log import logger
from . import generators, ranks
from .lightning_metrics import torchmetrics_in
from .options import RunOptions, wrap_with
from .patches import Method, Proxy, replaced, wrapped
from .predictions import PredictedBatch, PredictionLog, collections_of, first_change, probe
from .trace import digest_of

_BATCH_HOOKS = (
    *("on_predict_batch_start", "on_predict_batch_end"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)

Row = tuple[Any, int, int]
"""The output of a batch, its number of samples, and the place of one of them."""


def make_resumable(trainer: Any, options: RunOptions) -> Any:
    wrap_with(options, trainer, "predict", _predict)
    return trainer


def _predict(trainer: Any, options: RunOptions, call: Method, *args: Any, **kwargs: Any) -> Any:
    prediction = _LightningPrediction(trainer, options)
    with (
        wrapped(trainer.strategy, "process_dataloader", prediction.follow),
        wrapped(trainer.strategy, "predict_step", prediction.step),
    ):
        outputs = call(*args, **kwargs)
    for loader in prediction.loaders:
        loader.finish()
    return outputs


class _LightningPrediction:
    def __init__(self, trainer: Any, options: RunOptions) -> None:
        self._trainer, self._options = trainer, options
        self.loaders: list[_PredictedLoader] = []

    def follow(self, process: Method, loader: Any) -> Any:
        loader, step = process(loader), self._trainer.lightning_module.predict_step
        if "dataloader_iter" in inspect.signature(step).parameters:
            logger.warning("a restart will begin this prediction again, since predict_step takes dataloader_iter")
            return loader
        self.loaders.append(followed := _PredictedLoader(self._trainer, self._options, loader))
        return Proxy(loader, followed.batches)

    def step(self, predict_step: Method, *args: Any) -> Any:
        """Lightning may have opened the next loader already, so the batch is the first that is yet to be predicted."""
        loader = next((each for each in self.loaders if each.predicted < each.fetched), None)
        return loader.step(partial(predict_step, *args)) if loader else predict_step(*args)


class _PredictedLoader:
    """A batch's place is its number on its rank, followed by its samples' indices if it has any."""

    def __init__(self, trainer: Any, options: RunOptions, loader: Any) -> None:
        self._trainer, self._options, self._loader = trainer, options, loader
        self.fetched = self.predicted = 0
        self._indices: list[list[int]] = []
        self._kept: list[Any] = []
        self._generators: bytes | None = None
        self._log: PredictionLog | None = None

    def batches(self) -> Iterator[Any]:
        loader = self._loader
        is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if is_indexed and isinstance(loader.dataset, Sized) and loader.batch_sampler is not None and loader.in_order:
            self._indices = [*loader.batch_sampler]
        if not (self._indices and all(type(index) is int for batch in self._indices for index in batch)):
            self._indices, batches = [], iter(loader)
            first = [*islice(batches, 1)]
            self._open((digest_of(first), ranks.world_size()))
            return self._counted(chain(first, batches))
        self._open(probe(loader, len(loader.dataset)))
        unread = 0 if _has_batch_hooks(self._trainer) else len(self._kept)
        with replaced(loader, batch_sampler=self._indices[unread:]):
            return self._counted(chain(repeat(None, unread), iter(loader)))

    def step(self, predict_step: Method) -> Any:
        number, self.predicted = self.predicted, self.predicted + 1
        if number < len(self._kept):
            keep_alive()
            outputs, self._kept[number] = self._kept[number], None
            if self._generators and self.predicted == len(self._kept):
                generators.restore(self._generators)
            return apply_to_collection(outputs, torch.Tensor, torch.Tensor.to, self._trainer.strategy.root_device)
        assert self._log is not None
        before, outputs = self._collections(), predict_step()
        if name := first_change(before, self._collections()):
            self._log.give_up(f"predict_step adds to self.{name}, where it could return its outputs")
        elif outputs is None:
            self._log.give_up("predict_step returns nothing")
        self._log.append([number, *chain(*self._indices[number : number + 1])], outputs, ranks.world_size())
        if self.predicted == len(self._indices):
            self.finish()
        return outputs

    def finish(self) -> None:
        if self._log:
            self._log.finish()

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.fetched += 1
            yield batch

    def _collections(self) -> dict[str, int]:
        updates = {name: metric.update_count for name, metric in torchmetrics_in(self._trainer)}
        return collections_of(self._trainer.lightning_module) | updates

    def _open(self, data: Any) -> None:
        self._log = PredictionLog(self._options, self._trainer.lightning_module, data)
        batches = [*self._log.read()]
        own = {batch.place[0]: batch for batch in batches if batch.is_own}
        rows = _Rows([batch for batch in batches if not batch.is_own])
        kept: list[tuple[Any, bytes | None]] = []
        with contextlib.suppress(KeyError):
            while not self._indices or len(kept) < len(self._indices):
                indices = self._indices[len(kept)] if self._indices else []
                if (batch := own.get(len(kept))) and batch.place[1:] == indices:
                    kept.append((batch.outputs(), batch.generators))
                else:
                    kept.append((rows.regrouped(indices), None))
        # All ranks go on from the same batch, since `predict_step` may have collectives.
        count = -ranks.largest([-math.inf if kept and len(kept) == len(self._indices) else -len(kept)])[0]
        kept = kept[: int(min(count, len(kept)))]
        self._kept, self._generators = [outputs for outputs, _ in kept], kept[-1][1] if kept else None
        if kept and not ranks.rank():
            logger.info("predict goes on after %d batches", len(kept))


class _Rows:
    """The outputs that another number of ranks predicted, sample by sample."""

    def __init__(self, batches: list[PredictedBatch]) -> None:
        self._rows: dict[int, Row] = {}
        for batch in batches:
            outputs, indices = batch.outputs(), batch.place[1:]
            self._rows |= {index: (outputs, len(indices), row) for row, index in enumerate(indices)}

    def regrouped(self, indices: list[int]) -> Any:
        """As `predict_step` would give them for this batch. Raises a KeyError if that cannot be known."""
        if not indices:
            raise KeyError
        try:
            return _regroup([self._rows[index] for index in indices])
        except ValueError as error:
            logger.warning("predict repeats batches, since their samples have moved between ranks and %s", error)
            raise KeyError from None


def _regroup(rows: list[Row]) -> Any:
    first = rows[0][0]
    kind = type(first)

    def part(key: Any) -> Any:
        return _regroup([(outputs[key], size, row) for outputs, size, row in rows])

    if any(type(outputs) is not kind for outputs, _, _ in rows):
        raise ValueError("their outputs differ in type")
    if first is None:
        return None
    if isinstance(first, torch.Tensor | np.ndarray):
        if any(outputs.shape != (size, *first.shape[1:]) for outputs, size, _ in rows):
            raise ValueError("their outputs do not have one row of one shape for each sample")
        return (torch.cat if torch.is_tensor(first) else np.concatenate)([each[i : i + 1] for each, _, i in rows])
    if isinstance(first, Mapping) and all(outputs.keys() == first.keys() for outputs, _, _ in rows):
        return kind({key: part(key) for key in first})
    readings = []
    if isinstance(first, list | tuple) and all(len(outputs) == len(first) for outputs, _, _ in rows):
        with contextlib.suppress(ValueError):
            readings.append(getattr(kind, "_make", kind)([part(key) for key in range(len(first))]))
    if kind is list and all(len(outputs) == size for outputs, size, _ in rows):
        readings.append([outputs[row] for outputs, _, row in rows])
    if len(readings) != 1:
        raise ValueError(f"there is no telling which part of a {kind.__name__} in their outputs is which sample's")
    return readings[0]


def _has_batch_hooks(trainer: Any) -> bool:
    """Without any, a batch that has been predicted need not be loaded."""
    for owner in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks):
        for hook in filter(None, (getattr(owner, name, None) for name in _BATCH_HOOKS)):
            kind = getattr(hook, "__qualname__", "").partition(".")[0]
            is_idle = kind in ("Callback", "ModelHooks", "DataHooks", "TQDMProgressBar", "RichProgressBar")
            if not (is_idle or (kind == "BasePredictionWriter" and not owner.interval.on_batch)):
                return True
    return False
