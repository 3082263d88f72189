"""Sees a library's calls before they happen, where no audit event announces them."""

from __future__ import annotations

import importlib.machinery
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import MethodType, ModuleType
from typing import Any, NamedTuple, Union


class SpiedCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


Observer = Callable[[SpiedCall], object]


class Spy:
    """Stands in for a function, a method or a class, and passes for it."""

    def __init__(self, original: Any, observe: Observer) -> None:
        self.__wrapped__, self.__doc__ = original, original.__doc__
        self.observe: Observer | None = observe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if observe := self.observe:
            observe(SpiedCall(args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__qualname__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return Union[self.__wrapped__, other]  # noqa: UP007

    __ror__ = __or__


class Spies:
    """It imports nothing. As a finder on `sys.meta_path`, it hears when the program imports a module of interest."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)
        self._placed: list[tuple[Any, str, Spy, bool]] = []
        self._earlier_modules = set(sys.modules)

    def on(self, module: str, path: str, observe: Observer) -> None:
        """`path` is a name in the module, or `Class.method`. Releases that lack it have nothing to see there."""
        self.after_import(module, lambda loaded: self._place(loaded, path, observe))

    def after_import(self, module: str, call: Callable[[ModuleType], object]) -> None:
        if loaded := sys.modules.get(module):
            call(loaded)
            return
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._waiting[module].append(call)

    def remove(self) -> None:
        """A spy that the program has taken a reference to stays there, and only passes its calls on."""
        self._waiting.clear()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        names = {name for _, name, _, _ in self._placed}
        for module in map(sys.modules.get, sys.modules.keys() - self._earlier_modules if names else ()):
            scope = _names_in(module)
            scope.update({name: scope[name].__wrapped__ for name in scope.keys() & names if type(scope[name]) is Spy})
        for owner, name, spy, is_inherited in reversed(self._placed):
            spy.observe = None
            if vars(owner).get(name) is spy:
                delattr(owner, name) if is_inherited else setattr(owner, name, spy.__wrapped__)
        self._placed = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                for call in self._waiting.pop(module.__name__, ()):
                    call(module)

            spec.loader.exec_module = execute_and_tell
        return spec  # type: ignore[no-any-return]

    def _place(self, module: ModuleType, path: str, observe: Observer) -> None:
        kind, _, name = path.rpartition(".")
        owner = vars(module).get(kind) if kind else module
        scopes = getattr(owner, "__mro__", ()) if kind else (owner,)
        original = next((vars(scope)[name] for scope in scopes if name in vars(scope)), None)
        if original is None:
            return
        spy, owners = Spy(original, observe), [owner]
        if not kind and module.__name__ not in sys.stdlib_module_names:  # Others have done `from module import name`.
            owners = [each for each in list(sys.modules.values()) if _names_in(each).get(name) is original]
            spy.__module__ = getattr(original, "__module__", None) or module.__name__
        for each in owners:
            self._placed.append((each, name, spy, name not in vars(each)))
            setattr(each, name, spy)


def _names_in(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
