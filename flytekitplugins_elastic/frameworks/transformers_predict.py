"""`predict` of a resumable Transformers Trainer.

What the ranks have gathered of each batch is kept. After a restart, the Trainer's own loop is handed that in place of
those batches, so it joins the outputs and computes the metrics as it always does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset, SequentialSampler
from transformers.trainer_pt_utils import nested_concat

from ..progress import keep_alive
from ..system.log import logger
from . import generators, ranks
from .options import RunOptions, wrap_with
from .patches import Method, Proxy, replaced, wrapped
from .predictions import PredictedBatch, PredictionLog, collections_of, first_change, probe
from .prepared_loaders import is_dispatcher
from .trace import digest_of

Gathered = tuple[list[bool], list[Any]]
"""Which of the loss, the logits and the labels a step had, and all that the loop gathered for it."""


def make_resumable(trainer: Any, options: RunOptions) -> Any:
    wrap_with(options, trainer, "predict", _predict)
    return trainer


def _predict(trainer: Any, options: RunOptions, call: Method, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_in_train:  # A callback's, which is part of its step.
        return call(*args, **kwargs)
    settings = {name: value for name, value in kwargs.items() if isinstance(value, str | int | float)}
    with wrapped(trainer, "evaluation_loop", partial(_loop, trainer, options, settings)):
        return call(*args, **kwargs)


def _loop(
    trainer: Any, options: RunOptions, settings: Any, loop: Method, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    if why := _obstacle(trainer.args, dataloader):
        if not ranks.rank():
            logger.warning("a restart will begin this prediction again, since %s", why)
        return loop(dataloader, *args, **kwargs)
    prediction, gather = _TransformersPrediction(trainer, dataloader, options, settings), trainer.gather_function
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(trainer, "prediction_step", prediction.step))
        if trainer.preprocess_logits_for_metrics:
            stack.enter_context(wrapped(trainer, "preprocess_logits_for_metrics", prediction.preprocess))
        trainer.gather_function = partial(prediction.gather, gather)
        stack.callback(setattr, trainer, "gather_function", trainer.accelerator.gather_for_metrics)  # As the loop does.
        return loop(Proxy(dataloader, prediction.batches), *args, **kwargs)


def _obstacle(args: Any, loader: Any) -> str | None:
    if not hasattr(loader, "base_dataloader"):
        return "Accelerate has not prepared its loader"
    if loader.batch_sampler is None:
        return "its dataset makes the batches"
    if args.batch_eval_metrics and "inputs" in args.include_for_metrics:
        return "batch_eval_metrics is given the inputs"
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    is_in_order = isinstance(getattr(sampler, "sampler", None), SequentialSampler)
    if not (is_in_order or isinstance(loader.dataset, IterableDataset)) or not getattr(loader, "in_order", True):
        return "its samples do not come in the dataset's order"
    return None


class _TransformersPrediction:
    def __init__(self, trainer: Any, loader: Any, options: RunOptions, settings: Any) -> None:
        self._trainer, self._loader, self._options, self._settings = trainer, loader, options, settings
        self._is_replay = False
        self._gathered: Gathered = [], []
        self._log: PredictionLog

    def batches(self) -> Iterator[Any]:
        loader = self._loader
        is_stream = is_dispatcher(loader) or isinstance(loader.dataset, IterableDataset)
        stream = self._open_stream() if is_stream else None
        if not is_stream:
            self._open(probe(loader.base_dataloader, len(loader.dataset)))
        readers = 1 if getattr(loader, "split_batches", False) else ranks.world_size()
        size = loader.batch_sampler.batch_size * readers if is_stream else loader.total_batch_size
        kept, state = self._kept(size)
        done = kept[-1].place[1] if kept else 0
        if done and not ranks.rank():
            logger.info("predict goes on after %d samples", done)
        yield from self._replay(kept)
        del kept
        for batch in self._after(done // size, stream):
            if state:
                generators.restore(state)
                state = None
            # The last batch is padded for this world size, and is where `batch_eval_metrics` sums up.
            self._gathered, is_last = ([], []), loader.end_of_dataloader
            yield batch
            if not is_last:
                self._log.append([done, done := done + size], None if ranks.rank() else self._gathered)
        self._log.finish()

    def step(self, prediction_step: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_replay:
            return tuple(torch.zeros(()) if is_there else None for is_there in self._gathered[0])
        before, outputs = collections_of(self._trainer), prediction_step(*args, **kwargs)
        if name := first_change(before, collections_of(self._trainer)):
            self._log.give_up(f"prediction_step adds to self.{name}")
        self._gathered[0][:] = [output is not None for output in outputs]
        return outputs

    def preprocess(self, preprocess: Method, logits: Any, labels: Any) -> Any:
        return logits if self._is_replay else preprocess(logits, labels)

    def gather(self, gather: Method, own: Any) -> Any:
        if self._is_replay:
            return self._gathered[1].pop(0)
        self._gathered[1].append(gathered := gather(own))
        return gathered

    def _open(self, data: Any) -> None:
        args = self._trainer.args
        settings = self._settings, args.eval_batch_size, args.prediction_loss_only, args.include_for_metrics
        self._log = PredictionLog(self._options, self._trainer.model, (data, settings))

    def _open_stream(self) -> Iterator[Any]:
        """Its first batch stands for it. Unless rank 0 reads for all, its order depends on the world size."""
        batches = iter(self._loader)
        first = [*islice(batches, 1)]
        digest = 0 if ranks.rank() else digest_of(send_to_device(first, "cpu")) >> 16
        self._open((int(ranks.largest([digest])[0]), is_dispatcher(self._loader) or ranks.world_size()))
        return chain(first, batches)

    def _kept(self, size: int) -> tuple[list[PredictedBatch], bytes | None]:
        """Those that end where a batch of this world size begins, and this rank's generators at that point."""
        by_start: dict[int, PredictedBatch] = {}
        states: dict[int, bytes | None] = {}
        for batch in self._log.read(rank=0):
            by_start |= {} if batch.rank else {batch.place[0]: batch}
            states |= {batch.place[1]: batch.generators} if batch.is_own else {}
        kept, end, ends = [], 0, [0]
        while end in by_start:
            kept.append(batch := by_start[end])
            end = batch.place[1]
            if end % size == 0 and (end in states or batch.world_size != ranks.world_size()):
                ends.append(end)
        end = -int(ranks.largest([-ends[-1]])[0])
        return [batch for batch in kept if batch.place[1] <= end], states.get(end)

    def _replay(self, kept: list[PredictedBatch]) -> Iterator[Any]:
        args, name = self._trainer.args, getattr(self._trainer.model, "main_input_name", "input_ids")
        steps = ((batch.place[1] - batch.place[0], batch.outputs()) for batch in kept)
        # The loop copies all that it has for each batch that it adds, so it gets a single one if it can.
        if kept and args.eval_do_concat_batches and not (args.eval_accumulation_steps or args.batch_eval_metrics):
            steps = (each for each in [(kept[-1].place[1], _joined(kept))])
        self._is_replay = True
        for samples, (outputs, gathered) in steps:
            self._gathered = outputs, send_to_device(gathered, args.device)
            yield {name: torch.zeros(samples // ranks.world_size())}
        self._is_replay = False

    def _after(self, skipped: int, stream: Iterator[Any] | None) -> Iterator[Any]:
        if stream:
            for _ in islice(stream, skipped):
                keep_alive()
            yield from stream
            return
        sampler = self._loader.batch_sampler
        rest = Proxy(sampler, lambda: islice(sampler, skipped, None))
        with replaced(self._loader.base_dataloader, batch_sampler=rest):
            yield from self._loader


def _joined(batches: list[PredictedBatch]) -> Gathered:
    if len(batches) == 1:
        gathered: Gathered = batches[0].outputs()
        return gathered
    (outputs, first), (_, second) = _joined(batches[: len(batches) // 2]), _joined(batches[len(batches) // 2 :])
    return outputs, nested_concat(first, second, padding_index=-100)  # type: ignore[no-untyped-call]
