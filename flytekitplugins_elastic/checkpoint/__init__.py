"""Checkpoints that cost one copy into memory, and outlive workers, pods and attempts.

Call `save` and `load` on every rank. Outside an Elastic task they use this process's memory.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client.session import Session

Source = str | os.PathLike[str]

__all__ = ["load", "load_per_rank", "persist", "reset", "save", "should_save", "steps"]


def save(state: Any, *, step: int, per_rank: Any = None, background: bool = False) -> None:
    """Copies `state` into the node's memory. Peers and the blob store get it from there.

    A node keeps the state once, so its large tensors must be the same on every rank, but for the shards of DTensors.
    Small values that differ, such as a cursor, come back to each rank as its own, and only at the same world size.
    `per_rank` may differ in any way, and a job of another size goes on without it. Both are any nesting of tensors,
    NumPy arrays, plain values, and objects that have `state_dict` and `load_state_dict`.

    With `background`, weights and the optimizer's state are copied during the next forward and backward pass, and the
    next `optimizer.step()` waits for that. The step that is saved is the same.
    """
    from .client.last_save import last_save

    _session().save(state, step, per_rank, background=background and not last_save.is_due)
    last_save.pause()


def should_save() -> bool:
    """Whether the workers are about to be stopped, because a pod is evicted or a node joins.

    Call it on every rank after each step. It gives all ranks the same answer, for which it uses the default process
    group about twice a second. After True, `save` on every rank: that call then waits for the stop.
    """
    from .client.last_save import last_save

    return last_save.poll()


def load(*, into: Any = None, source: Source | None = None, step: int | None = None) -> Any:
    """The newest complete step's state, or None if there is none. Every rank gets the same step.

    Tensors come back on the CPU. With `into`, its tensors and objects are restored in place instead,
    wherever they are, and `into` is returned. DTensors need that, and are resharded to fit.

    `step` picks one of `steps()`, and the job may then save lower steps again. `source` reads another
    job's checkpoint, also outside any task: its shards are joined, and only the keys of `into` are
    read. With either, it is an error if there is no such step.
    """
    return _session().load(into, source, step)


def load_per_rank(*, into: Any = None, source: Source | None = None, step: int | None = None) -> Any:
    """This rank's `per_rank` of the step that `load` gave. None if the world size has changed."""
    return _session().load_per_rank(into, source, step)


def steps(source: Source | None = None) -> list[int]:
    """The steps that `load` can give, from the lowest."""
    return _session().steps(source)


def persist(name: str | None = None) -> str:
    """Waits until the newest step is stored, keeps it from pruning, and gives its URI.

    A later call with the same name takes the place of this one. A step without a name is kept for good.
    """
    return _session().persist(name)


def reset() -> None:
    """Forgets what was saved outside an Elastic task, as between unit tests."""
    from .client.connection import close_standalone_server

    close_standalone_server()


def _session() -> Session:
    from .client.session import current_session  # Not above: a task is serialized without torch.

    return current_session()
