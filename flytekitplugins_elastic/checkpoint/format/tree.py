"""Splits a state into its tensors and a skeleton that JSON can hold. docs/checkpoint-format.md lists the nodes."""

from __future__ import annotations

import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch

from . import classes, leaves
from .classes import UnsupportedError
from .modules import state_dict_of
from .spans import Span

MAX_DEPTH = 100
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "size": torch.Size, "deque": deque}
SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, deque, Counter, OrderedDict)
} | {"None": None}
"""Of a defaultdict. Any other is saved as an empty name, since a checkpoint may not choose code to run."""

_SCALARS = frozenset({type(None), bool, float})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_SEQUENCE_TAGS = {kind: tag for tag, kind in SEQUENCES.items()}
_SET_TAGS = {kind: tag for tag, kind in SETS.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in MAPPINGS.items()} | {defaultdict: "dict"}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Sharded:
    """Stands for a DTensor, whose pieces are entry `index` of each rank's shard."""

    index: int
    shape: torch.Size
    dtype: torch.dtype


class Flat:
    def __init__(self, value: Any, name: str = "state") -> None:
        self.tensors: list[torch.Tensor] = []
        self.dtensors: list[Any] = []
        self.models: list[tuple[range, bool]] = []
        """For each module's and optimizer's state dict, the indices of its tensors, and whether it has DTensors."""
        self._depth, self._is_in_key = 0, False
        try:
            self.skeleton = self._walk(value)
        except UnsupportedError as error:
            path = error.path if len(error.path) < 200 else f"{error.path[:200]}..."
            raise TypeError(
                f"{name}{path} is {error.what}, which a checkpoint cannot hold: use tensors, NumPy arrays and plain "
                "values, in containers and dataclasses, or objects that have state_dict and load_state_dict."
            ) from None

    def _walk(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TENSORS:
            return self._tensor(value)
        if kind in _SCALARS or (kind is int and value.bit_length() < 64):
            return value
        if kind is str and (value.isascii() or not _SURROGATE.search(value)):
            return value
        if kind in _MAPPING_TAGS:
            return self._dict(value)
        if kind in _SEQUENCE_TAGS:
            node = [_SEQUENCE_TAGS[kind], self._walk_items(enumerate(value))]
            return [*node, value.maxlen] if kind is deque else node
        if kind in _SET_TAGS:
            return [_SET_TAGS[kind], sorted(map(self._key, value), key=repr)]  # Each process has its own order.
        if kind in leaves.ENCODERS:
            tag, encode = leaves.ENCODERS[kind]
            return [tag, *encode(value)]
        if kind in (bytes, bytearray):
            data = value.hex() if self._is_in_key else self._add(leaves.bytes_of(np.frombuffer(value, np.uint8)))
            return [kind.__name__, data]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._array(value)
        return self._object(value)

    def _add(self, tensor: torch.Tensor) -> list[int]:
        self.tensors.append(tensor)
        return [len(self.tensors) - 1]

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if self._is_in_key:
            raise UnsupportedError("keyed by a Tensor")
        if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise UnsupportedError("a quantized, nested or meta tensor")
        if tensor.layout is torch.strided:
            return self._add(tensor)
        if str(tensor.layout) not in leaves.SPARSE_LAYOUTS:
            raise UnsupportedError(f"a tensor with the layout {tensor.layout}")
        return ["sparse", str(tensor.layout), list(tensor.shape), *map(self._add, leaves.sparse_parts(tensor.detach()))]

    def _array(self, value: Any) -> list[Any]:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise UnsupportedError("an array of Python objects")
        tag = "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar"
        description = repr(np.lib.format.dtype_to_descr(array.dtype))
        return [tag, description, list(array.shape), self._add(leaves.bytes_of(array))]

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind is Span or issubclass(kind, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
            if kind is not Span and any(placement.is_partial() for placement in value.placements):
                raise UnsupportedError("a DTensor that is yet to be reduced")
            self.dtensors.append(value)
            value = Sharded(len(self.dtensors) - 1, value.shape, value.dtype)
        if self._is_in_key and (not classes.can_be_key(kind) or classes.is_stateful(value)):
            raise UnsupportedError(f"keyed by a {kind.__qualname__}")
        if isinstance(value, Sharded):
            return ["dtensor", value.index, list(value.shape), str(value.dtype)]
        if classes.is_stateful(value):
            return self._walk_items([(None, state_dict_of(value))], "")[0]
        if isinstance(value, Enum):
            if classes.members_of(kind).get(value.name) is not value:
                raise UnsupportedError(f"a combination of {kind.__qualname__} flags")
            return ["enum", classes.name_of(kind), value.name]
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        base: Any = classes.base_of(type(value))
        if base is None:
            raise UnsupportedError(f"a {type(value).__qualname__}")
        name, attributes, contents = classes.name_of(type(value)), classes.attributes_of(value), None
        if base in _MAPPING_TAGS:
            contents = self._mapping(_MAPPING_TAGS[base], base.items(value))
        elif base in (str, tuple):
            contents = self._walk(base.__getitem__(value, slice(None)))
        return ["instance", name, contents, list(attributes), self._walk_items(attributes.items(), ".{}")]

    def _dict(self, value: Any) -> list[Any]:
        first, dtensors = len(self.tensors), len(self.dtensors)
        metadata = getattr(value, "_metadata", None)  # A module's state_dict keeps its layers' versions there.
        node = self._mapping(_MAPPING_TAGS[type(value)], value.items(), metadata)
        if metadata is not None or "param_groups" in value:
            self.models.append((range(first, len(self.tensors)), len(self.dtensors) > dtensors))
        if type(value) is defaultdict:
            node.append(next((name for name, kind in FACTORIES.items() if kind is value.default_factory), ""))
        return node

    def _mapping(self, tag: str, items: Iterable[tuple[Any, Any]], metadata: Any = None) -> list[Any]:
        keys = [key if type(key) is str and key.isascii() else self._key(key) for key, _ in items]
        return [tag, keys, self._walk_items(items), metadata and self._walk_items([(None, metadata)], "._metadata")[0]]

    def _key(self, key: Any) -> Any:
        was_in_key, self._is_in_key = self._is_in_key, True
        walked = self._walk_items([(None, key)], "")[0]
        self._is_in_key = was_in_key
        return walked

    def _walk_items(self, items: Iterable[tuple[Any, Any]], label: str = "[{!r}]") -> list[Any]:
        if self._depth == MAX_DEPTH:
            raise UnsupportedError(f"nested more than {MAX_DEPTH} levels deep")
        walked, walk = [], self._walk
        self._depth += 1
        try:
            for key, item in items:  # noqa: B007
                walked.append(walk(item))
        except UnsupportedError as error:
            error.path = label.format(key) + error.path
            raise
        self._depth -= 1
        return walked
