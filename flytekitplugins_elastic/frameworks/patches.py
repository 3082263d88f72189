"""Hooks into one object of a library, where the library has none of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NoReturn

from packaging.version import Version

from ..engine.worker.failures import SetupError

Method = Callable[..., Any]


def wrap(owner: Any, method: str, wrapper: Method) -> None:
    """`wrapper` gets the method as it was, and then the call's arguments."""
    if not hasattr(owner, method):
        refuse(f"this version of {type(owner).__qualname__}, which has no `{method}`", "use one that the manual names")
    original = getattr(owner, method)
    setattr(owner, method, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


@contextmanager
def wrapped(owner: Any, method: str, wrapper: Method) -> Iterator[None]:
    own = vars(owner).get(method)
    wrap(owner, method, wrapper)
    try:
        yield
    finally:
        setattr(owner, method, own) if own else delattr(owner, method)


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Of attributes that the owner has. A DataLoader would refuse to have some of them set."""
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def do_nothing(*_: Any, **__: Any) -> None:
    """The wrapper that mutes a method."""


class Proxy:
    """The same object in all but its iterators, and in its length and the attributes that are given."""

    def __init__(self, inner: Any, iterate: Method = do_nothing, length: Method = len, **own: Any) -> None:
        vars(self).update(own, _inner=inner, _iterate=iterate, _length=length)

    def __iter__(self) -> Any:
        return self._iterate()

    def __len__(self) -> Any:
        return self._length(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._inner.__class__


def class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def refuse(what: str, instead: str = "leave resumable out, and use the library's own checkpoints") -> NoReturn:
    raise SetupError(f"resumable does not support {what}: {instead}.")


def require_version(name: str, version: str, oldest: str) -> None:
    if Version(version).release < Version(oldest).release:
        refuse(f"{name} {version}", f"install {oldest} or later")


def refuse_optimizers(optimizers: list[Any]) -> None:
    """These keep state that their `state_dict` lacks, or that only one rank can see."""
    for name in set[str]().union(*map(class_names, optimizers)):
        if name in ("ZeroRedundancyOptimizer", "LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
            refuse(f"the optimizer {name}")
