"""Pickles work on its way to a worker, and rank 0's result on its way back.

What a worker can import travels by name, so that module-level code runs there, after `RANK` is set.
The rest (lambdas, closures, a notebook's classes) travels by value. `torch.save` does the writing,
since it streams tensors and keeps shared storage shared.
"""

from __future__ import annotations

import io
import linecache
import marshal
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable
from functools import reduce
from typing import Any, BinaryIO

import cloudpickle

from ...system import OwnOffset, memory_file
from .user_modules import WORKER_MAIN, MainScript, import_from, locate

Reducer = Callable[[Any], Any]
"""As `Pickler.reducer_override`: gives `NotImplemented` for objects that are not its business."""

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))

_main_script: MainScript | None = None
_main_is_pending = False


def dump_work(work: Callable[[], object], reducer: Reducer | None = None) -> int:
    fd = memory_file("work")
    try:
        main = _main_script or MainScript.of_this_process()
        with _open(fd, "wb") as file:
            pickle.dump(main, file)
            _save(work, file, main, reducer)
    except BaseException:
        os.close(fd)
        raise
    return fd


def load_work(fd: int, reimport_main: bool) -> Callable[[], object]:
    global _main_script, _main_is_pending
    with _open(fd, "rb") as file:
        _main_script = pickle.load(file)
        _main_is_pending = reimport_main and _main_script is not None
        work: Callable[[], object] = _load(file)
    return work


def dump_result(value: object, fd: int) -> None:
    os.ftruncate(fd, 0)
    with _open(fd, "wb") as file:
        _save(value, file, _main_script, None)


def load_result(fd: int) -> Any:
    with _open(fd, "rb") as file:
        return _load(file)


def find(module: str, path: str | None, name: str) -> Any:
    """Looks a dotted name up in a module, which is imported if need be."""
    global _main_is_pending
    if module not in ("__main__", WORKER_MAIN):
        return reduce(getattr, name.split("."), import_from(module, path))
    if _main_is_pending and _main_script:  # Only on demand: under pytest, `__main__` is pytest.
        _main_is_pending = False
        _main_script.run()
    return reduce(getattr, name.split("."), sys.modules["__main__"])


def _save(value: object, file: BinaryIO, main: MainScript | None, reducer: Reducer | None) -> None:
    import torch

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if reducer and (reduced := reducer(obj)) is not NotImplemented:
                return reduced
            if isinstance(obj, (type, types.FunctionType)) and (reference := _by_name(obj, main)):
                return find, reference
            if type(obj) is types.CodeType:  # cloudpickle drops the file name, and with it a traceback's source lines.
                return _load_code, (marshal.dumps(obj), _unsaved_source(obj.co_filename))
            if issubclass(type(obj), torch.nn.parallel.DistributedDataParallel):
                return _itself, (obj.module,)  # The wrapper is useless outside its process group.
            return super().reducer_override(obj)

    torch.save(value, file, pickle_module=_module_with(Pickler=Pickler), pickle_protocol=pickle.HIGHEST_PROTOCOL)


def _load(file: BinaryIO) -> Any:
    import torch

    return torch.load(file, pickle_module=pickle, weights_only=False)


def _by_name(obj: Any, main: MainScript | None) -> tuple[str, str | None, str] | None:
    module = sys.modules.get(obj.__module__ or "")
    name: str = obj.__qualname__
    if module is None or obj is find:
        return None
    is_main = obj.__module__ in ("__main__", WORKER_MAIN)
    if is_main and (main is None or name.partition(".")[0] in main.guarded_names):
        return None
    path = None if is_main else locate(module)
    if not is_main and (path is None or obj.__module__ in cloudpickle.list_registry_pickle_by_value()):
        return None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is obj:
        return None if path and path.startswith(_INSTALLED) else (obj.__module__, path, name)
    if getattr(found, "task_function", None) is obj:  # A task takes the name of its function.
        return obj.__module__, path, f"{name}.task_function"
    return None


def _unsaved_source(filename: str) -> list[str]:
    """A notebook's cell, which no file holds."""
    return [] if os.path.exists(filename) else linecache.getlines(filename)


def _load_code(data: bytes, source: list[str]) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = (0, None, source, code.co_filename)
    return code


def _itself(value: object) -> object:
    return value


def _module_with(**names: object) -> types.ModuleType:
    module = types.ModuleType("pickle")
    vars(module).update(names)
    return module


def _open(fd: int, mode: str) -> BinaryIO:
    raw = OwnOffset(fd)
    return io.BufferedReader(raw) if mode == "rb" else io.BufferedWriter(raw)
