"""`resumable` for Transformers' Trainer.

It saves as a step begins, when all of the last step's logging and evaluation are done, and resumes at that same point.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from ..checkpoint.format.classes import is_stateful
from ..log import logger
from ..progress import heartbeat, log_metrics, scalars_in
from . import adapters, ddp, generators, prepared_loaders
from .patches import refuse, refuse_optimizers, wrap, wrapped
from .position import Position
from .ranks import world_size
from .saver import Box, Saver

Method = Callable[..., Any]

_FROM_THIS_START = (
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size"),
    *("is_local_process_zero", "is_world_process_zero"),
)
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")


def make_resumable(trainer: Any) -> Any:
    if trainer.args.deepspeed:
        refuse("DeepSpeed")
    prepared_loaders.refuse_setup(trainer.accelerator)
    if trainer.args.auto_find_batch_size:
        refuse("auto_find_batch_size", "set per_device_train_batch_size")
    if "train" not in vars(trainer):
        wrap(trainer, "train", partial(_train, trainer))
    return trainer


def _train(trainer: Any, train: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("trial") or any(args[:1]):
        refuse("hyperparameter_search", "give each trial a task of its own")
    run = _Run(trainer)
    with contextlib.ExitStack() as stack:
        for method, wrapper in run.wrappers.items():
            stack.enter_context(wrapped(trainer, method, wrapper))
        trainer.callback_handler.callbacks.insert(0, run)
        stack.callback(trainer.pop_callback, run)
        if run.resumed:
            stack.callback(setattr, trainer.args, "eval_on_start", trainer.args.eval_on_start)
            trainer.args.eval_on_start, resume_from_checkpoint = False, None
        return train(resume_from_checkpoint, *args, **kwargs)


def _has_run_out_of_patience(callback: object) -> bool:
    is_early_stopping = isinstance(callback, EarlyStoppingCallback)
    return is_early_stopping and vars(callback)["early_stopping_patience_counter"] >= max(
        1, vars(callback)["early_stopping_patience"]
    )


class _Run(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._saver = trainer, Saver("transformers")
        self.resumed = self._saver.progress
        self.wrappers: dict[str, Method] = {
            "set_initial_training_values": self._plan,
            "_init_training_state": self._first_epoch,
            "get_resumed_dataloader": self._follow_skipping_loader,
            "_run_epoch": self._run_epoch,
            "_finalize_training": self._finalize,
        }
        self._position: Position
        self._epoch = self._batches = self._batches_in_epoch = 0
        self._fetches_per_batch = 1
        self._generators: bytes | None = None
        self._began = time.time() - (self.resumed["seconds"] if self.resumed else 0)
        self._has_nothing_left = False

    def _plan(self, plan: Method, args: Any, loader: Any) -> tuple[Any, ...]:
        """With another number of ranks an epoch has another number of steps, so what is left is counted anew."""
        epochs, updates, examples, samples, batch_size, batches, max_steps = plan(args, loader)
        self._position, self._batches_in_epoch = self._follow(loader), batches
        self._fetches_per_batch = prepared_loaders.fetches_per_batch(loader)
        if self.resumed:
            fetches = self._position.trained_in(self._saver.own["position"])
            self._batches = min(fetches // self._fetches_per_batch, batches - 1)
            self._epoch, step = self.resumed["epoch"], self.resumed["step"]
            left_in_epoch = math.ceil((batches - self._batches) / args.gradient_accumulation_steps)
            if args.max_steps > 0:
                epochs = max(epochs, self._epoch + 1 + math.ceil((max_steps - step - left_in_epoch) / updates))
            else:
                max_steps = step + max(0, max_steps - (self._epoch + 1) * updates + left_in_epoch)
            self._has_nothing_left = self.resumed["stopped_early"] or step >= max_steps
        return epochs, updates, examples, samples, batch_size, batches, max_steps

    def _follow(self, loader: Any, skipped: int = 0) -> Position:
        ahead = self._trainer.args.gradient_accumulation_steps
        if hasattr(loader, "base_dataloader"):
            return prepared_loaders.follow(loader, ahead, skipped)
        return Position(loader, world_size(), ahead, skipped)

    def _first_epoch(self, init: Method, max_steps: int, updates: int, epochs: int, *args: Any) -> tuple[int, int]:
        own: tuple[int, int] = init(max_steps, updates, epochs, *args)
        if self.resumed is None:
            self._epoch, self._batches = own
            return own
        return epochs if self._has_nothing_left else self._epoch, 0

    def _follow_skipping_loader(self, skip: Method, loader: Any, count: int) -> Any:
        """For the epoch that the user's own `resume_from_checkpoint` starts in."""
        skipping = skip(loader, count)
        if skipping is loader:
            return loader
        skips_itself = getattr(skipping, "skip_batches", 0)
        self._position = self._follow(skipping, 0 if skips_itself else count * self._fetches_per_batch)
        return skipping if hasattr(skipping, "base_dataloader") else self._position.tracked

    def _run_epoch(self, run: Method, *, epoch: int, train_dataloader: Any, **arguments: Any) -> None:
        trainer, position = self._trainer, self._position
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, 0
        elif self.resumed and self._batches:  # The Trainer is shown an epoch of only the batches that are left.
            left = arguments["steps_in_epoch"] = self._batches_in_epoch - self._batches
            arguments["num_update_steps_per_epoch"] = math.ceil(left / trainer.args.gradient_accumulation_steps)
        loader = train_dataloader if hasattr(train_dataloader, "base_dataloader") else position.tracked
        run(epoch=epoch, train_dataloader=loader, **arguments)
        if trainer.control.should_training_stop:
            self._saver.save(trainer.state.global_step, self._describe)
        self._position = position

    def _finalize(self, finalize: Method, trial: Any, samples: int, start_time: float) -> Any:
        """The loss and the speed that it returns are those of the whole run."""
        return finalize(trial, samples, self._began if self.resumed else start_time)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        refuse_optimizers([self._optimizer])
        self._model = adapters.savable(trainer.model)
        ddp.prepare(trainer.model_wrapped)
        if self.resumed:
            self._restore()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._generators:
            generators.restore(self._generators)
            self._generators = None
        if self._saver.is_due(state.global_step):
            self._saver.save(state.global_step, self._describe)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._batches += 1
        heartbeat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_substep_end()
        state.epoch = self._epoch + self._batches / self._batches_in_epoch
        log_metrics({}, state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "train_runtime" not in (logs := given["logs"]):  # That is the summary of the run, and no point of a curve.
            log_metrics(scalars_in(logs), state.global_step)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        heartbeat()

    @property
    def _optimizer(self) -> Any:
        return getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)

    def _objects(self) -> dict[str, Any]:
        scheduler, scaler = self._trainer.lr_scheduler, self._trainer.accelerator.scaler
        return {"model": self._model, "optimizer": self._optimizer, "scheduler": scheduler, "scaler": scaler}

    def _stateful_callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) or is_stateful(callback):
                name = type(callback).__name__
                found[f"{name}.{sum(key.startswith(f'{name}.') for key in found)}"] = callback
        return found

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        trainer, state = self._trainer, self._trainer.state
        is_epoch_over = self._batches >= self._batches_in_epoch
        callbacks = {
            name: callback.state_dict() if is_stateful(callback) else callback.state().get("attributes", {})
            for name, callback in self._stateful_callbacks().items()
        }
        rest = {
            # As text, since it is quicker to make than a tree of a long log_history.
            "state": json.dumps(vars(state), default=lambda value: getattr(value, "tolist", value.__str__)()),
            "callbacks": callbacks,
        }
        progress = {
            "step": state.global_step,
            "epoch": self._epoch + is_epoch_over,
            # Any other stop, as for a time limit or on SIGTERM, is one to go on from.
            "stopped_early": any(map(_has_run_out_of_patience, trainer.callback_handler.callbacks)),
            "seconds": time.time() - self._began,
        }
        own = {
            "position": self._position.state(None if is_epoch_over else self._batches * self._fetches_per_batch),
            "generators": generators.capture(),
            "statistics": ddp.statistics(trainer.model),
            "loss": trainer._tr_loss,
            "counters": {name: getattr(trainer, name) for name in (*_COUNTERS, "current_flos")},
        }
        return self._objects() | {"trainer": rest}, progress, own

    def _restore(self) -> None:
        trainer, saver, rest = self._trainer, self._saver, Box()
        saver.load(self._objects() | {"trainer": rest})
        state = json.loads(rest.contents["state"])
        vars(trainer.state).update({name: value for name, value in state.items() if name not in _FROM_THIS_START})
        if (best := trainer.state.best_model_checkpoint) and not os.path.isdir(best):
            logger.warning("the Trainer's best checkpoint, %s, is not on this node: give it a shared output_dir", best)
            trainer.state.best_model_checkpoint = None
        for name, callback in self._stateful_callbacks().items():
            if (saved := rest.contents["callbacks"].get(name)) is not None:
                callback.load_state_dict(saved) if is_stateful(callback) else vars(callback).update(saved)
        vars(trainer).update(saver.own["counters"])
        trainer._tr_loss.copy_(saver.own["loss"])
        ddp.restore_statistics(trainer.model, saver.own["statistics"])
        self._position.resume(saver.own["position"], saver.is_own, self._batches * self._fetches_per_batch)
        if saver.is_own:
            generators.restore(saver.own["generators"])
            self._generators = saver.own["generators"] if saver.own["position"]["trained"] is not None else None
