"""Holds the global batch of Transformers' Trainer."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

import accelerate.accelerator
import accelerate.utils
import torch

from ..progress import heartbeat
from . import global_batch, prepared_loaders, ranks
from .global_batch import MicroBatch, SharePosition, cannot_hold
from .patches import Method, Proxy, class_names, wrapped
from .position import Position
from .rank_count import RankCount, callers, refuse_a_kept_number
from .repeats import uncounted
from .share import Share


def share_of(trainer: Any) -> Share:
    if hasattr(trainer, "_buffered_inputs") or class_names(trainer) & {"AsyncGRPOTrainer", "AsyncDistillationTrainer"}:
        cannot_hold(f"{type(trainer).__name__}, which plans its generations by the number of ranks")
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if (trainer.get_tp_size() or 1) > 1 or (parallelism and parallelism.non_data_parallel_size > 1):
        cannot_hold("tensor, context or sequence parallelism under Transformers")
    return global_batch.share_of(ranks.rank(), ranks.world_size())


def loader_at_full_size(get_train_dataloader: Method, share: Share) -> Any:
    """On a single rank, Accelerate would leave the sampler unsharded and shuffle in another way."""

    def prepare(prepare_data_loader: Method, *args: Any, **options: Any) -> Any:
        return prepare_data_loader(*args, **options | {"num_processes": share.full})

    with wrapped(accelerate.accelerator, "prepare_data_loader", prepare):
        loader = get_train_dataloader()
    if not hasattr(loader, "base_dataloader"):
        cannot_hold("a training loader that Accelerate has not prepared")
    if prepared_loaders.is_dispatcher(loader):
        return loader
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        cannot_hold("a stream under dispatch_batches=False")
    if "BatchSamplerShard" not in class_names(shard := _sampler_of(loader)) or not shard.even_batches:
        cannot_hold("a training loader that Accelerate does not shard evenly")
    if "BatchRebalanceSampler" in class_names(shard.batch_sampler):
        cannot_hold('train_sampling_strategy="batch_rebalance"')
    return loader


def _sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def batches_of(shard: Any, full: int) -> Iterator[list[Any]]:
    """What Accelerate's BatchSamplerShard gives to each of `full` ranks, from a single pass over its sampler."""
    size = shard.batch_size
    if shard.split_batches:
        for whole in _with_processes(shard, 1):
            yield _split(whole, size // full)
        return
    micro_batches = iter(shard.batch_sampler)
    first = batch = list(islice(micro_batches, full))
    while batch:
        following = list(islice(micro_batches, full))
        if len(batch) == full and size in (None, len(batch[-1])):
            yield batch
        elif not shard.drop_last and not following:  # The epoch's first samples fill its last batch up.
            if size is None:
                yield list(islice(chain(batch, cycle(first)), full))
            else:
                yield _split(list(islice(chain(*batch, cycle(chain(*first))), full * size)), size)
        batch = following


def _split(samples: list[Any], size: int) -> list[Any]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _with_processes(shard: Any, count: int) -> Any:
    shard = copy.copy(shard)
    shard.num_processes, shard.process_index = count, 0
    return shard


class Passes:
    """Weighs the loss of each `training_step`. At the full size, only its checks have an effect."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self.weight, self._has_weighed = 1.0, False
        for loss in (trainer.training_step, trainer.compute_loss, trainer.compute_loss_func):
            refuse_a_kept_number(loss)
        self._count = RankCount(stack)
        self._count.watch_accelerate(trainer.accelerator)
        stack.enter_context(wrapped(trainer, "training_step", self._make))
        stack.enter_context(wrapped(trainer.accelerator, "backward", self._backward))

    def _make(self, training_step: Method, *args: Any, **options: Any) -> Any:
        with self._count.showing(True):
            loss = training_step(*args, **options)
        if not self._has_weighed:
            cannot_hold("a training_step that does not call self.accelerator.backward")
        return self._weighed(loss)

    def _backward(self, backward: Method, loss: torch.Tensor, **options: Any) -> None:
        self._has_weighed = True
        with self._count.showing(False):  # The gradients are reduced among the ranks that are there.
            backward(self._weighed(loss), **options)

    def _weighed(self, loss: Any) -> Any:
        return loss if self.weight == 1 else loss * self.weight


class SharedSteps:
    """A Trainer's steps on fewer ranks than the job may have. `trained` counts the epoch's batches so far."""

    def __init__(
        self, trainer: Any, share: Share, passes: Passes, stack: contextlib.ExitStack, trained: Callable[[], int]
    ) -> None:
        self._trainer, self._share, self._passes, self._trained = trainer, share, passes, trained
        self._planned: deque[list[tuple[MicroBatch, Any]]] = deque()
        """For each batch of this step, its passes, each with the Trainer's `num_items_in_batch`."""
        self._busy_ranks: list[int] | None = None
        """Those that have a weight in the next pass, if it is the first of its step."""
        self._dispatcher: _Dispatcher | None = None
        stack.enter_context(wrapped(trainer, "get_batch_samples", self._load_a_step))
        stack.enter_context(wrapped(trainer, "training_step", self._train_a_batch))
        stack.enter_context(
            wrapped(trainer, "get_total_train_batch_size", lambda size, args: size(Proxy(args, world_size=share.full)))
        )

    def follow(self, loader: Any, ahead: int) -> tuple[Position, Any]:
        """It also gives the loader to use in this one's place, which has the length that it has at the full size."""
        if prepared_loaders.is_dispatcher(loader):
            self._dispatcher = _Dispatcher(loader, self._share)
            return prepared_loaders.follow(loader, ahead), loader
        shard, full = _sampler_of(loader), self._share.full
        length = len(_with_processes(shard, full))
        position = SharePosition(loader.base_dataloader, self._share, lambda: batches_of(shard, full), length, ahead)
        position.stride //= full if shard.split_batches else 1
        loader.base_dataloader = position.tracked
        return position, Proxy(loader, loader.__iter__, lambda _: length)

    def _load_a_step(self, get_batch_samples: Method, iterator: Iterator[Any], count: int, device: Any) -> Any:
        first, share = self._trained(), self._share
        if self._dispatcher:
            iterator, count = self._dispatcher.take(iterator, first, count)
        if not count:
            return get_batch_samples(iterator, 0, device)
        step, self._busy_ranks = share.step(first, count), share.busy_ranks(first, count)
        numbers = [number for batch in step for number in batch if number is not None]
        own, items = get_batch_samples(iterator, len(numbers), device)
        items_of = dict.fromkeys(numbers, items)
        if items is not None and not self._trainer.args.average_tokens_across_devices:
            # Each rank of the full job would divide by the tokens of its own micro-batches.
            totals = torch.zeros(share.full, dtype=items.dtype, device=items.device)
            for number, batch in zip(numbers, own, strict=True):
                totals[number % share.full] += get_batch_samples(iter([batch]), 1, device)[1]
            totals = self._trainer.accelerator.reduce(totals, "sum")
            items_of = {number: totals[number % share.full] for number in numbers}
        left = iter(own)
        self._planned.clear()
        for batch in step:
            counts = [items_of[numbers[0] if number is None else number] for number in batch]
            self._planned.append(list(zip(global_batch.load(share, batch, left), counts, strict=True)))
        return [self._to_count([each.batch for each, _ in passes if each.weight]) for passes in self._planned], items

    def _to_count(self, batches: list[Any]) -> Any:
        """The loop counts tokens and operations in what it takes for the batch, so that has the inputs of them all."""
        if len(batches) == 1 or not isinstance(batches[-1], Mapping):
            return batches[-1]
        names = getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"
        counted = (name for name in names if all(isinstance(each.get(name), torch.Tensor) for each in batches))
        return {
            **batches[-1],
            **{name: torch.cat([each[name].flatten() for each in batches])[None] for name in counted},
        }

    def _train_a_batch(self, training_step: Method, model: Any, *_: Any, **__: Any) -> Any:
        accelerator, total = self._trainer.accelerator, 0
        *earlier, last = self._planned.popleft()
        syncs, accelerator.sync_gradients = accelerator.sync_gradients, False
        for each in earlier:
            with global_batch.no_sync(model):
                total += self._make_a_pass(training_step, model, *each)
            heartbeat()
        accelerator.sync_gradients = syncs
        return total + self._make_a_pass(training_step, model, *last)

    def _make_a_pass(self, training_step: Method, model: Any, micro_batch: MicroBatch, items: Any) -> Any:
        trainer, ranks = self._trainer, self._share.ranks
        self._passes.weight, busy, self._busy_ranks = micro_batch.weight, self._busy_ranks, None
        with contextlib.ExitStack() as stack:
            if busy and len(busy) < ranks:
                stack.enter_context(wrapped(trainer.accelerator, "gather", partial(_gather_from, busy, ranks)))
            if not micro_batch.weight:
                stack.enter_context(uncounted(vars(trainer).values))
            return training_step(model, micro_batch.batch, items)


def _gather_from(busy: list[int], ranks: int, gather: Method, tensor: Any) -> Any:
    """For `gather_for_metrics` and TRL's metrics. A program may look for its own rank's rows in a plain `gather`."""

    def leave_out_the_others(rows: torch.Tensor) -> torch.Tensor:
        of_rank = rows.tensor_split(ranks)
        return torch.cat([of_rank[rank] for rank in busy])

    module, function = next(callers())
    is_for_metrics = function == "gather_for_metrics" or module.startswith("trl.trainer.")
    gathered = gather(tensor)
    return accelerate.utils.recursively_apply(leave_out_the_others, gathered) if is_for_metrics else gathered


class _Dispatcher:
    """Accelerate's dispatcher sends every rank the whole batch to take a slice of. It now reads for the full job."""

    def __init__(self, loader: Any, share: Share) -> None:
        self._share, self._slice = share, loader.slice_fn
        loader.state, loader.slice_fn = Proxy(loader.state, num_processes=share.full), self._note

    def _note(self, whole: Any, part: slice, **place: int) -> Any:
        self._last = whole, part.stop - part.start
        return self._slice(whole, part, **place)

    def take(self, iterator: Iterator[Any], first: int, count: int) -> tuple[Iterator[Any], int]:
        """This rank's micro-batches of the next batches, and the number of these, which a stream's end may lower."""
        full, own, batches = self._share.full, [], [self._last for _ in islice(iterator, count)]
        for number in chain(*self._share.step(first, len(batches))) if batches else ():
            if number is not None:
                (whole, size), rank = batches[number // full - first], number % full
                part = slice(rank * size, (rank + 1) * size)
                own.append(self._slice(whole, part, process_index=rank, num_processes=full))
        return iter(own), len(batches)
