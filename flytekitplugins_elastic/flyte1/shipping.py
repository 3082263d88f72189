"""Makes a script travel with `pyflyte run --remote`.

pyflyte packs the files of the modules that are loaded, and a script is not loaded. So each of its
files gets an empty module that only names it.
"""

from __future__ import annotations

import contextlib
import modulefinder
import sys
import types
from collections.abc import Sequence


def ship(path: str, search_path: Sequence[str]) -> None:
    """Also ships the modules under `search_path` that the file imports."""
    finder = modulefinder.ModuleFinder(list(search_path))
    with contextlib.suppress(SyntaxError, ValueError, ImportError, AttributeError):  # It need not be Python.
        finder.run_script(path)
    _add(path, finder)


def ship_module(name: str, search_path: Sequence[str]) -> None:
    finder = modulefinder.ModuleFinder(list(search_path))
    for candidate in (name, f"{name}.__main__"):
        with contextlib.suppress(SyntaxError, ImportError, AttributeError):  # It may be installed in the image.
            finder.import_hook(candidate)
    _add(None, finder)


def _add(path: str | None, finder: modulefinder.ModuleFinder) -> None:
    loaded = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is types.ModuleType}
    for file in {path, *(vars(module)["__file__"] for module in finder.modules.values())} - loaded - {None}:
        placeholder = sys.modules[f"<shipped {file}>"] = types.ModuleType(f"<shipped {file}>")
        placeholder.__file__ = file
