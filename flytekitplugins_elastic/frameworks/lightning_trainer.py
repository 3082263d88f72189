"""`resumable` for Lightning's Trainer.

The state is Lightning's own checkpoint, so every `state_dict` and checkpoint hook takes part. It is saved as a batch
begins, when the last one's validation and the last epoch's end are done, and the loops go on from that same point.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..progress import heartbeat, log_metrics, scalars_in
from . import ddp, generators
from .lightning_strategy import data_parallel_size, fit_to_the_job, refuse_strategy
from .patches import class_names, refuse, refuse_optimizers, wrap, wrapped
from .position import Position
from .saver import Box, Saver

Method = Callable[..., Any]


def make_resumable(trainer: Any) -> Any:
    if "fit" not in vars(trainer):
        refuse_strategy(trainer.strategy)
        fit_to_the_job(trainer)
        wrap(trainer, "fit", partial(_fit, trainer))
    return trainer


def _fit(trainer: Any, fit: Method, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(fit).bind(*args, **kwargs)
    if any(class_names(callback) & {"LearningRateFinder", "BatchSizeFinder"} for callback in trainer.callbacks):
        refuse("the Tuner", "tune in a task of its own")
    if "dataloader_iter" in inspect.signature(call.args[0].training_step).parameters:
        refuse("a training_step that takes dataloader_iter", "let it take a batch")
    library = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer")
    callback_class = sys.modules[library.__module__.removesuffix(".trainer.trainer")].Callback
    run = type("Resumable", (_Run, callback_class), {})(trainer)
    with contextlib.ExitStack() as stack:
        for owner, method, wrapper in run.wrappers:
            stack.enter_context(wrapped(owner, method, wrapper))
        trainer.callbacks.insert(0, run)
        stack.callback(lambda: trainer.callbacks.remove(run))
        if run.resumed and "ckpt_path" in call.arguments:
            call.arguments["ckpt_path"] = None
        return fit(*call.args, **call.kwargs)


class _Run:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._saver, self._loop = trainer, Saver("lightning"), trainer.fit_loop.epoch_loop
        self.resumed = self._saver.progress
        self.wrappers: list[tuple[Any, str, Method]] = [
            (trainer._checkpoint_connector, "resume_start", self._load),
            (trainer.strategy, "load_optimizer_state_dict", self._load_optimizers),
            (trainer.strategy, "process_dataloader", self._follow),
            (self._loop, "reset", self._begin_epoch),
            (trainer.strategy, "on_train_end", self._save_last),
            (trainer._logger_connector, "log_metrics", self._pass_metrics_on),
        ]
        self._is_sharded = "ModelParallelStrategy" in class_names(trainer.strategy)
        self._followed: list[Position] = []
        self._is_resuming = self.resumed is not None
        self._generators: bytes | None = None
        self._epoch_sums: dict[str, Any] = {}
        self._step: int | None = None

    def _follow(self, process: Method, loader: Any) -> Any:
        loader, strategy = process(loader), self._trainer.strategy
        if not self._trainer.training:
            return loader
        position = Position(loader, data_parallel_size(strategy), ahead=2)
        position.is_held = self._is_resuming
        self._followed.append(position)
        return position.tracked

    @property
    def _positions(self) -> list[Position]:
        self._followed = self._followed[-len(self._trainer.fit_loop._combined_loader.flattened) :]  # They are reloaded.
        return self._followed

    def _load(self, read_file: Method, *args: Any, **kwargs: Any) -> None:
        if self.resumed is None:
            read_file(*args, **kwargs)
            return
        trainer, module = self._trainer, self._trainer.lightning_module
        if self._is_sharded:  # Such a strategy takes neither the model nor the optimizers from a checkpoint.
            self._saver.load({"model": module, "optimizers": [*trainer.optimizers]})
        else:
            trainer.precision_plugin.convert_module(module)  # Lightning would do so after loading, which rounds.
        # The hooks get the saved weights, and these are the module's own tensors wherever the two match.
        weights, rest = Box(module.state_dict()), Box()
        self._saver.load({"trainer": rest} if self._is_sharded else {"trainer": rest, "model": weights})
        checkpoint = {"optimizer_states": [], **rest.contents, "state_dict": weights.contents}
        trainer._checkpoint_connector._loaded_checkpoint = checkpoint
        trainer.should_stop = self.resumed["should_stop"]

    def _load_optimizers(self, from_checkpoint: Method, checkpoint: dict[str, Any]) -> None:
        """Straight to their devices. They did not exist yet when the rest was loaded."""
        if self.resumed is None:
            from_checkpoint(checkpoint)
        else:
            self._saver.load({"optimizers": [*self._trainer.optimizers]})

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        refuse_optimizers(trainer.optimizers)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if len(self._positions) > 1 and trainer.num_training_batches == float("inf"):
            refuse("several training loaders of which one has no length", "combine them in one loader")
        ddp.prepare(trainer.strategy.model)

    def _begin_epoch(self, reset: Method) -> None:
        """Lightning's own restart guesses where the checkpoint was made, and repeats or drops a validation for it."""
        if not self._is_resuming or self.resumed is None:
            reset()
            return
        trainer, own, is_own, self._is_resuming = self._trainer, self._saver.own, self._saver.is_own, False
        self._loop.restarting = False
        self._loop.reset_restart_stage()
        self._loop.val_loop.reset_restart_stage()
        if len(own["positions"]) != len(self._positions):
            raise ValueError(f"The checkpoint has {len(own['positions'])} training loaders, and this run has others.")
        if self.resumed["batch"] is None:
            reset()
        else:
            self._go_back_to_the_batch(self.resumed, own["positions"][0])
        for position, saved in zip(self._positions, own["positions"], strict=True):
            is_last = position.trained_in(saved) >= trainer.num_training_batches
            position.resume(saved, is_own, trainer.num_training_batches - 1 if is_last else None)
        ddp.restore_statistics(trainer.lightning_module, own["statistics"])
        trainer.callback_metrics.update(own["metrics"])
        if is_own:
            generators.restore(own["generators"])
            self._generators = None if self.resumed["batch"] is None else own["generators"]
            self._epoch_sums = own["epoch_sums"]
        iter(trainer.fit_loop._data_fetcher)

    def _go_back_to_the_batch(self, resumed: dict[str, Any], first_loader: dict[str, Any]) -> None:
        trainer, progress = self._trainer, self._loop.batch_progress
        trainer.accumulate_grad_batches = resumed["accumulation"]  # A callback may have set it as the epoch began.
        batch = min(
            resumed["batch"] * first_loader["stride"] // self._positions[0].stride, trainer.num_training_batches - 1
        )
        progress.total.reset_on_restart()
        progress.reset_on_run()
        progress.current.increment_by(batch)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if self._step is None:
            self._step = trainer.global_step
            if self.resumed:
                trainer.fit_loop.on_iteration_done()  # Or this epoch's end would not step a ReduceLROnPlateau.
        if self._generators:
            generators.restore(self._generators)
            self._generators = None
        # No gradients are waiting just after a step.
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if self._saver.is_due(trainer.global_step) and has_stepped:
            self._saver.save(trainer.global_step, partial(self._describe, batch_idx))

    def _pass_metrics_on(self, log: Method, metrics: dict[str, Any], step: int | None = None) -> None:
        """Lightning calls this for its loggers, whether or not it has any."""
        if not self._trainer.sanity_checking:
            log_metrics(scalars_in(metrics), self._trainer.global_step)
        log(metrics, step)

    def on_train_batch_end(self, *_: Any) -> None:
        log_metrics({}, self._trainer.global_step)
        for key, metric in self._epoch_metrics().items() if self._epoch_sums else ():
            if saved := self._epoch_sums.pop(key, None):
                is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
                combine = metric.meta.reduce_fx if is_extreme else torch.add
                metric.value = combine(saved[0].to(metric.value.device), metric.value)
                if metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = metric.cumulated_batch_size + saved[1].item()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._epoch_sums = {}

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def _epoch_metrics(self) -> dict[str, Any]:
        """What `self.log(on_epoch=True)` adds up. Early stopping and schedulers may act on it."""
        results = self._loop._results.items()
        return {
            key: metric for key, metric in results if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }

    def _save_last(self, on_train_end: Method) -> None:
        """After every other hook, since some put averaged weights into the model."""
        on_train_end()
        self._saver.save(self._trainer.global_step, partial(self._describe, None))

    def _describe(self, batch: int | None) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if self._is_sharded:  # The strategy would move every shard to the CPU first, or gather them.
                own_shards = trainer.lightning_module.state_dict
                stack.enter_context(wrapped(trainer.strategy, "lightning_module_state_dict", lambda _: own_shards()))
                stack.enter_context(wrapped(trainer.strategy, "optimizer_state", lambda _, each: each.state_dict()))
            rest = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        for key in ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"):
            rest.pop(key, None)  # They may hold any object, and `fit` does not read them.
        rest["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        state = {"model": rest.pop("state_dict"), "optimizers": [*trainer.optimizers], "trainer": rest}
        rest["optimizer_states"] = [each | {"state": {}} for each in rest.get("optimizer_states", ())]  # For hooks.
        # Any other stop, as for a time limit or on SIGTERM, is one to go on from.
        stops = trainer.should_stop and any(each.stopping_reason.value for each in trainer.early_stopping_callbacks)
        progress = {"batch": batch, "accumulation": trainer.accumulate_grad_batches, "should_stop": stops}
        sums = self._epoch_metrics().items()
        own = {
            "positions": [each.state(None if batch is None else self._trained(each)) for each in self._positions],
            "generators": generators.capture(),
            "statistics": ddp.statistics(trainer.lightning_module),
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "epoch_sums": self._epoch_sums | {k: (m.value, getattr(m, "cumulated_batch_size", None)) for k, m in sums},
        }
        return state, progress, own

    def _trained(self, position: Position) -> int:
        fetcher = self._trainer.fit_loop._data_fetcher
        if position.is_exhausted and fetcher.length is not None:  # It is shorter than the others.
            return position.fetched
        return position.fetched - 1 - len(fetcher.batches)
