"""Takes the footprints of the imports that this thread makes."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ..failures import OUR_CODE
from .footprint import Footprint, Variables
from .hook import AfterImport

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_Environ: Any = type(os.environ)


def is_installed(path: str) -> bool:
    return path.startswith((_STANDARD_LIBRARY, OUR_CODE)) or "site-packages" in path or "dist-packages" in path


class Recorder:
    """A listener for the import hook. `report` gets the footprints of each outermost import, as they began.

    With `own_packages`, it looks through the user's code, wherever that is installed, and records libraries alone.
    """

    def __init__(self, report: Callable[[list[Footprint]], None], own_packages: Container[str] | None = None) -> None:
        self._report, self._own_packages = report, own_packages
        self._thread, self._given = threading.get_ident(), dict(os.environ)
        self._open: list[Footprint] = []
        self._begun: list[Footprint] = []
        self._owned = set(sys.modules)
        self._env: dict[str, str] = {}
        self._changes: Variables = {}
        self._set_by_imports: set[str] = set()
        self._watched_environ = self._watch()

    def __call__(self, module: str, names: Sequence[str], _: str) -> AfterImport | None:
        if threading.get_ident() != self._thread:
            return None
        loaded = getattr(sys.modules.get(module), "__dict__", None)
        if self._open:
            outer = self._open[-1]
            outer.needs.add(module)
            if loaded is None or "__path__" in loaded:
                outer.needs.update(f"{module}.{name}" for name in names)
            if module.partition(".")[0] == outer.module.partition(".")[0]:
                return None
        if loaded is not None and all(name in loaded for name in names):
            return None
        if not self._open:
            if not self._is_library(module):
                return None
            self._begin_outermost()
        footprint = Footprint(module, tuple(names), self._changes)
        self._open.append(footprint)
        self._begun.append(footprint)
        return partial(self._end, len(sys.modules), time.thread_time())

    def _begin_outermost(self) -> None:
        env = self._env = dict(os.environ)
        self._changes = {name: env.get(name) for name in {*env, *self._given} if env.get(name) != self._given.get(name)}
        os.environ.__class__ = self._watched_environ

    def _end(self, count_before: int, began: float, has_succeeded: bool) -> None:
        footprint, outer = self._open.pop(), self._open[-1] if self._open else None
        # Python moves a module to the end of `sys.modules` when its import is complete.
        newest = list(islice(reversed(sys.modules), max(0, len(sys.modules) - count_before)))
        if has_succeeded and newest:
            footprint.loads = [name for name in newest if name not in self._owned]
            self._owned.update(footprint.loads)
            footprint.needs = {name for name in footprint.needs if name in sys.modules} - {*footprint.loads}
            footprint.note_native_reads({k: v for k, v in (self._env | footprint.changes).items() if v is not None})
            footprint.is_library = self._is_library(footprint.module)
            footprint.seconds = 0 if outer else time.thread_time() - began
        else:
            self._begun = [each for each in self._begun if each is not footprint]
            if outer:
                outer.needs |= footprint.needs
                outer.reads, outer.sets = footprint.reads | outer.reads, outer.sets | footprint.sets
        if outer is None:
            os.environ.__class__ = _Environ
            begun, self._begun = self._begun, []
            if begun:
                self._report(begun)

    def _is_library(self, module: str) -> bool:
        if self._own_packages is None:
            return True
        package = module.partition(".")[0]
        spec = getattr(sys.modules.get(package), "__spec__", None)
        if package not in sys.modules:
            with contextlib.suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(package)
        if spec is None or (package in self._own_packages and package != __name__.partition(".")[0]):
            return False
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        return all(is_installed(str(place)) for place in places)

    def _watch(self) -> Any:
        recorder, being_copied = self, list[str]()

        def current() -> Footprint | None:
            return recorder._open[-1] if recorder._open and threading.get_ident() == recorder._thread else None

        def note_change(name: str, value: str | None) -> None:
            if footprint := current():
                footprint.sets[name] = value
                recorder._changes = recorder._changes | {name: value}
                recorder._set_by_imports.add(name)

        class Watched(_Environ):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                if being_copied and being_copied.pop() == name:
                    return super().__getitem__(name)
                being_copied.clear()
                value = None
                try:
                    return (value := super().__getitem__(name))
                finally:
                    if (footprint := current()) and type(name) is str and name not in recorder._set_by_imports:
                        footprint.reads.setdefault(name, value)

            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, value)
                note_change(name, value)

            def __delitem__(self, name: str) -> None:
                super().__delitem__(name)
                note_change(name, None)

            def keys(self) -> Any:
                """`dict(os.environ)` starts so. If a copy counted as a read, every variable would seem to matter."""
                being_copied[:] = reversed(list(self))
                return super().keys()

            def items(self) -> Any:
                return dict(self).items()

        return Watched
