"""Makes a value from its skeleton and its tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from . import classes, leaves
from .classes import UnsupportedError
from .messages import CheckpointError
from .tree import FACTORIES, MAPPINGS, SEQUENCES, SETS, Sharded

Path = tuple[Any, ...]
"""A name, or a parent's path with a format and a key. Most are never written out."""


def path_text(path: Path) -> str:
    return str(path[0]) if len(path) == 1 else path_text(path[0]) + str(path[1].format(path[2]))


def item_path(path: Path, key: Any) -> Path:
    return path, "[{!r}]", key


def attribute_path(path: Path, name: str) -> Path:
    return path, ".{}", name


def tag_of(node: Any) -> str:
    return "plain" if type(node) is not list else "tensor" if type(node[0]) is int else str(node[0])


def sharded_of(node: list[Any]) -> Sharded:
    return Sharded(node[1], torch.Size(node[2]), leaves.dtype_named(node[3]))


class Builder:
    """The value is made of the very tensors that are given."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = tensors
        self._is_in_key = False

    def data(self, index: int) -> Any:
        return self.tensors[index]

    def tensor(self, node: list[Any], path: Path) -> Any:
        """For a dense tensor, a sparse one and a DTensor."""
        if len(node) == 1:
            return self.data(node[0])
        if node[0] == "sparse":
            return leaves.sparse_from(node[1], node[2], [self.data(index) for (index,) in node[3:]])
        return sharded_of(node)

    def build(self, node: Any, path: Path) -> Any:
        tag = tag_of(node)
        if tag == "plain":
            return node
        if tag in ("tensor", "sparse", "dtensor"):
            return self.tensor(node, path)
        if tag in SEQUENCES:
            return self.sequence(node, [self.build(item, item_path(path, i)) for i, item in enumerate(node[1])])
        if tag in MAPPINGS:
            items = zip(self.keys(node[1], path), node[2], strict=True)
            return self.mapping(node, {key: self.build(item, item_path(path, key)) for key, item in items}, path)
        if tag in SETS:
            return SETS[tag](self.keys(node[1], path))
        if tag == "instance":
            attributes = {n: self.build(a, attribute_path(path, n)) for n, a in zip(node[3], node[4], strict=True)}
            return self.instance(node, self.build(node[2], path), attributes, path)
        if tag == "enum":
            if (member := classes.members_of(self._class(node[1], path)).get(node[2])) is None:
                raise _cannot_load(path, f"{node[2]} of {node[1]}, and that enum has no such member")
            return member
        return self._leaf(node, path)

    def keys(self, nodes: list[Any], path: Path) -> list[Any]:
        was_in_key, self._is_in_key = self._is_in_key, True
        keys = [node if type(node) is str else self.build(node, path) for node in nodes]
        self._is_in_key = was_in_key
        return keys

    def sequence(self, node: list[Any], items: list[Any]) -> Any:
        return SEQUENCES[node[0]](items, *node[2:])

    def mapping(self, node: list[Any], items: dict[Any, Any], path: Path) -> Any:
        mapping: Any = items if node[0] == "dict" else MAPPINGS[node[0]](items)
        if node[4:]:
            mapping = defaultdict(FACTORIES.get(node[4], partial(_lost_factory, path_text(path))), items)
        if node[3] is not None:
            mapping._metadata = self.build(node[3], path)
        return mapping

    def instance(self, node: list[Any], contents: Any, attributes: dict[str, Any], path: Path) -> Any:
        try:
            return classes.new_instance(self._class(node[1], path), contents, attributes)
        except UnsupportedError as error:
            raise _cannot_load(path, error.what) from None

    def _class(self, name: str, path: Path) -> type:
        try:
            cls = classes.class_named(name)
        except UnsupportedError as error:
            raise _cannot_load(path, f"{error.what}: import it before you load") from None
        if self._is_in_key and not classes.can_be_key(cls):
            raise _cannot_load(path, f"keyed by a {cls.__qualname__}, which now has a hash of its own")
        return cls

    def _leaf(self, node: list[Any], path: Path) -> Any:
        tag = node[0]
        if tag in ("bytes", "bytearray"):
            data = bytes.fromhex(node[1]) if type(node[1]) is str else self.tensors[node[1][0]].numpy()
            return bytes(data) if tag == "bytes" else bytearray(data)
        if tag in ("ndarray", "numpy_scalar"):
            try:
                array = leaves.array_from(node[1], node[2], self.data(node[3][0]))
            except UnsupportedError as error:
                raise _cannot_load(path, error.what) from None
            return array if tag == "ndarray" else array[()]
        return leaves.DECODERS[tag](*node[1:])


def _lost_factory(where: str) -> NoReturn:
    raise KeyError(
        f"{where} was a defaultdict with a function of your own, which a checkpoint cannot hold: "
        "use load(into=), with such a defaultdict in that place."
    )


def _cannot_load(path: Path, what: str) -> CheckpointError:
    return CheckpointError(f"{path_text(path)} cannot be loaded. It is {what}.")
