"""`resumable` for Transformers' Trainer.

It saves as a step begins, when all of the last step's logging and evaluation are done, and resumes at that same point.

A resume runs the hooks that began the run and the epoch again, since they set up things that no state has. It then
restores the state over whatever else they did.
"""

from __future__ import annotations

import contextlib
import copy
import json
import time
from typing import Any, NamedTuple

import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from ..checkpoint.format.classes import is_stateful
from ..checkpoint.format.modules import meet
from ..progress import heartbeat, log_metrics, scalars_in
from . import adapters, ddp, deepspeed_state, generators, prepared_loaders, shared_generators, trainable, wrap_ahead
from .options import DEFAULTS, RunOptions, wrap_with
from .patches import Method, refuse, refuse_optimizers, replaced, wrapped
from .position import Position
from .saver import Saver, Snapshot, may_stop_on_sigterm
from .states import is_same, is_small, placed
from .transformers_epochs import TrainingEpochs, follow
from .transformers_files import BestModel, Trackers

_FROM_THIS_START = (
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size"),
    *("is_local_process_zero", "is_world_process_zero"),
)
_COUNTERS = (
    *("_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),  # Older versions lack these.
)
_TRL_COUNTERS = ("_total_train_tokens", "_metrics")


def make_resumable(trainer: Any, options: RunOptions = DEFAULTS) -> Any:
    if trainer.args.deepspeed:
        deepspeed_state.refuse_a_fixed_batch(trainer.args.deepspeed)
        if _syncs_reference(trainer):
            refuse("sync_ref_model under DeepSpeed", "use DDP, or leave it out")
    prepared_loaders.refuse_setup(trainer.accelerator)
    if trainer.args.auto_find_batch_size:
        refuse("auto_find_batch_size", "set per_device_train_batch_size")
    wrap_with(options, trainer, "train", _train)
    return trainer


def _train(
    trainer: Any, options: RunOptions, train: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("trial") or any(args[:1]):
        refuse("hyperparameter_search", "give each trial a task of its own")
    if trainer.args.device.type == "cpu":  # Before DDP writes to every page of a mapped file, which costs more.
        meet(trainer.model)
    with contextlib.ExitStack() as stack:
        wrap_ahead.for_transformers(trainer, stack)
        run = _Run(trainer, Saver("transformers", type(trainer), options), stack, bool(resume_from_checkpoint))
        trainer.callback_handler.callbacks.insert(0, run)
        stack.callback(trainer.pop_callback, run)
        return train(None if run.resumed else resume_from_checkpoint, *args, **kwargs)


def _has_run_out_of_patience(callback: object) -> bool:
    is_early_stopping = isinstance(callback, EarlyStoppingCallback)
    return is_early_stopping and vars(callback)["early_stopping_patience_counter"] >= max(
        1, vars(callback)["early_stopping_patience"]
    )


class _EvaluationLoader(NamedTuple):
    loader: Any
    position: Position
    made: bytes
    """The global generators before it was made."""


class _Run(TrainerCallback):
    def __init__(self, trainer: Any, saver: Saver, stack: contextlib.ExitStack, has_own_checkpoint: bool) -> None:
        self._trainer, self._saver, self._stack, self.resumed = trainer, saver, stack, saver.progress
        self._epochs = TrainingEpochs(trainer, saver, stack, self._before_the_batches)
        self._best = BestModel(trainer, saver)
        self._evaluations: dict[str, _EvaluationLoader] = {}
        self._epoch_start: dict[str, Any] | None = saver.own.get("epoch_start")
        self._is_in_the_epoch = bool(self.resumed) and saver.own["position"]["trained"] is not None
        self._is_resuming, self._is_accumulating, self._has_epoch_ended = bool(self.resumed), False, False
        self._generators: bytes | None = None
        """For the first step, once its batches are loaded."""
        self._loss: torch.Tensor = saver.own.get("loss", torch.zeros(()))
        """The sum that is yet to be logged."""
        if self.resumed and not saver.is_own:  # What is logged is the mean over the ranks.
            self._loss = torch.stack([own["loss"] for own in saver.own_of_every_rank()]).mean()
        self._is_loss_owed = bool(self.resumed)
        self._tokens_seen = 0
        """In the steps that are done. Transformers 4 has counted the next one's first batch by the time of a save."""
        self._began = time.time() - (self.resumed["seconds"] if self.resumed else 0)
        wrappers: tuple[tuple[Any, str, Method], ...] = (
            (trainer, "get_train_dataloader", self._epochs.loader),
            (trainer, "get_eval_dataloader", self._follow_evaluation),
            (trainer, "set_initial_training_values", self._epochs.plan),
            (trainer, "training_step", self._train_a_batch),
            (trainer, "log", self._log),
            (trainer, "_maybe_log_save_evaluate", self._after_a_step_or_an_epoch),
            (trainer.callback_handler, "on_train_begin", self._begin_training),
            (trainer.callback_handler, "on_epoch_begin", self._begin_epoch),
            *([(trainer, "_run_epoch", self._epochs.run)] if hasattr(trainer, "_run_epoch") else []),
        )
        for owner, method, wrapper in wrappers:
            stack.enter_context(wrapped(owner, method, wrapper))
        self._until_training = stack.enter_context(contextlib.ExitStack())
        self._skips_data = has_own_checkpoint and not self.resumed and not trainer.args.ignore_data_skip
        if self._skips_data:  # The Trainer would skip with a loader of its own, whose position is not followed.
            self._until_training.enter_context(replaced(trainer.args, ignore_data_skip=True))
        if self.resumed and not hasattr(trainer.model, "peft_config"):  # An adapter's base is not saved.
            self._until_training.enter_context(ddp.without_first_broadcast(trainer.model))

    # A run, in the order of the Trainer's calls.

    def _begin_training(self, call_hooks: Method, args: Any, state: Any, control: Any) -> Any:
        trainer, saver = self._trainer, self._saver
        self._until_training.close()
        refuse_optimizers([self._optimizer])
        engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        self._model = adapters.savable(trainer.model) if engine is None else deepspeed_state.savable_model(engine)
        self._zero = None if engine is None else deepspeed_state.ZeroOptimizer(engine)
        self._left_out_by_ddp = ddp.prepare(trainer.model_wrapped)
        self._trackers = Trackers(trainer, saver, self._stack)
        trainer.callback_handler.train_dataloader = self._epochs.unchanged_loader
        if self.resumed:
            state.num_train_epochs = self._epochs.count
            self._restore_for_the_hooks()
        else:
            self._epochs.start_at(state.global_step, self._skips_data)
        control = call_hooks(args, state, control)
        self._trackers.opened()
        saver.trace.parameters = [*trainer.model.parameters()]
        if self._trackers.callbacks:
            saver.save_the_start()
        if self.resumed:
            self._until_training.enter_context(replaced(args, eval_on_start=False))
            if self._epochs.has_nothing_left or not self._is_in_the_epoch:
                self._restore()
            if self._epochs.has_nothing_left:
                trainer._total_loss_scalar += self._loss.item()
                self._best.put_back(on_every_node=True)
        return control

    def _begin_epoch(self, call_hooks: Method, args: Any, state: Any, control: Any) -> Any:
        self._until_training.close()
        self._epochs.begin()
        self._has_epoch_ended, start = False, self._epoch_start
        if not self._is_resuming:
            groups = [len(self._optimizer.param_groups)]
            self._epoch_start = {"step": state.global_step, "generators": generators.capture(), "groups": groups}
        elif start and self.resumed:
            state.epoch, state.global_step = float(self._epochs.epoch), start["step"]
            trainable.restore_groups(self._trainer.model, [self._optimizer], self.resumed["trainable"], start["groups"])
            if self._saver.is_own:
                generators.restore(start["generators"])
        return call_hooks(args, state, control)

    def _before_the_batches(self) -> None:
        if self._is_resuming:
            self._restore()
        elif self._skips_data and self._epochs.batches:  # As the Trainer would, which has just loaded them.
            self._generators = generators.capture()
        self._tokens_seen = self._trainer.state.num_input_tokens_seen

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._generators:
            generators.restore(self._generators)
            self._generators = None
        # Before Transformers 5.3, a stream that ends in the middle of a step leaves its gradients to the next epoch.
        if self._saver.is_due(state.global_step) and not self._is_accumulating:
            self._saver.save(state.global_step, self._describe)
        self._saver.trace.note(state.global_step + 1, self._epochs.digests(), [self._optimizer])

    def _train_a_batch(self, training_step: Method, *args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        if self._trainer.accelerator.sync_gradients:
            ddp.average_gradients(self._left_out_by_ddp)
        if self._is_loss_owed:  # The Trainer adds these up in a variable that starts at zero.
            loss, self._is_loss_owed = self._loss.to(loss.device) + loss, False
        return loss

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._epochs.batches += 1
        self._is_accumulating = True
        heartbeat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        epochs, self._is_accumulating = self._epochs, False
        epochs.batches += 1
        state.epoch = epochs.epoch + epochs.batches / epochs.batches_in_epoch
        log_metrics({}, state.global_step)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._has_epoch_ended = True

    def _after_a_step_or_an_epoch(
        self, log_save_and_evaluate: Method, loss: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        log_save_and_evaluate(loss, *args, **kwargs)
        self._loss, trainer = loss, self._trainer
        self._tokens_seen = trainer.state.num_input_tokens_seen
        if self._has_epoch_ended and (trainer.control.should_training_stop or self._epochs.is_the_last):
            self._saver.save(trainer.state.global_step, self._describe, is_last=True)
            self._best.put_back(on_every_node=True)

    def _follow_evaluation(self, get_eval_dataloader: Method, eval_dataset: Any = None) -> Any:
        """Only a loader with persistent workers is used again, and so has a past."""
        name, now = eval_dataset if isinstance(eval_dataset, str) else "", generators.capture()
        saved = self._saver.own.get("evaluations", {}).pop(name, None)
        made = saved.get("made", now) if saved else now
        with generators.borrowed(made if saved else None):  # Making it may draw, as when it measures its samples.
            loader = get_eval_dataloader(eval_dataset)
        is_kept = getattr(loader, "persistent_workers", False) and hasattr(loader, "base_dataloader")
        if is_kept and (name not in self._evaluations or self._evaluations[name].loader is not loader):
            position, _ = follow(loader, ahead=0)
            self._evaluations[name] = _EvaluationLoader(loader, position, made)
            if saved:
                position.resume(saved, self._saver.is_own)
        return loader

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def _log(self, log: Method, logs: dict[str, Any], *start_time: Any, **kwargs: Any) -> None:
        if self._is_resuming:
            return
        if self.resumed and (seconds := logs.get("train_runtime")):  # The summary is of the whole run.
            whole = logs["train_runtime"] = round(time.time() - self._began, 4)
            logs |= {key: round(each * seconds / whole, 3) for key, each in logs.items() if key.endswith("_per_second")}
        log(logs, *([self._began] if self.resumed and any(start_time) else start_time), **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "train_runtime" not in (logs := given["logs"]):  # That is the summary of the run, and no point of a curve.
            log_metrics(self._saver.run.curves(scalars_in(logs)), state.global_step)

    # Saving.

    @property
    def _optimizer(self) -> Any:
        return getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)

    def _objects(self) -> dict[str, Any]:
        scheduler, scaler = self._trainer.lr_scheduler, self._trainer.accelerator.scaler
        optimizer = self._zero or self._optimizer
        objects = {"model": self._model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        return objects | ({"reference": self._trainer.ref_model} if _syncs_reference(self._trainer) else {})

    def _stateful_callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) or is_stateful(callback):
                name = type(callback).__name__
                found[f"{name}.{sum(key.startswith(f'{name}.') for key in found)}"] = callback
        return found

    def _describe(self) -> Snapshot:
        trainer, state, epochs = self._trainer, self._trainer.state, self._epochs
        is_stopped = trainer.control.should_training_stop
        is_epoch_over = epochs.batches >= epochs.batches_in_epoch or (self._has_epoch_ended and not is_stopped)
        self._trackers.keep()
        self._best.keep()
        callbacks = {name: _state_of(callback) for name, callback in self._stateful_callbacks().items()}
        values = vars(state) | {"num_input_tokens_seen": self._tokens_seen}
        rest = {
            # As text, since it is quicker to make than a tree of a long log_history.
            "state": json.dumps(values, default=lambda value: getattr(value, "tolist", value.__str__)()),
            "callbacks": callbacks,
        }
        progress = epochs.describe() | {
            "step": state.global_step,
            "epoch": epochs.epoch + is_epoch_over,
            # A later job goes on after any stop but an early one, such as a time limit's.
            "stopped_early": any(map(_has_run_out_of_patience, trainer.callback_handler.callbacks)),
            "was_told_to_stop": is_stopped and not may_stop_on_sigterm(),
            "seconds": time.time() - self._began,
            "trainable": trainable.describe(trainer.model, [self._optimizer]),
        }
        evaluations = {
            name: each.position.state(None) | {"made": each.made} for name, each in self._evaluations.items()
        }
        own = {
            "position": epochs.position.state(None if is_epoch_over else epochs.fetches),
            "evaluations": self._saver.own.get("evaluations", {}) | evaluations,
            "epoch_start": self._epoch_start,
            "generators": generators.capture(),
            "statistics": ddp.statistics(trainer.model),
            "loss": self._loss,
            "counters": {name: vars(trainer)[name] for name in _counters_of(trainer) if name in vars(trainer)},
            "callbacks": {name: each for name, each in callbacks.items() if is_small(each)},
        }
        return Snapshot(self._objects() | {"trainer": rest}, progress, own)

    # Resuming.

    def _restore_for_the_hooks(self) -> None:
        trainer, rest = self._trainer, self._saver.read("trainer")
        self._restore_state(rest["state"])
        trainable.prune_as_saved(trainer.model, self.resumed and self.resumed.get("trainable"))
        callbacks = (each for each in trainer.callback_handler.callbacks if each is not self)
        if any(not type(each).__module__.startswith(f"{transformers.__name__}.") for each in callbacks):
            self._saver.load({"model": self._model})
        for name, callback in self._stateful_callbacks().items():
            # It may take its state only once `on_train_begin` has set it up. A real error comes again in `_restore`.
            with contextlib.suppress(Exception):
                _load_state(callback, self._saved_callbacks(rest)[name])

    def _restore(self) -> None:
        trainer, saver, rest = self._trainer, self._saver, self._saver.read("trainer")
        self._is_resuming = False
        trainable.restore(trainer.model, [self._optimizer], self.resumed and self.resumed.get("trainable"))
        saver.load(self._objects())
        self._restore_state(rest["state"])
        self._best.put_back(on_every_node=False)
        callbacks = self._stateful_callbacks()
        for name, saved in self._saved_callbacks(rest).items():
            if name in callbacks and not is_same(saved := placed(saved, own := _state_of(callbacks[name])), own):
                _load_state(callbacks[name], saved)
        vars(trainer).update(saver.own["counters"])
        ddp.restore_statistics(trainer.model, saver.own["statistics"])
        self._epochs.resume()
        # After a finished run, the program may draw the next one's data, which must not change with the world size.
        if saver.is_own or self._epochs.has_nothing_left:
            generators.restore(saver.own["generators"])
            self._generators = saver.own["generators"] if self._is_in_the_epoch else None
        else:
            shared_generators.restore(saver.own["generators"])

    def _restore_state(self, text: str) -> None:
        saved = {name: value for name, value in json.loads(text).items() if name not in _FROM_THIS_START}
        vars(self._trainer.state).update(saved)

    def _saved_callbacks(self, rest: dict[str, Any]) -> dict[str, Any]:
        own = self._saver.own.get("callbacks", {}) if self._saver.is_own else {}
        return dict(rest["callbacks"]) | copy.deepcopy(own)


def _syncs_reference(trainer: Any) -> bool:
    """TRL then moves the reference model towards the one that trains."""
    return bool(getattr(trainer.args, "sync_ref_model", False))


def _counters_of(trainer: Any) -> tuple[str, ...]:
    is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    return _COUNTERS + _TRL_COUNTERS if is_trl else _COUNTERS


def _state_of(callback: Any) -> Any:
    return callback.state_dict() if is_stateful(callback) else callback.state().get("attributes", {})


def _load_state(callback: Any, state: Any) -> None:
    callback.load_state_dict(state) if is_stateful(callback) else vars(callback).update(state)
