"""The keyword arguments of `resumable`, checked once and handed to each library's support."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .patches import Method, wrap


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
        if self.name is not None and not (isinstance(self.name, str) and self.name.isprintable() and self.name):
            raise ValueError(f"name={self.name!r} is not valid: use a text, such as 'sft' or 'fold-3'.")
        if not isinstance(self.hold_batch, bool):
            raise ValueError(f"hold_batch={self.hold_batch!r} is not valid: use True or False.")


DEFAULTS = RunOptions()


def wrap_with(options: RunOptions, trainer: Any, method: str, wrapper: Method) -> None:
    """`wrapper` gets the trainer and the options first. A later call for the same trainer only changes the options."""
    latest = vars(trainer).setdefault("_resumable_options", {})
    if method not in latest:
        wrap(trainer, method, lambda *args, **kwargs: wrapper(trainer, latest[method], *args, **kwargs))
    latest[method] = options
