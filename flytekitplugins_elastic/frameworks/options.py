"""The keyword arguments of `resumable`, checked once and handed to each library's support."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RunOptions:
    every: int | None = None
    """The steps between two saves, or None to let their cost decide."""
    name: str | None = None
    """Which run of the task this is, or None to go by its order."""
    hold_batch: bool = True
    """Whether the global batch stays the same when nodes come and go."""

    def __post_init__(self) -> None:
        if self.every is not None and (type(self.every) is not int or self.every < 1):
            raise ValueError(f"every={self.every!r} is not valid: use a number of steps, 1 or more.")
        if self.name is not None and (not isinstance(self.name, str) or not self.name):
            raise ValueError(f"name={self.name!r} is not valid: use a text, such as 'sft' or 'fold-3'.")
        if not isinstance(self.hold_batch, bool):
            raise ValueError(f"hold_batch={self.hold_batch!r} is not valid: use True or False.")


DEFAULTS = RunOptions()
