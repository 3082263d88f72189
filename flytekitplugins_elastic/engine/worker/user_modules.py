"""Finds the user's modules again in a worker, whichever way the caller came by them."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
import tokenize
import types
from dataclasses import dataclass
from pathlib import Path

from .failures import UnguardedCall

WORKER_MAIN = "__mp_main__"
"""multiprocessing's name for a script that is imported again. The caller knows it too."""

own_packages: set[str] = set()
"""The user's code, which may be installed as a library is, and still has to run anew in each worker."""
_importing: str | None = None


@dataclass(frozen=True)
class MainScript:
    path: str
    package: str | None
    guarded_names: frozenset[str]
    """Functions and classes under `if __name__ == "__main__":`, which a worker will not see."""

    @classmethod
    def of_this_process(cls) -> MainScript | None:
        """None in a notebook or at a prompt."""
        main = sys.modules["__main__"]
        path = getattr(main, "__file__", None)
        try:
            with tokenize.open(path or "") as file:
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):
            return None
        guards = (node for node in tree.body if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test))
        definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        names = frozenset(n.name for guard in guards for n in ast.walk(guard) if isinstance(n, definitions))
        return cls(os.path.abspath(str(path)), main.__package__, names)

    def run(self) -> None:
        main = types.ModuleType(WORKER_MAIN)
        main.__file__, main.__package__ = self.path, self.package
        sys.modules["__main__"] = sys.modules[WORKER_MAIN] = main
        global _importing
        _importing = self.path
        try:
            exec(compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True), main.__dict__)
        finally:
            _importing = None


def refuse_call_during_import() -> None:
    """Without this, each worker of an unguarded script would start workers of its own."""
    if _importing:
        name = os.path.basename(_importing)
        raise UnguardedCall(f'Workers import {name}, so put its call to the task under `if __name__ == "__main__":`.')


def locate(module: types.ModuleType) -> str | None:
    """The file of a module that may not be on the import path: `pyflyte run` takes its folder off again."""
    path = getattr(module, "__file__", None)
    return os.path.abspath(path) if path and path.endswith(".py") else None


def import_from(name: str, path: str | None) -> types.ModuleType:
    own_packages.add(name.partition(".")[0])
    if path is None or name in sys.modules:
        return importlib.import_module(name)
    stem = Path(path).parent if path.endswith("__init__.py") else Path(path).with_suffix("")
    parts = tuple(name.split("."))
    if stem.parts[-len(parts) :] == parts:
        root = str(stem.parents[len(parts) - 1])
        if root not in sys.path:
            sys.path.insert(0, root)
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None, "a .py file always has a loader"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
