"""The `state_dict` of a stream, in the process that reads from it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..checkpoint.format.classes import is_stateful
from . import generators, ranks
from .patches import class_names

_MOST_BYTES = 64 << 20
"""Over all ranks, since each save gives every rank the positions of all."""


@dataclass(frozen=True)
class NoState:
    """The stream has none that a resume could use."""

    reason: str


def stateful_stream_in(dataset: Any) -> Any:
    """None unless there is one. Accelerate may have wrapped it, and a data module's state is not a stream's."""
    dataset = dataset.dataset if "IterableDatasetShard" in class_names(dataset) else dataset
    is_one = isinstance(dataset, IterableDataset) and is_stateful(dataset)
    return dataset if is_one and "LightningDataModule" not in class_names(dataset) else None


class StreamState:
    """By torchdata's contract: after `load_state_dict`, the next iterator goes on where `state_dict` was called."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._fresh: bytes | NoState | None = None
        self._was_loaded = False

    def take(self) -> bytes | NoState:
        try:
            state = ranks.pack(self._dataset.state_dict())
        except Exception as error:  # Some need arguments, or hold what a checkpoint cannot. Training does not need it.
            return NoState(f"its state_dict could not be saved ({type(error).__name__}: {error})")
        if len(state) * int(os.environ.get("WORLD_SIZE", 1)) > _MOST_BYTES:
            return NoState(f"its state of {len(state) >> 10} KiB is too large to save for each rank at every step")
        return state

    def load(self, state: bytes) -> None:
        self._was_loaded = True
        self._dataset.load_state_dict(ranks.read(torch.frombuffer(bytearray(state), dtype=torch.uint8)))

    def after_the_first_batch(self) -> None:
        pass

    def between_epochs(self) -> bytes | NoState | None:
        """None if the next epoch begins as the first did. Workers read copies, which leave this one as it was."""
        state = self.take()
        self._fresh = self._fresh or state
        return None if state == self._fresh and isinstance(state, bytes) else state

    def begin_epoch(self, has_ended: bool) -> None:
        """`has_ended` says whether the last epoch was read to its end."""
        if self._was_loaded:
            self.go_back(self.between_epochs(), has_ended)

    def go_back(self, state: bytes | NoState | None, has_ended: bool) -> None:
        """To what `between_epochs` gave, here or in an earlier worker.

        The contract leaves open what a second iterator does. Some streams go on where the last one stopped, some start
        over, and some start at the loaded state for ever. Reading a row twice tells them apart.
        """
        self.between_epochs()
        if not isinstance(fresh := self._fresh, bytes) or isinstance(state, NoState):
            return
        if state is not None:
            held = generators.HeldGenerators(dataset=self._dataset)
            before = held.capture()
            with generators.borrowed(generators.capture()):
                self.load(state if has_ended else fresh)
                (has_rows, first), (_, second) = self._read_a_row(), self._read_a_row()
            self.load(state if (has_rows if has_ended else first != second) else fresh)
            held.restore(before)
        elif self._was_loaded:
            self.load(fresh)
        self._was_loaded = False

    def _read_a_row(self) -> tuple[bool, bytes | NoState]:
        rows = iter(self._dataset)
        return next(rows, rows) is not rows, self.take()
