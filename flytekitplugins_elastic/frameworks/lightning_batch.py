"""Holds the global batch of Lightning's Trainer.

The loop and its batch hooks see the last micro-batch of each batch. The others are trained just before it, in the same
closure.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..progress import heartbeat
from . import global_batch
from .global_batch import MicroBatch, SharePosition, cannot_hold
from .lightning_strategy import data_parallel_size
from .patches import Method, Proxy, wrap, wrapped
from .position import Position, Saved
from .rank_count import RankCount, refuse_a_kept_number
from .repeats import uncounted
from .share import Share


class HeldBatch:
    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer = trainer
        self._position: StepPosition | None = None
        self.share: Share
        self._weight: float | None = None
        self._tensors: list[tuple[int, int]] = []
        self._count = RankCount(stack)
        self._count.watch_lightning(trainer.strategy)
        for owner, method, wrapper in (
            (trainer.strategy, "training_step", self._compute_the_loss),
            (trainer.strategy, "batch_to_device", self._note_the_tensors),
            (trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", self._make_closure),
            (trainer.strategy, "backward", self._backward),
        ):
            stack.enter_context(wrapped(owner, method, wrapper))

    def follow(self, loader: Any, number: int) -> Position:
        """Of the training loader with that number."""
        trainer = self._trainer
        if number:
            cannot_hold("several training loaders")
        if not trainer.lightning_module.automatic_optimization:
            cannot_hold("manual optimization")
        refuse_a_kept_number(trainer.lightning_module.training_step)
        self.share = global_batch.share_of(
            trainer.distributed_sampler_kwargs["rank"], data_parallel_size(trainer.strategy)
        )
        _check(loader, self.share)
        if self.share.ranks == self.share.full:
            return Position(loader, self.share.ranks, ahead=2)
        is_first, self._position = not self._position, StepPosition(trainer, copy.copy(loader), self.share)
        if is_first:
            accumulation = trainer.accumulate_grad_batches
            global_batch.tell_share(self.share, self._position.stride * accumulation, accumulation)
        return self._position

    def _note_the_tensors(self, batch_to_device: Method, *args: Any, **kwargs: Any) -> Any:
        self._tensors = _tensors_in(batch := batch_to_device(*args, **kwargs))
        return batch

    def _make_closure(self, make_closure: Method, arguments: dict[str, Any], *more: Any) -> Any:
        if _tensors_in(arguments["batch"]) != self._tensors:
            cannot_hold("an on_train_batch_start that changes the batch, which on_after_batch_transfer could do")
        last = make_closure(arguments, *more)
        if self._position is None:
            return last
        earlier = [MicroBatch(self._transfer(batch), weight) for batch, weight in self._position.earlier]
        closures = [make_closure(arguments | {"batch": batch}, *more) for batch, _ in earlier]
        for closure in [*closures, last][1:]:
            if closure._zero_grad_fn:  # Only the first pass clears the last step's gradients.
                closure._zero_grad_fn = None

        def train_all(train_the_last: Method) -> Any:
            for each, closure in zip(earlier, closures, strict=True):
                with global_batch.no_sync(self._trainer.strategy.model):
                    self._make_a_pass(each, closure)
                heartbeat()
            return self._make_a_pass(MicroBatch(arguments["batch"], self.share.weight), train_the_last)

        wrap(last, "closure", train_all)
        return last

    def _transfer(self, batch: Any) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def _make_a_pass(self, micro_batch: MicroBatch, closure: Method) -> Any:
        results, self._weight = self._trainer._results, micro_batch.weight
        results.batch, results.batch_size = micro_batch.batch, None  # `self.log` weighs its means by this batch.
        if micro_batch.weight:
            return closure()
        of_callbacks = [each for callback in self._trainer.callbacks for each in vars(callback).values()]
        with uncounted(lambda: (self._trainer.lightning_module, *of_callbacks, *results.values())):
            return closure()

    def _compute_the_loss(self, training_step: Method, *args: Any, **kwargs: Any) -> Any:
        with self._count.showing(True):
            return training_step(*args, **kwargs)

    def _backward(self, backward: Method, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return backward(loss if self._weight is None else loss * self._weight, *args, **kwargs)


def _tensors_in(batch: Any) -> list[tuple[int, int]]:
    """Each one's identity and count of writes, which needs no wait for a GPU."""
    if isinstance(batch, torch.Tensor):
        return [(id(batch), 0 if batch.is_inference() else batch._version)]
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [found for part in parts for found in _tensors_in(part)]


def _check(loader: Any, share: Share) -> None:
    """Only of torch's own parts do we know what they would give to ranks that are not there."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        cannot_hold("a stream under Lightning, which each rank shards for itself")
    if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
        cannot_hold(f"a loader of the class {type(loader).__name__}")
    if loader.batch_sampler is not None and type(loader.batch_sampler).__iter__ is not BatchSampler.__iter__:
        cannot_hold(f"the batch sampler {type(loader.batch_sampler).__name__}")
    sampler = _sampler_of(loader)
    is_known = type(sampler).__iter__ is DistributedSampler.__iter__
    is_known |= type(sampler).__iter__.__qualname__ == "DistributedSamplerWrapper.__iter__"
    if not is_known or (sampler.rank, sampler.num_replicas) != (share.rank, share.ranks):
        cannot_hold(f"a {type(sampler).__name__} that is not sharded by Lightning or by torch's DistributedSampler")


def _sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler.sampler


class FullBatches:
    """What a loader's DistributedSampler and BatchSampler give to each of `full` ranks."""

    def __init__(self, loader: Any, full: int) -> None:
        self._sampler, self._batch_sampler, self._full = _sampler_of(loader), loader.batch_sampler, full
        samples = len(self._sampler.dataset)
        self._samples = samples // full if self._sampler.drop_last else -(-samples // full)
        """For each rank."""
        self._size, drops = getattr(self._batch_sampler, "batch_size", 1), getattr(self._batch_sampler, "drop_last", 0)
        self.length = self._samples // self._size if drops else -(-self._samples // self._size)

    def __iter__(self) -> Iterator[list[Any]]:
        whole, full = copy.copy(self._sampler), self._full
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = self._samples * full
        order = iter(whole)
        for _ in range(self.length):
            samples = list(islice(order, self._size * full))
            yield samples if self._batch_sampler is None else [samples[rank::full] for rank in range(full)]


class StepPosition(SharePosition):
    """Its `tracked` loader gives the last micro-batch of each batch, and leaves the others in `earlier`."""

    def __init__(self, trainer: Any, loader: Any, share: Share) -> None:
        batches = FullBatches(loader, share.full)
        super().__init__(loader, share, batches.__iter__, batches.length, ahead=2)
        self._trainer, own = trainer, self.tracked
        self.tracked = Proxy(loader, lambda: self._group(iter(own)), lambda _: self.length)
        self.earlier: list[MicroBatch] = []
        self.batch = self._first = 0
        """The one of this epoch that was loaded last, and the one that the next iterator begins with."""

    def resume(self, saved: Saved, is_own: bool, trained: int | None = None) -> None:
        self._first = self.trained_in(saved) if trained is None else trained
        super().resume(saved, is_own, trained)

    def _group(self, own: Iterator[Any]) -> Iterator[Any]:
        trainer, first, self._first = self._trainer, self._first, 0
        while first < self.length:
            # Both are read as each step begins, since callbacks may change the accumulation.
            index, accumulation = trainer.fit_loop.epoch_loop.batch_idx + 1, trainer.accumulate_grad_batches
            left = min(trainer.num_training_batches - index, self.length - first)
            count = max(1, min(accumulation - index % accumulation, left))
            for numbers in self._share.step(first, count):
                *self.earlier, last = global_batch.load(self._share, numbers, own)
                self.batch, first = first, first + 1
                yield last.batch
