"""Lightning's own checkpoint as a part of the state, with what its callbacks leave out of it or do not load."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

from ..engine.worker.failures import SetupError
from . import ranks, trainable
from .lightning_metrics import torchmetrics_in
from .patches import class_names, do_nothing, replaced, wrapped
from .saver import Box, Saver
from .states import is_same, is_small, placed

_SAME_ON_EVERY_RANK = ("epoch", "global_step", "loops", "optimizer_states", "lr_schedulers", "callbacks", "attributes")
_HYPERPARAMETERS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")

_UNSAVED = {
    "ModelCheckpoint": (
        "current_score",
        "_last_global_step_saved",
        "_last_checkpoint_saved",
        "_defer_save_until_validation",
    ),
    "ThroughputMonitor": ("_lengths", "_samples", "_batches"),
}
"""Attributes that these callbacks need in order to go on, and that their `state_dict` lacks."""


class LightningCheckpoint:
    def __init__(self, trainer: Any, saver: Saver) -> None:
        self._trainer, self._saver, self._connector = trainer, saver, trainer._checkpoint_connector
        self._is_sharded = "ModelParallelStrategy" in class_names(trainer.strategy)
        self.datamodule: Any = None
        """Its state, which `restore` reads and leaves to its caller."""

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shared state, and this rank's own version of its small parts."""
        rest = self._dump()
        state = {"model": rest.pop("state_dict"), "optimizers": [*self._trainer.optimizers], "trainer": rest}
        for name, metric in torchmetrics_in(self._trainer):  # Each rank's own are saved apart.
            keys = {f"{name}.{key}": default for key, default in metric._defaults.items()}
            state["model"].update({key: default for key, default in keys.items() if key in state["model"]})
        module = type(self._trainer.datamodule).__qualname__
        own = {
            key: value
            for key, value in rest.items()
            if key == module or (key not in _SAME_ON_EVERY_RANK and is_small(value))
        }
        return state, own | {"callbacks": {key: each for key, each in rest["callbacks"].items() if is_small(each)}}

    def offer(self) -> None:
        """For Lightning to restore, as it would a file's. The optimizers wait for `restore`."""
        trainer, module = self._trainer, self._trainer.lightning_module
        trainable.prune_as_saved(module, self._trainable)
        if not self._is_sharded:
            trainer.precision_plugin.convert_module(module)  # Lightning would do so after loading, which rounds.
        for callback in self._callbacks("SpikeDetection"):
            vars(callback).setdefault("running", callback.running_mean)  # Its `load_state_dict` looks for it there.
        self._refuse_a_data_module_for_each_rank()
        self._connector._loaded_checkpoint = self._read()

    def restore(self) -> None:
        """Again, over whatever the hooks that start a run or an epoch have set up."""
        trainer = self._trainer
        trainable.restore(trainer.lightning_module, trainer.optimizers, self._trainable)
        self._catch_callbacks_up()
        now = self._dump()
        checkpoint = placed(self._read(), now)
        self.datamodule = checkpoint.get(type(trainer.datamodule).__qualname__)
        states, own = checkpoint["callbacks"], now["callbacks"]
        checkpoint["callbacks"] = {
            key: state for key, state in states.items() if key in own and not is_same(state, own[key])
        }
        self._connector._loaded_checkpoint = checkpoint
        self._connector.restore_model()
        self._connector.restore_callbacks()
        self._connector.restore_lr_schedulers()
        self._connector._loaded_checkpoint = {}
        self._saver.load({"optimizers": [*trainer.optimizers]})
        for callback in trainer.callbacks:
            for name, value in checkpoint.get("attributes", {}).get(callback.state_key, {}).items():
                own_value = getattr(callback, name)
                own_value.update(value) if isinstance(own_value, dict) else setattr(callback, name, value)

    def _catch_callbacks_up(self) -> None:
        """With what they did in an earlier epoch, and do not load."""
        trainer, is_pruned = self._trainer, self._trainable and self._trainable["pruned"]
        for callback in self._callbacks("ModelPruning"):
            # On a CPU, this leaves its copy of the first weights sharing their memory with those that train.
            if is_pruned and callback._use_lottery_ticket_hypothesis is True:
                callback.apply_lottery_ticket_hypothesis()
        for callback in self._callbacks("StochasticWeightAveraging"):
            if callback._scheduler_state is not None and not callback._initialized:
                with replaced(trainer.fit_loop.epoch_progress.current, completed=callback._latest_update_epoch):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)

    @property
    def _trainable(self) -> trainable.Description | None:
        return self._saver.progress and self._saver.progress.get("trainable")

    def _dump(self) -> dict[str, Any]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped(trainer.strategy, "optimizer_state", lambda _, each: each.state_dict()))
            if self._is_sharded:  # The strategy would move every shard to the CPU first, or gather them.
                own_shards = trainer.lightning_module.state_dict
                stack.enter_context(wrapped(trainer.strategy, "lightning_module_state_dict", lambda _: own_shards()))
            for callback in self._callbacks("ModelPruning"):  # It would drop the masks.
                stack.enter_context(wrapped(callback, "on_save_checkpoint", do_nothing))
            rest: dict[str, Any] = self._connector.dump_checkpoint(weights_only=False)
        for key in _HYPERPARAMETERS:  # They may hold any object, and `fit` does not read them.
            rest.pop(key, None)
        rest["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        rest["optimizer_states"] = [each | {"state": {}} for each in rest.get("optimizer_states", ())]  # For hooks.
        rest["attributes"] = {
            callback.state_key: {name: _plain(vars(callback)[name]) for name in names if name in vars(callback)}
            for kind, names in _UNSAVED.items()
            for callback in self._callbacks(kind)
        }
        return rest

    def _read(self) -> dict[str, Any]:
        module, saver = self._trainer.lightning_module, self._saver
        # The hooks get the saved weights, and these are the module's own tensors wherever the two match.
        weights, rest = Box(module.state_dict()), Box()
        saver.load({"trainer": rest, "model": module if self._is_sharded else weights})  # Its strategy loads nothing.
        own = copy.deepcopy(saver.own.get("checkpoint", {})) if saver.is_own else {}
        checkpoint = {"optimizer_states": [], **rest.contents, **own, "state_dict": weights.contents}
        checkpoint["callbacks"] = rest.contents["callbacks"] | own.get("callbacks", {})
        for callback in self._callbacks("ModelCheckpoint"):  # It forgets its best if its folder has another path.
            if before := checkpoint["callbacks"].get(callback.state_key, {}).get("dirpath"):
                for states in (checkpoint["callbacks"], checkpoint.get("attributes", {})):
                    states[callback.state_key] = _moved(states.get(callback.state_key, {}), before, callback.dirpath)
        return checkpoint

    def _refuse_a_data_module_for_each_rank(self) -> None:
        name = type(self._trainer.datamodule).__qualname__
        if self._trainer.datamodule is not None and not self._saver.is_own:
            first, *others = (own.get("checkpoint", {}).get(name) for own in self._saver.own_of_every_rank())
            if not all(is_same(first, other) for other in others):
                raise SetupError(
                    f"The state_dict of {name} differs between the {len(others) + 1} ranks that saved it, so "
                    f"{ranks.world_size()} ranks cannot go on from it: give the job a fixed number of nodes, or "
                    "return the same state on every rank."
                )

    def _callbacks(self, kind: str) -> Iterator[Any]:
        return (callback for callback in self._trainer.callbacks if kind in class_names(callback))


def _plain(value: Any) -> Any:
    """Lightning's enums cannot be a checkpoint's keys, and are equal to their texts."""
    return {getattr(key, "value", key): item for key, item in value.items()} if isinstance(value, dict) else value


def _moved(value: Any, before: str, now: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, before, now): _moved(item, before, now) for key, item in value.items()}
    is_inside = isinstance(value, str) and (value == before or value.startswith(os.path.join(before, "")))
    return now + value[len(before) :] if is_inside else value
