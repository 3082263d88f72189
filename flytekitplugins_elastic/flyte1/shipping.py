"""Makes files that are not loaded, such as a script, travel with `pyflyte run --remote`.

pyflyte packs the files of the modules that are loaded. So each of those files gets an empty module that only names it.
"""

from __future__ import annotations

import contextlib
import modulefinder
import sys
import types
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path


def ship(path: str, search_path: Sequence[str]) -> None:
    """Also ships the modules under `search_path` that the file imports."""
    finder = modulefinder.ModuleFinder(list(search_path))
    with contextlib.suppress(SyntaxError, ValueError, ImportError, AttributeError):  # It need not be Python.
        finder.run_script(path)
    _add([path, *_files_of(finder)])


def ship_module(name: str, search_path: Sequence[str]) -> None:
    finder = modulefinder.ModuleFinder(list(search_path))
    for candidate in (name, f"{name}.__main__"):
        with contextlib.suppress(SyntaxError, ImportError, AttributeError):  # It may be installed in the image.
            finder.import_hook(candidate)
    _add(_files_of(finder))


@cache
def ship_this_package() -> None:
    """pyflyte takes an editable install for the user's code, and a part of it would hide the image's whole copy."""
    if "flytekit.clis.sdk_in_container.pyflyte" in sys.modules:
        _add(map(str, Path(__file__).parents[1].rglob("*.py")))


def _files_of(finder: modulefinder.ModuleFinder) -> list[str | None]:
    return [vars(module)["__file__"] for module in finder.modules.values()]


def _add(files: Iterable[str | None]) -> None:
    loaded = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is types.ModuleType}
    for file in set(files) - loaded - {None}:
        placeholder = sys.modules[f"<shipped {file}>"] = types.ModuleType(f"<shipped {file}>")
        placeholder.__file__ = file
