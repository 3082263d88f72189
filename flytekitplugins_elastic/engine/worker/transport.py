"""Pickles work on its way to a worker, and rank 0's result on its way back.

What a worker can import travels by name, so that module-level code runs there, after `RANK` is set.
The rest (lambdas, closures, a notebook's classes) travels by value. `torch.save` writes the tensors,
since it streams them and keeps shared storage shared. Work keeps them apart, so that a worker loads
torch no sooner than the user's code would.
"""

from __future__ import annotations

import io
import linecache
import marshal
import os
import pickle
import struct
import sys
import sysconfig
import types
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, BinaryIO

import cloudpickle

from ...system.memory import OwnOffset, memory_file
from .user_modules import WORKER_MAIN, MainScript, import_from, locate

Reducer = Callable[[Any], Any]
"""As `Pickler.reducer_override`: gives `NotImplemented` for objects that are not its business."""

_HEADER = struct.Struct("<QQ")
"""Where the tensors start, and where the epilogue does if there is one."""
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))

_main_script: MainScript | None = None
_main_is_pending = False


def dump_work(
    work: Callable[[], object], reducer: Reducer | None = None, epilogue: Callable[[], object] | None = None
) -> int:
    fd = memory_file("work")
    try:
        main = _main_script or MainScript.of_this_process()
        with _open(fd, "wb") as file:
            file.seek(_HEADER.size)
            pickle.dump(main, file)
            tensors = _dump_without_tensors(work, file, _pickler(main, reducer))
            epilogue_at = file.tell() if epilogue else 0
            pickle.dump(epilogue, file)
            os.pwrite(fd, _HEADER.pack(file.tell(), epilogue_at), 0)
            _save(tensors, file, _pickler(main, reducer))
    except BaseException:
        os.close(fd)
        raise
    return fd


def load_work(fd: int, reimport_main: bool) -> Callable[[], object]:
    global _main_script, _main_is_pending

    @cache
    def tensors() -> Any:
        with _open(fd, "rb") as file:
            file.seek(_offsets(fd)[0])
            return _load(file)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: Any) -> Any:
            return tensors()[index]

    with _open(fd, "rb") as file:
        file.seek(_HEADER.size)
        _main_script = pickle.load(file)
        _main_is_pending = reimport_main and _main_script is not None
        work: Callable[[], object] = Unpickler(file).load()
    return work


def has_epilogue(fd: int) -> bool:
    return bool(_offsets(fd)[1])


def load_epilogue(fd: int) -> Callable[[], object]:
    with _open(fd, "rb") as file:
        file.seek(_offsets(fd)[1])
        epilogue: Callable[[], object] = pickle.load(file)
    return epilogue


def _offsets(fd: int) -> tuple[int, ...]:
    return _HEADER.unpack(os.pread(fd, _HEADER.size, 0))


def dump_result(value: object, fd: int) -> None:
    os.ftruncate(fd, 0)
    with _open(fd, "wb") as file:
        _save(value, file, _pickler(_main_script, None))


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


def _pickler(main: MainScript | None, reducer: Reducer | None) -> Any:
    import torch

    class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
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

    return WorkerPickler


def _dump_without_tensors(value: object, file: BinaryIO, pickler: Any) -> list[object]:
    import torch

    tensors: list[object] = []

    class TensorlessPickler(pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> int | None:
            if not issubclass(type(obj), torch.Tensor):
                return None
            tensors.append(obj)
            return len(tensors) - 1

    TensorlessPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return tensors


def _save(value: object, file: BinaryIO, pickler: Any) -> None:
    import torch

    torch.save(value, file, pickle_module=_module_with(Pickler=pickler), pickle_protocol=pickle.HIGHEST_PROTOCOL)


def _load(file: BinaryIO) -> Any:
    import torch

    # Or every rank, and the agent, would make a context on the GPU that a tensor came from.
    return torch.load(file, map_location="cpu", pickle_module=pickle, weights_only=False)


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
    for attribute, value in getattr(found, "__dict__", {}).items():  # A task takes the name of its function.
        if value is obj:
            return obj.__module__, path, f"{name}.{attribute}"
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
