"""The loaders of a Lightning run, and the earlier moments of it that a resume lives through again."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from . import generators
from .lightning_batch import HeldBatch
from .lightning_strategy import data_parallel_size
from .patches import Method, replaced
from .position import Position
from .states import is_same, placed

Moment = dict[str, Any]
"""The epoch, the global generators and the data module's state."""


def moment_of(trainer: Any) -> Moment:
    state = trainer.datamodule and copy.deepcopy(trainer.datamodule.state_dict())
    return {"epoch": trainer.current_epoch, "generators": generators.capture(), "datamodule": state}


@contextlib.contextmanager
def reliving(trainer: Any, moment: Moment | None, is_own: bool) -> Iterator[None]:
    """The data module stays as it is left."""
    if moment is None:
        yield
        return
    restore_data_module(trainer, moment["datamodule"])
    with (
        replaced(trainer.fit_loop.epoch_progress.current, completed=moment["epoch"]),
        generators.borrowed(moment["generators"] if is_own else None),
    ):
        yield


def restore_data_module(trainer: Any, state: Any) -> None:
    """Only if it has another, since a data module may build new datasets as it loads."""
    if state and trainer.datamodule is not None:
        own = trainer.datamodule.state_dict()
        if not is_same(state := placed(copy.deepcopy(state), own), own):
            trainer.datamodule.load_state_dict(state)


class Loaders:
    """Those of the training loop or of the validation loop. A program makes them once, or anew every few epochs."""

    def __init__(
        self, trainer: Any, loop: Any, made: Moment | None, is_own: bool, batch: HeldBatch | None = None
    ) -> None:
        self._trainer, self._loop, self._is_own, self._batch = trainer, loop, is_own, batch
        self.made = made
        self.positions: list[Position] = []
        self._new: list[Position] | None = None

    def set_up(self, setup_data: Method) -> None:
        before, self._new = self._loop._combined_loader, []
        earlier = self.made if before is None else None
        moment = earlier or moment_of(self._trainer)
        try:
            with reliving(self._trainer, earlier, self._is_own):
                setup_data()
        finally:
            new, self._new = self._new, None
        if self._loop._combined_loader is not before:
            self.made, self.positions = moment, new

    def follow(self, loader: Any, is_held: bool) -> Any:
        """It leaves alone a loader that is another loop's."""
        if self._new is None:
            return loader
        if self._batch:
            position = self._batch.follow(loader, number=len(self._new))
        else:
            position = Position(loader, data_parallel_size(self._trainer.strategy), ahead=2)
        self._new.append(position)
        position.is_held = is_held
        return position.tracked
