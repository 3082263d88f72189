"""What rank 0 of a Lightning run writes: one folder or run for each logger, and each callback's best checkpoint."""

from __future__ import annotations

import contextlib
import csv
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from . import ranks, trackers
from .kept_files import NewFiles, is_local
from .log_folders import EventFiles, Table
from .patches import Method, class_names, do_nothing, wrapped
from .saver import Saver


class Loggers(trackers.TrackerHooks):
    """Make it before `fit` opens them, and call `opened` once it has."""

    def __init__(self, trainer: Any, saver: Saver, stack: contextlib.ExitStack) -> None:
        super().__init__()
        self._loggers, self._saver, self._stack = trainer.loggers, saver, stack
        kinds = {
            "TensorBoardLogger": self._tensorboard,
            "CSVLogger": self._csv,
            "MLFlowLogger": self._mlflow,
            "WandbLogger": self._wandb,
            "DummyLogger": do_nothing,
        }
        unknown = []
        for index, logger in enumerate(() if ranks.rank() else trainer.loggers):
            if kind := next((name for name in kinds if name in class_names(logger)), None):
                kinds[kind](logger, f"logger-{index}")
                if kind in ("MLFlowLogger", "WandbLogger"):  # Only the first of its kind is followed.
                    del kinds[kind]
            else:
                unknown.append(logger)
        trackers.warn_of(unknown if saver.progress else ())

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for logger in self._loggers:
                stack.enter_context(wrapped(logger, "log_metrics", do_nothing))
            yield

    def _keep_the_version(self, logger: Any, name: str) -> None:
        if logger._experiment is not None:  # The program has opened it, perhaps in a new version.
            logger.finalize("success")
            logger._experiment = None
        logger._version = self._saver.files.notes.setdefault(name, logger.version)
        self._before_a_save.append(logger.save)

    def _tensorboard(self, logger: Any, name: str) -> None:
        self._keep_the_version(logger, name)
        if self._saver.progress:
            self._stack.enter_context(wrapped(logger, "log_hyperparams", do_nothing))
        if is_local(logger.log_dir):
            files = EventFiles(self._saver, name, logger.log_dir)
            self._when_opened.append(files.opened)
            self._before_a_save.append(files.keep)
            self._stack.push(lambda error, *_: None if error else files.close())

    def _csv(self, logger: Any, name: str) -> None:
        self._keep_the_version(logger, name)
        with warnings.catch_warnings():
            if not self._saver.is_first_start:
                warnings.filterwarnings("ignore", "Experiment logs directory")
            writer = logger.experiment
        table = Table(self._saver, name, writer.metrics_file_path)
        writer.metrics_keys = next(csv.reader(table.put_back().decode().splitlines(keepends=True)), [])
        self._before_a_save.append(table.keep)

    def _mlflow(self, logger: Any, name: str) -> None:
        tracker = trackers.Mlflow(self._saver.files, self._stack)
        self._when_opened.append(lambda: tracker.opened(logger.experiment, logger.run_id))
        self._before_a_save.append(tracker.keep)

    def _wandb(self, logger: Any, name: str) -> None:
        tracker = trackers.Wandb(self._saver.files, self._stack)
        self._when_opened.append(lambda: tracker.opened(logger.experiment))
        self._before_a_save.append(tracker.keep)


class BestCheckpoints:
    """Make it once each ModelCheckpoint has its folder. Sharded and remote ones are where every pod finds them."""

    def __init__(self, trainer: Any, saver: Saver, stack: contextlib.ExitStack) -> None:
        self._trainer, self._saver, self._kept = trainer, saver, saver.files
        is_sharded = "ModelParallelStrategy" in class_names(trainer.strategy)
        found = [each for each in trainer.callbacks if "ModelCheckpoint" in class_names(each)]
        self._callbacks = {
            f"best-{i}": each for i, each in enumerate(found) if is_local(each.dirpath) and not is_sharded
        }
        for name, callback in () if ranks.rank() else self._callbacks.items():
            new = NewFiles(callback.dirpath, self._kept)
            new.remove_since(saver.step)  # Or the callback would number the files that it writes again.
            self._kept.put_back(name, callback.dirpath)
            stack.enter_context(wrapped(callback, "_save_checkpoint", partial(self._write, callback, new)))
            stack.push(lambda error, *_, new=new: None if error else new.close())

    def keep(self, is_last: bool) -> None:
        for name, callback in () if ranks.rank() else self._callbacks.items():
            # Without a monitor the best is the newest, and by default the end of this epoch brings a newer one.
            is_newer_due = callback.every_n_epochs == 1 and callback._should_save_on_train_epoch_end(self._trainer)
            is_needed = is_last or callback.monitor is not None or not is_newer_due
            best = [os.path.relpath(path, callback.dirpath)] if is_needed and (path := callback.best_model_path) else []
            self._kept.follow_on_disk(name, callback.dirpath, best)

    def put_on_every_node(self) -> None:
        """For `ckpt_path="best"`, which every rank reads."""
        for name, callback in self._callbacks.items():
            self._kept.put_back(name, callback.dirpath)
        ranks.wait_for_all()

    def _write(self, callback: Any, new: NewFiles, write: Method, trainer: Any, path: str) -> None:
        if not Path(path).exists():
            new.note(os.path.relpath(path, callback.dirpath), self._saver.step)
        write(trainer, path)
