"""Hooks into one object of a library, where the library has none of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from ..engine.worker.failures import SetupError


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method as it was, and then the call's arguments."""
    if not hasattr(owner, method):
        refuse(f"this version of {type(owner).__qualname__}, which has no `{method}`", "use one that the manual names")
    original = getattr(owner, method)
    setattr(owner, method, update_wrapper(partial(wrapper, original), original))


@contextmanager
def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(method)
    wrap(owner, method, wrapper)
    try:
        yield
    finally:
        setattr(owner, method, own) if own else delattr(owner, method)


def class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def refuse(what: str, instead: str = "leave resumable out, and use the library's own checkpoints") -> None:
    raise SetupError(f"resumable does not support {what}: {instead}.")


def refuse_optimizers(optimizers: list[Any]) -> None:
    """These keep state that their `state_dict` lacks, or that only one rank can see."""
    for name in set[str]().union(*map(class_names, optimizers)):
        if name in ("ZeroRedundancyOptimizer", "LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
            refuse(f"the optimizer {name}")
