"""Lets listeners hear of every import, also of a module that is loaded already. A finder would not hear of those."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

AfterImport = Callable[[bool], None]
"""Is told whether the import succeeded."""
BeforeImport = Callable[[str, Sequence[str], str], AfterImport | None]
"""Takes the module, the names after `from module import`, and the module that asks."""

_listeners: tuple[BeforeImport, ...] = ()
_is_installed = False
_import_statement, _import_module = builtins.__import__, importlib.import_module


def listen(listener: BeforeImport) -> None:
    global _listeners, _is_installed
    if not _is_installed:  # Once and for good, since libraries keep and wrap what they find there.
        builtins.__import__, importlib.import_module, _is_installed = _on_statement, _on_call, True
    _listeners += (listener,)


def stop_listening(listener: BeforeImport | None = None) -> None:
    global _listeners
    _listeners = tuple(each for each in _listeners if listener and each != listener)


def _on_statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    scope = globals if type(globals) is dict else {}
    module = _absolute("." * level + name, scope.get("__package__")) if level else name
    endings, has_succeeded = _begin(module, fromlist or (), scope.get("__name__") or ""), False
    try:
        imported = _import_statement(name, globals, locals, fromlist, level)
        has_succeeded = True
        return imported
    finally:
        while endings:
            endings.pop()(has_succeeded)


def _on_call(name: str, package: str | None = None) -> ModuleType:
    endings, has_succeeded = _begin(_absolute(name, package), (), ""), False
    try:
        imported = _import_module(name, package)
        has_succeeded = True
        return imported
    finally:
        while endings:
            endings.pop()(has_succeeded)


def _begin(module: str, names: Sequence[str], importer: str) -> list[AfterImport]:
    if not module or type(module) is not str:  # Python's own error says what is wrong with it.
        return []
    return [ending for listener in _listeners if (ending := listener(module, names, importer))]


def _absolute(name: str, package: str | None) -> str:
    with contextlib.suppress(ImportError, AttributeError):
        return importlib.util.resolve_name(name, package)
    return ""


# Warnings and tracebacks skip the frames of this file name, and so point at the line that imports.
for _function in (_on_statement, _on_call):
    _function.__code__ = _function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
