"""What rank 0 of a Transformers run writes: one folder or run for each tracker, and the best checkpoint."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from transformers.integrations import integration_utils as integrations

from . import ranks, trackers
from .kept_files import is_local
from .log_folders import EventFiles
from .patches import do_nothing, wrapped
from .saver import Saver

_NO_TRACKERS = ("CodeCarbonCallback", "FlyteCallback", "KubeflowCallback")
_TO_TRAIN_ON = ("optimizer", "scheduler", "scaler", "rng_state", "trainer_state")
"""The files of a checkpoint that the best model does not need."""


class Trackers(trackers.TrackerHooks):
    """Make it before `on_train_begin` opens them, and call `opened` once it has."""

    def __init__(self, trainer: Any, saver: Saver, stack: contextlib.ExitStack) -> None:
        super().__init__()
        self._args, self._saver, self._stack = trainer.args, saver, stack
        self.callbacks = [each for each in trainer.callback_handler.callbacks if _is_tracker(each)]
        kinds = {
            integrations.TensorBoardCallback: self._tensorboard,
            integrations.MLflowCallback: self._mlflow,
            integrations.WandbCallback: self._wandb,
        }
        unknown = []
        for callback in () if ranks.rank() else self.callbacks:
            kind = next((kind for kind in kinds if isinstance(callback, kind)), None)
            if kind is None or getattr(callback, "tb_writer", None):
                unknown.append(callback)
            else:
                kinds.pop(kind)(callback)
        trackers.warn_of(unknown if saver.progress else ())

    def _tensorboard(self, callback: Any) -> None:
        output, notes = self._args.output_dir, self._saver.files.notes
        owner = callback if hasattr(callback, "logging_dir") else self._args  # It moved in Transformers 5.
        folder = owner.logging_dir or os.path.join(output, integrations.default_logdir())
        if Path(folder).is_relative_to(output):  # By default it is named after the time and the host.
            folder = os.path.join(output, notes.setdefault("tensorboard", os.path.relpath(folder, output)))
        owner.logging_dir = folder
        files = EventFiles(self._saver, "tensorboard", folder) if is_local(folder) else None
        callback._init_summary_writer(self._args)
        if self._saver.progress:
            self._stack.enter_context(wrapped(callback, "on_train_begin", do_nothing))
        if files:
            files.opened()
            self._before_a_save += [callback.tb_writer.flush, files.keep]
            self._stack.push(lambda error, *_: None if error else files.close())

    def _mlflow(self, callback: Any) -> None:
        import mlflow

        tracker = trackers.Mlflow(self._saver.files, self._stack)

        def opened() -> None:
            if run := mlflow.active_run():
                tracker.opened(mlflow.MlflowClient(), run.info.run_id)

        self._when_opened.append(opened)
        self._before_a_save.append(tracker.keep)

    def _wandb(self, callback: Any) -> None:
        import wandb

        tracker = trackers.Wandb(self._saver.files, self._stack)
        self._when_opened.append(lambda: tracker.opened(wandb.run))
        self._before_a_save.append(tracker.keep)


def _is_tracker(callback: object) -> bool:
    kinds = (kind for kind in type(callback).__mro__ if kind.__module__ == integrations.__name__)
    return any(kind.__name__ not in _NO_TRACKERS for kind in kinds)


class BestModel:
    """That of a sharded model is too large to keep, and its ranks need a shared folder to write it anyway."""

    def __init__(self, trainer: Any, saver: Saver) -> None:
        self._trainer, self._kept = trainer, saver.files

    def keep(self) -> None:
        trainer = self._trainer
        if ranks.rank() or trainer.is_deepspeed_enabled or not (best := trainer.state.best_model_checkpoint):
            return
        if not any(hasattr(parameter, "to_local") for parameter in trainer.model.parameters()):
            paths = [
                path for path in Path(best).rglob("*") if path.is_file() and not path.name.startswith(_TO_TRAIN_ON)
            ]
            if paths:
                folder = Path(best).parent
                self._kept.follow_on_disk("best", str(folder), [str(path.relative_to(folder)) for path in paths])

    def put_back(self, on_every_node: bool) -> None:
        state, output = self._trainer.state, self._trainer.args.output_dir
        if names := self._kept.names_in("best"):
            state.best_model_checkpoint = os.path.join(output, Path(min(names)).parts[0])
            if on_every_node or not ranks.rank():
                self._kept.put_back("best", output)
            if on_every_node:
                ranks.wait_for_all()
        best = state.best_model_checkpoint
        if on_every_node and best and self._trainer.args.load_best_model_at_end and not os.path.isdir(best):
            raise FileNotFoundError(
                f"load_best_model_at_end needs {best}, which is not on this node: "
                "give the Trainer an output_dir that all pods share."
            )
