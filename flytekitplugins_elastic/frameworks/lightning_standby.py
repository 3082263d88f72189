"""Lets a standby go through `fit` until its model is wrapped, before the run begins and reads its checkpoint.

The checkpoint names the loggers' folders and runs, which Lightning opens first of all. So a standby puts off opening
them, and ModelCheckpoint's choice of a folder. If one of the program's hooks needs them sooner, it pauses there.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..checkpoint.format.modules import meet
from . import wrap_ahead
from .patches import Method, class_names, replaced, wrapped


class LateStart:
    """`begin` makes the run's callback, which pauses the standby. It has no collective, so one rank may be early."""

    def __init__(self, trainer: Any, package: Any, begin: Callable[[], Any], stack: contextlib.ExitStack) -> None:
        self._trainer, self._package, self._make_run, self._stack = trainer, package, begin, stack
        self._run: Any = None
        self._has_caught_up = self._has_hidden_loggers = False
        self._put_off: list[Callable[[], object]] = []
        self._until_it_begins = stack.enter_context(contextlib.ExitStack())
        self._hidden = stack.enter_context(contextlib.ExitStack())
        hooks = sys.modules[f"{package.__name__}.trainer.call"]
        for owner, method, wrapper in (
            (trainer, "_Trainer__setup_profiler", self._set_up_profiler),
            (hooks, "_call_setup_hook", self._call_setup_hooks),
            (hooks, "_call_configure_model", self._configure_model),
        ):
            stack.enter_context(wrapped(owner, method, wrapper))
        for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):  # For `estimated_stepping_batches`.
            self._until_it_begins.enter_context(wrapped(loop, "setup_data", partial(self._set_up_data, loop)))
        for logger in trainer.loggers:
            self._until_it_begins.enter_context(_calling_at_first_use(logger, self._begin))

    # In the order of Lightning's calls.

    def _set_up_profiler(self, set_up: Method) -> None:
        """The default one is told the loggers' folder, and has no use for it."""
        is_idle = type(self._trainer.profiler).__name__ == "PassThroughProfiler"
        with replaced(self._trainer, _loggers=[]) if is_idle else contextlib.nullcontext():
            set_up()

    def _call_setup_hooks(self, call_hooks: Method, trainer: Any) -> None:
        def show_loggers(barrier: Method, *args: Any, **kwargs: Any) -> None:
            self._hidden.close()
            barrier(*args, **kwargs)

        if trainer.strategy.root_device.type == "cpu":  # As the run's own `setup` would, which comes after the pause.
            meet(trainer.lightning_module)
        with contextlib.ExitStack() as stack:
            for callback in trainer.callbacks:
                if "ModelCheckpoint" in class_names(callback):
                    stack.enter_context(wrapped(callback, "setup", partial(self._set_up_checkpoints, callback)))
            if self._run is None:  # Lightning opens the loggers, waits for all ranks, and then calls the hooks.
                self._hidden.enter_context(replaced(trainer, _loggers=[]))
                self._hidden.enter_context(wrapped(trainer.strategy, "barrier", show_loggers))
                self._has_hidden_loggers = True
            call_hooks(trainer)

    def _set_up_checkpoints(self, callback: Any, set_up: Method, *args: Any, **kwargs: Any) -> None:
        self._put_off.append(partial(set_up, *args, **kwargs))
        module = self._trainer.lightning_module
        if callback.dirpath is None and type(module).setup is not self._package.LightningModule.setup:
            self._catch_up()  # The module's hook is next, and may ask where the checkpoints go.

    def _configure_model(self, configure: Method, trainer: Any) -> None:
        configure(trainer)
        if not self._has_caught_up:
            wrap_ahead.for_lightning(trainer, self._stack)
        self._catch_up()

    def _set_up_data(self, loop: Any, _: Method) -> None:
        self._begin()
        loop.setup_data()

    def _begin(self) -> None:
        if self._run is None:
            self._until_it_begins.close()
            self._run = self._make_run()
            loggers = self._trainer.loggers if self._has_hidden_loggers else ()
            # W&B has to come before TensorBoard, whose logs it can follow.
            for logger in sorted(loggers, key=lambda logger: "WandbLogger" not in class_names(logger)):
                getattr(logger, "experiment", None)

    def _catch_up(self) -> None:
        """Every rank comes here at the same point."""
        trainer = self._trainer
        if not self._has_caught_up:
            self._has_caught_up = True
            self._begin()
            trainer.callbacks = [self._run, *trainer.callbacks]  # Lightning may be going through the old list.
            self._stack.callback(lambda: trainer.callbacks.remove(self._run))
            self._run.setup(trainer, trainer.lightning_module, trainer.state.fn)
        while self._put_off:
            self._put_off.pop(0)()


@contextlib.contextmanager
def _calling_at_first_use(logger: Any, call: Callable[[], None]) -> Iterator[None]:
    """`call` has to end this context."""

    def get_attribute(_: object, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(logger, name)
        call()
        return getattr(logger, name)

    kind = type(logger)
    logger.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get_attribute, "__module__": kind.__module__})
    try:
        yield
    finally:
        logger.__class__ = kind
