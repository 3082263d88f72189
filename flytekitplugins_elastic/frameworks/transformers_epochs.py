"""Makes the loop of Transformers' Trainer, which begins at epoch 0 or at a checkpoint folder, go on from any batch.

It is shown only the epochs that are left, and a first epoch of only the batches that are left.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from . import global_batch, prepared_loaders, transformers_batch
from .patches import Method, Proxy, do_nothing
from .position import Position
from .ranks import world_size
from .saver import Saver


def follow(loader: Any, ahead: int) -> tuple[Position, Any]:
    """It also gives the loader to use in this one's place."""
    if hasattr(loader, "base_dataloader"):
        return prepared_loaders.follow(loader, ahead), loader
    return (position := Position(loader, world_size(), ahead)), position.tracked


class TrainingEpochs:
    def __init__(
        self, trainer: Any, saver: Saver, stack: contextlib.ExitStack, before_batches: Callable[[], None]
    ) -> None:
        self._trainer, self._saver, self._before_batches = trainer, saver, before_batches
        holds = saver.options.hold_batch and global_batch.may_change_size()
        self._share = share = transformers_batch.share_of(trainer) if holds else None
        self._follow = follow
        if share:
            passes = transformers_batch.Passes(trainer, stack)
            if share.ranks < share.full:
                steps = transformers_batch.SharedSteps(trainer, share, passes, stack, lambda: self.batches)
                self._follow = steps.follow
        self.position: Position
        self.epoch = self.batches = 0
        """The epoch that is being trained, and how many of its batches have been."""
        self.batches_in_epoch = self.count = self.extra_steps = 0
        self._skipped = 0
        """The batches of the next epoch that the Trainer does not see."""
        self._fetches_per_batch = 1
        self.has_nothing_left = self._has_begun = False
        self.unchanged_loader: Any = None

    def loader(self, get_train_dataloader: Method) -> Any:
        """Any later one is the program's own affair."""
        if self.unchanged_loader is not None:
            return get_train_dataloader()
        share, accumulation = self._share, self._trainer.args.gradient_accumulation_steps
        loader = (
            transformers_batch.loader_at_full_size(get_train_dataloader, share) if share else get_train_dataloader()
        )
        self.position, self._loader = self._follow(loader, accumulation)
        self.unchanged_loader = self._loader if share else loader
        self._fetches_per_batch = prepared_loaders.fetches_per_batch(self._loader)
        self._samples = self.position.stride * self._fetches_per_batch * accumulation
        if share:
            global_batch.tell_share(share, self._samples, accumulation)
        return Proxy(self._loader, self._iterate, self._length, set_epoch=do_nothing)

    def plan(self, set_initial_training_values: Method, args: Any, loader: Any, *more: Any) -> tuple[Any, ...]:
        """With another global batch an epoch has another number of steps, so what is left is counted anew."""
        epochs, self._updates, *rest, batches, max_steps = set_initial_training_values(args, loader, *more)
        self.batches_in_epoch, self.count = batches or max_steps * args.gradient_accumulation_steps, epochs
        if resumed := self._saver.progress:
            saved, step = self._saver.own["position"], resumed["step"]
            before = resumed.get("global_batch") or self._samples_of_an_older_release()
            global_batch.tell_change(before, self._samples)
            self._skipped = min(self.position.trained_in(saved) // self._fetches_per_batch, self.batches_in_epoch - 1)
            self.epoch, self.batches = resumed["epoch"], self._skipped
            left_in_epoch = math.ceil((self.batches_in_epoch - self.batches) / args.gradient_accumulation_steps)
            if args.max_steps > 0:
                more_epochs = math.ceil((max_steps - step - left_in_epoch) / self._updates)
                self.count = max(epochs, self.epoch + 1 + more_epochs)
            elif before == self._samples and resumed.get("updates") == self._updates:
                self.extra_steps = resumed["extra_steps"]
            else:
                self.extra_steps = step + left_in_epoch - (self.epoch + 1) * self._updates
            max_steps += self.extra_steps
            is_stopped = resumed["stopped_early"] or (resumed.get("was_told_to_stop") and self._saver.is_stop_final)
            self.has_nothing_left = bool(is_stopped or step >= max_steps or self.epoch >= self.count)
            epochs = 0 if self.has_nothing_left else self.count - self.epoch
        return epochs, self._updates, *rest, batches, max_steps

    def _samples_of_an_older_release(self) -> int:
        """It did not save them, and its batch followed the ranks."""
        args = self._trainer.args
        ranks = 1 if args.accelerator_config.split_batches else len(self._saver.own_of_every_rank())
        return int(args.train_batch_size * args.gradient_accumulation_steps * ranks)

    def resume(self) -> None:
        self.position.resume(self._saver.own["position"], self._saver.is_own, self.fetches)

    def start_at(self, step: int, skips_data: bool) -> None:
        """That of the program's own `resume_from_checkpoint`."""
        self.epoch, steps = divmod(step, self._updates)
        if steps and skips_data:
            self.batches = self._skipped = steps * self._trainer.args.gradient_accumulation_steps

    def run(self, run_epoch: Method, **arguments: Any) -> None:
        """Since Transformers 5.3, the loop asks for the loader's length only once."""
        left = self.batches_in_epoch - self._skipped
        updates = math.ceil(left / self._trainer.args.gradient_accumulation_steps)
        shown = {"steps_in_epoch": left, "num_update_steps_per_epoch": updates} if self._skipped else {}
        run_epoch(**arguments | shown | {"epoch": self.epoch})

    def begin(self) -> None:
        if self._has_begun:
            self.epoch, self.batches = self.epoch + 1, 0
        self._has_begun = True

    @property
    def is_the_last(self) -> bool:
        return self.epoch + 1 >= self.count

    @property
    def fetches(self) -> int:
        return self.batches * self._fetches_per_batch

    def digests(self) -> list[int]:
        """Of the step that begins."""
        count = self._trainer.args.gradient_accumulation_steps * self._fetches_per_batch
        return self.position.digests(self.fetches, count)

    def describe(self) -> dict[str, Any]:
        return {"updates": self._updates, "extra_steps": self.extra_steps, "global_batch": self._samples}

    def _length(self, loader: Any) -> int:
        return len(loader) - self._skipped

    def _iterate(self) -> Iterator[Any]:
        if self._has_begun:
            self._before_batches()
            if hasattr(self._loader, "set_epoch"):
                self._loader.set_epoch(self.epoch)
            if self._skipped and not self._saver.progress:
                self.position.skip(self.fetches)
            self._skipped = 0
        iterator: Iterator[Any] = iter(self._loader)
        return iterator
