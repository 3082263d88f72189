"""`resumable` for Lightning's Trainer.

The state is Lightning's own checkpoint, so every `state_dict` and checkpoint hook takes part. It is saved as a batch
begins, when the last one's validation and the last epoch's end are done, and the loops go on from that same point.

A resume runs the hooks that started the run and the epoch again, since they set up things that no state has. It then
restores the state over whatever else they did.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from functools import partial
from typing import Any

import torch

from ..checkpoint.format.modules import meet
from ..progress import heartbeat, log_metrics, scalars_in
from ..system.pause import began_as_standby
from . import ddp, generators, global_batch, lightning_metrics, shared_generators, trainable
from .lightning_batch import HeldBatch, StepPosition
from .lightning_checkpoint import LightningCheckpoint
from .lightning_files import BestCheckpoints, Loggers
from .lightning_loaders import Loaders, Moment, moment_of, reliving, restore_data_module
from .lightning_standby import LateStart
from .lightning_strategy import fit_to_the_job, refuse_strategy
from .options import DEFAULTS, RunOptions, wrap_with
from .patches import Method, class_names, do_nothing, refuse, refuse_optimizers, replaced, wrapped
from .position import Position
from .saver import Saver, Snapshot, may_stop_on_sigterm


def make_resumable(trainer: Any, options: RunOptions = DEFAULTS) -> Any:
    if "fit" not in vars(trainer):
        refuse_strategy(trainer.strategy)
        fit_to_the_job(trainer)
    wrap_with(options, trainer, "fit", _fit)
    return trainer


def _package_of(trainer: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`."""
    library = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer")
    return sys.modules[library.__module__.removesuffix(".trainer.trainer")]


def _fit(trainer: Any, options: RunOptions, fit: Method, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(fit).bind(*args, **kwargs)
    if "dataloader_iter" in inspect.signature(call.args[0].training_step).parameters:
        refuse("a training_step that takes dataloader_iter", "let it take a batch")
    with contextlib.ExitStack() as stack:
        kind = type("Resumable", (_Run, _package_of(trainer).Callback), {})

        def begin() -> Any:
            return kind(trainer, Saver("lightning", type(call.args[0]), options), stack)

        if began_as_standby() and not call.arguments.get("ckpt_path"):
            LateStart(trainer, _package_of(trainer), begin, stack)
            return fit(*args, **kwargs)
        run = begin()
        trainer.callbacks.insert(0, run)
        stack.callback(lambda: trainer.callbacks.remove(run))
        if run.resumed and "ckpt_path" in call.arguments:
            call.arguments["ckpt_path"] = None
        return fit(*call.args, **call.kwargs)


def _has_stopped_early(callback: Any) -> bool:
    reason = getattr(callback, "stopping_reason", None)  # Lightning 2.5 has none.
    return bool(reason.value if reason else callback.stopped_epoch or callback.wait_count >= max(1, callback.patience))


class _Run:
    def __init__(self, trainer: Any, saver: Saver, stack: contextlib.ExitStack) -> None:
        self._trainer, self._saver, self._stack, self._loop = trainer, saver, stack, trainer.fit_loop.epoch_loop
        self.resumed = saver.progress
        self._checkpoint, self._sums = LightningCheckpoint(trainer, saver), lightning_metrics.EpochSums(trainer)
        self._loggers = Loggers(trainer, saver, stack)
        batch = HeldBatch(trainer, stack) if saver.options.hold_batch and global_batch.may_change_size() else None
        self._training = Loaders(trainer, trainer.fit_loop, saver.own.get("loaders_made"), saver.is_own, batch)
        self._validation = Loaders(trainer, self._loop.val_loop, saver.own.get("validation_made"), saver.is_own)
        self._epoch_start: Moment | None = saver.own.get("epoch_start")
        self._is_resuming = self.resumed is not None
        self._is_catching_up = self.resumed is not None and self.resumed["batch"] is not None
        self._step: int | None = None
        self._until_restored = stack.enter_context(contextlib.ExitStack())
        for owner, method, wrapper in (
            (trainer.fit_loop, "setup_data", self._training.set_up),
            (self._loop.val_loop, "setup_data", self._validation.set_up),
            (trainer.strategy, "process_dataloader", self._follow),
            (trainer.strategy, "on_train_end", self._save_last),
            (trainer._logger_connector, "log_metrics", self._pass_metrics_on),
        ):
            stack.enter_context(wrapped(owner, method, wrapper))
        if self.resumed:
            self._prepare_to_resume()

    def _prepare_to_resume(self) -> None:
        trainer, stack = self._trainer, self._stack
        self._until_restored.enter_context(self._loggers.muted())
        stack.enter_context(replaced(trainer, num_sanity_val_steps=0))
        for owner, method, wrapper in (
            (trainer._checkpoint_connector, "resume_start", self._offer_the_checkpoint),
            (trainer.strategy, "load_optimizer_state_dict", do_nothing),
            (trainer.strategy, "on_train_start", self._after_the_start_hooks),
            (self._loop, "reset", self._begin_epoch),
        ):
            stack.enter_context(wrapped(owner, method, wrapper))

    # A run, in the order of Lightning's hooks.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if any(class_names(callback) & {"LearningRateFinder", "BatchSizeFinder"} for callback in trainer.callbacks):
            refuse("the Tuner", "tune in a task of its own")
        if trainer.strategy.root_device.type == "cpu":  # The state will have only its state dict.
            meet(module)
        self._loggers.opened()
        if trainer.loggers or trainer.checkpoint_callbacks:
            self._saver.save_the_start()

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        refuse_optimizers(trainer.optimizers)
        self._best = BestCheckpoints(trainer, self._saver, self._stack)
        self._left_out_by_ddp = ddp.prepare(trainer.strategy.model)

    def _follow(self, process: Method, loader: Any) -> Any:
        return self._validation.follow(self._training.follow(process(loader), self._is_resuming), is_held=False)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if len(self._training.positions) > 1 and trainer.num_training_batches == float("inf"):
            refuse("several training loaders of which one has no length", "combine them in one loader")

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._epoch_start = moment_of(trainer) | {
            "groups": [len(optimizer.param_groups) for optimizer in trainer.optimizers],
        }

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        saver, step = self._saver, trainer.global_step
        if self._step is None:
            self._step, saver.trace.parameters = step, [*module.parameters()]
            if self.resumed:
                trainer.fit_loop.on_iteration_done()  # Or this epoch's end would not step a ReduceLROnPlateau.
        if self._is_catching_up:  # Loading this batch has drawn from the generators, and may have moved the data on.
            self._is_catching_up = False
            restore_data_module(trainer, self._checkpoint.datamodule)
            if saver.is_own:
                generators.restore(saver.own["generators"])
        has_stepped, self._step = step != self._step, step
        # No accumulated gradients wait just after a step. The epoch that ends SWA cannot be entered from outside.
        if saver.is_due(step) and has_stepped and not trainer.fit_loop._skip_backward:
            saver.save(step, partial(self._describe, batch_idx))
        digests = [digest for each in self._training.positions for digest in each.digests(self._trained(each), 1)]
        saver.trace.note(step + 1, digests, trainer.optimizers)

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if not (module.automatic_optimization and trainer.fit_loop._should_accumulate()):
            ddp.average_gradients(self._left_out_by_ddp)

    def on_train_batch_end(self, *_: Any) -> None:
        log_metrics({}, self._trainer.global_step)
        self._sums.add_the_saved()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._sums.end_epoch()

    def _pass_metrics_on(self, log: Method, metrics: dict[str, Any], step: int | None = None) -> None:
        """Lightning calls this for its loggers, whether or not it has any."""
        if not self._trainer.sanity_checking:
            log_metrics(self._saver.run.curves(scalars_in(metrics)), self._trainer.global_step)
        log(metrics, step)

    def _save_last(self, on_train_end: Method) -> None:
        """After every other hook, since some put averaged weights into the model."""
        on_train_end()
        self._saver.save(self._trainer.global_step, partial(self._describe, None), is_last=True)

    def on_fit_end(self, *_: Any) -> None:
        if self._is_resuming:  # Nothing was left to train.
            self._restore()
            generators.restore(self._saver.own["generators"])  # At any world size: the next run's data may be drawn.
        self._best.put_on_every_node()

    # Saving.

    def _describe(self, batch: int | None) -> Snapshot:
        trainer, module = self._trainer, self._trainer.lightning_module
        self._loggers.keep()
        self._best.keep(is_last=batch is None)
        shared, own_checkpoint = self._checkpoint.describe()
        # Under manual optimisation, one optimizer may have stepped while another's gradients wait.
        waiting = () if module.automatic_optimization else module.named_parameters()
        gradients = {name: parameter.grad for name, parameter in waiting if parameter.grad is not None}
        is_sharded = any(hasattr(gradient, "to_local") for gradient in gradients.values())
        progress = {
            "batch": batch,
            "accumulation": trainer.accumulate_grad_batches,
            "stride": self._stride,
            "should_stop": trainer.should_stop and any(map(_has_stopped_early, trainer.early_stopping_callbacks)),
            "was_told_to_stop": trainer.should_stop and not may_stop_on_sigterm(),
            "trainable": trainable.describe(module, trainer.optimizers),
            "sharded_gradients": [*gradients] if is_sharded else [],
        }
        own = {
            "checkpoint": own_checkpoint,
            "positions": [
                each.state(None if batch is None else self._trained(each)) for each in self._training.positions
            ],
            "validation": [each.state(None) for each in self._validation.positions],
            "validated": dict(self._loop.val_loop._seen_batches_per_dataloader),
            "loaders_made": self._training.made,
            "validation_made": self._validation.made,
            "epoch_start": self._epoch_start,
            "generators": generators.capture(),
            "statistics": ddp.statistics(module),
            "syncs_buffers": getattr(trainer.strategy.model, "require_forward_param_sync", None),
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "torchmetrics": lightning_metrics.torchmetrics_states(trainer),
            **self._sums.describe(),
        }
        if is_sharded:
            return Snapshot(shared | {"gradients": gradients}, progress, own)
        return Snapshot(shared, progress, own, per_rank=gradients or None)

    @property
    def _stride(self) -> int:
        return sum(position.stride for position in self._training.positions)

    def _trained(self, position: Position) -> int:
        if isinstance(position, StepPosition):
            return position.batch
        fetcher = self._trainer.fit_loop._data_fetcher
        if position.is_exhausted and fetcher.length is not None:  # It is shorter than the others.
            return position.fetched
        return position.fetched - 1 - len(fetcher.batches)

    # Resuming.

    def _offer_the_checkpoint(self, *_: Any, **__: Any) -> None:
        self._checkpoint.offer()
        if resumed := self.resumed:  # A later job goes on after any stop but an early one, such as a time limit's.
            is_final = resumed.get("was_told_to_stop") and (self._saver.is_stop_final or resumed["batch"] is not None)
            self._trainer.should_stop = bool(resumed["should_stop"] or is_final)

    def _after_the_start_hooks(self, on_train_start: Method) -> None:
        on_train_start()
        trainer, start = self._trainer, self._epoch_start
        if not (self._is_catching_up and start):
            self._restore()
            return
        module, made = trainer.lightning_module, self._training.made
        trainable.restore_groups(
            module, trainer.optimizers, self.resumed and self.resumed["trainable"], start["groups"]
        )
        with reliving(trainer, start, self._saver.is_own):
            hooks = sys.modules[f"{_package_of(trainer).__name__}.trainer.call"]
            hooks._call_callback_hooks(trainer, "on_train_epoch_start")
            hooks._call_lightning_module_hook(trainer, "on_train_epoch_start")
        self._epoch_start = start
        streams = not all(each.is_indexed for each in self._training.positions)
        if streams and made and not trainer.current_epoch:  # The first epoch's stream is opened before its hooks.
            restore_data_module(trainer, made["datamodule"])
        self._restore(with_data_module=not streams)

    def _restore(self, with_data_module: bool = True) -> None:
        """A stream is read again from the epoch's start, so its data module has to wait there until that is done."""
        trainer, module, saver, own = self._trainer, self._trainer.lightning_module, self._saver, self._saver.own
        self._checkpoint.restore()
        if with_data_module:
            restore_data_module(trainer, self._checkpoint.datamodule)
        self._restore_gradients()
        ddp.restore_statistics(module, own["statistics"])
        trainer.callback_metrics.update(own["metrics"])
        if saver.is_own:
            generators.restore(own["generators"])
            lightning_metrics.restore_torchmetrics(trainer, own.get("torchmetrics", {}))
            self._sums.restore(own)
            if own.get("syncs_buffers") is False:  # Under manual optimisation, DDP does so in its first step alone.
                trainer.strategy.model.require_forward_param_sync = False
        else:
            shared_generators.restore(own["generators"])
            self._sums.restore_evenly(saved := saver.own_of_every_rank())
            lightning_metrics.merge_torchmetrics(trainer, [each.get("torchmetrics", {}) for each in saved])
        self._until_restored.close()

    def _restore_gradients(self) -> None:
        parameters = dict(self._trainer.lightning_module.named_parameters())
        names = self.resumed.get("sharded_gradients", ()) if self.resumed else ()
        gradients = {name: torch.empty_like(parameters[name]) for name in names}
        if gradients:
            self._saver.load({"gradients": gradients})
        for name, gradient in (gradients or self._saver.read_per_rank() or {}).items():
            parameters[name].grad = gradient.to(parameters[name].device)

    def _begin_epoch(self, reset: Method) -> None:
        """Lightning's own restart guesses where the checkpoint was made, and repeats or drops a validation for it."""
        if not self._is_resuming or self.resumed is None:
            reset()
            return
        trainer, own, is_own, self._is_resuming = self._trainer, self._saver.own, self._saver.is_own, False
        positions = self._training.positions
        self._loop.restarting = False
        self._loop.reset_restart_stage()
        self._loop.val_loop.reset_restart_stage()
        if len(own["positions"]) != len(positions):
            raise ValueError(f"The checkpoint has {len(own['positions'])} training loaders, and this run has others.")
        stride = self.resumed.get("stride") or sum(saved.get("stride", 0) for saved in own["positions"]) or self._stride
        accumulation = self.resumed["accumulation"]
        global_batch.tell_change(stride * accumulation, self._stride * accumulation)
        if self.resumed["batch"] is None:
            reset()
        else:
            self._go_back_to_the_batch(self.resumed, own["positions"][0])
        for position, saved in zip(positions, own["positions"], strict=True):
            is_last = position.trained_in(saved) >= trainer.num_training_batches
            position.resume(saved, is_own, trainer.num_training_batches - 1 if is_last else None)
        if own.get("validation"):
            self._resume_validation()
        if trainer.current_epoch == 0 or getattr(trainer.fit_loop, "is_resuming", False):  # Otherwise the loop does.
            iter(trainer.fit_loop._data_fetcher)

    def _resume_validation(self) -> None:
        trainer, own, loop = self._trainer, self._saver.own, self._loop.val_loop
        if loop._combined_loader is None:
            data_module, trainer.validating = moment_of(trainer)["datamodule"], True
            loop.setup_data()
            trainer.training = True
            restore_data_module(trainer, data_module)
        loop._last_val_dl_reload_epoch = own["validation_made"]["epoch"]
        loop._seen_batches_per_dataloader.update(own["validated"])
        for position, saved in zip(self._validation.positions, own["validation"], strict=False):
            position.resume(saved, self._saver.is_own)

    def _go_back_to_the_batch(self, resumed: dict[str, Any], first_loader: dict[str, Any]) -> None:
        trainer, progress = self._trainer, self._loop.batch_progress
        trainer.accumulate_grad_batches = resumed["accumulation"]  # A callback may have set it as the epoch began.
        batch = resumed["batch"] * first_loader["stride"] // self._training.positions[0].stride
        progress.total.reset_on_restart()
        progress.reset_on_run()
        progress.current.increment_by(min(batch, trainer.num_training_batches - 1))
