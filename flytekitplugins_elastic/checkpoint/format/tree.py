"""Splits a state into its tensors and a skeleton that JSON can hold, and joins them again.

In a skeleton, `[n]` is tensor n and `[tag, ...]` is a container. What `torch.load` refuses without
unpickling (arrays, bytes, DTensors) becomes a plain dict with the key `MARK`.
"""

from __future__ import annotations

import ast
import sys
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

MARK = "__flyte_elastic__"

_SCALARS = frozenset({type(None), bool, int, float, str})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()} | {defaultdict: "dict"}


@dataclass(frozen=True)
class Sharded:
    """Stands for a DTensor, whose pieces are entry `index` of each rank's shard."""

    index: int
    shape: torch.Size
    dtype: torch.dtype


class _UnsupportedError(Exception):
    def __init__(self, what: str) -> None:
        self.what, self.path = what, ""


class Flat:
    def __init__(self, value: Any, name: str = "state") -> None:
        self.tensors: list[torch.Tensor] = []
        self.dtensors: list[Any] = []
        try:
            self.skeleton = self._walk(value)
        except _UnsupportedError as error:
            raise TypeError(
                f"{name}{error.path} is {error.what}, which a checkpoint cannot hold: use dense tensors, NumPy arrays, "
                "numbers, strings and bytes, in dicts, lists and tuples. Many objects have a state_dict()."
            ) from None

    def _walk(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TENSORS:
            if value.layout is not torch.strided or value.is_meta or value.is_quantized:
                raise _UnsupportedError("a sparse, quantized or meta tensor")
            self.tensors.append(value)
            return [len(self.tensors) - 1]
        if kind in _SCALARS:
            return value
        if kind in _MAPPING_TAGS:
            keys = [key if type(key) is str else self._walk_key(key) for key in value]
            metadata = getattr(value, "_metadata", None)  # A module's state_dict keeps its layers' versions here.
            return [_MAPPING_TAGS[kind], keys, self._walk_items(value.items()), self._walk(metadata)]
        if kind in _SEQUENCE_TAGS:
            return [_SEQUENCE_TAGS[kind], self._walk_items(enumerate(value))]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value)]
        return self._walk(self._as_marked_dict(value))

    def _walk_items(self, items: Any) -> list[Any]:
        walked, walk = [], self._walk
        try:
            for key, item in items:  # noqa: B007
                walked.append(walk(item))
        except _UnsupportedError as error:
            error.path = f"[{key!r}]{error.path}"
            raise
        return walked

    def _walk_key(self, key: Any) -> Any:
        count = len(self.tensors)
        walked = self._walk_items([(key, key)])[0]
        if len(self.tensors) > count:
            raise _UnsupportedError(f"keyed by a {type(key).__name__}")
        return walked

    def _as_marked_dict(self, value: Any) -> dict[str, Any]:
        if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            array = np.asarray(value)
            if array.dtype.hasobject:
                raise _UnsupportedError("an array of Python objects")
            return {
                MARK: "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar",
                "dtype": repr(np.lib.format.dtype_to_descr(array.dtype)),
                "shape": list(array.shape),
                "bytes": _bytes_of(array),
            }
        if type(value) in (bytes, bytearray):
            return {MARK: type(value).__name__, "bytes": _bytes_of(np.frombuffer(value, np.uint8))}
        if issubclass(type(value), getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
            if any(placement.is_partial() for placement in value.placements):
                raise _UnsupportedError("a DTensor that is yet to be reduced")
            self.dtensors.append(value)
            return {MARK: "dtensor", "index": len(self.dtensors) - 1, "shape": value.shape, "dtype": value.dtype}
        raise _UnsupportedError(f"a {type(value).__qualname__}")


def unflatten(node: Any, tensors: list[Any], revive: bool = True) -> Any:
    """Without `revive`, marked dicts stay as they are."""
    if type(node) is not list:
        return node
    tag = node[0]
    if type(tag) is int:
        return tensors[tag]
    # Not a recursive closure, which would keep the tensors alive until the next garbage collection.
    build = partial(unflatten, tensors=tensors, revive=revive)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([build(item) for item in node[1]])
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag](dict(zip(map(build, node[1]), map(build, node[2]), strict=True)))
        if node[3] is not None:
            mapping._metadata = build(node[3])
        return _revive(mapping) if revive and MARK in mapping else mapping
    if tag == "complex":
        return complex(node[1], node[2])
    return torch.device(node[1]) if tag == "device" else dtype_named(node[1])


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _bytes_of(array: np.ndarray[Any, Any]) -> torch.Tensor:
    if not array.nbytes:
        return torch.empty(0, dtype=torch.uint8)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))


def _revive(marked: dict[str, Any]) -> Any:
    kind = marked[MARK]
    if kind == "dtensor":
        return Sharded(marked["index"], marked["shape"], marked["dtype"])
    data = marked["bytes"].numpy()
    if kind in ("bytes", "bytearray"):
        return bytes(data) if kind == "bytes" else bytearray(data)
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(marked["dtype"]))
    if dtype.hasobject:
        raise ValueError("a checkpoint cannot hold Python objects")
    array = np.ndarray(marked["shape"], dtype, data) if data.size else np.zeros(marked["shape"], dtype)
    return array if kind == "ndarray" else array[()]
