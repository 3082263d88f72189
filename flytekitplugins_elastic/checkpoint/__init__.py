"""Checkpoints that cost one copy into memory, and outlive workers, pods and attempts.

Call `save` and `load` on every rank. Outside an Elastic task they use this process's memory.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client.session import Session

__all__ = ["load", "load_per_rank", "reset", "save"]


def save(state: Any, *, step: int, per_rank: Any = None) -> None:
    """Copies `state` into the node's memory. Peers and the blob store get it from there.

    `state` must be the same on every rank, but for the shards of its DTensors. What differs between
    ranks, such as random generators, goes in `per_rank`. Both are any nesting of tensors, NumPy
    arrays and plain values.
    """
    _session().save(state, step, per_rank)


def load(*, into: Any = None) -> Any:
    """The newest complete step's state, the same on every rank, or None if there is none.

    Tensors come back on the CPU. With `into`, they are copied into its tensors instead, wherever
    those are, and `into` is returned. DTensors need that, and are resharded to fit.
    """
    return _session().load(into)


def load_per_rank() -> Any:
    """This rank's `per_rank` of the step that `load` gives. None if the world size has changed."""
    return _session().load_per_rank()


def reset() -> None:
    """Forgets what was saved outside an Elastic task, as between unit tests."""
    from .client.connection import close_standalone_server

    close_standalone_server()


def _session() -> Session:
    from .client.session import current_session  # Not above: a task is serialized without torch.

    return current_session()
