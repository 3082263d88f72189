"""Walks over the nodes of a skeleton, without building the value."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from .builder import tag_of
from .tree import MAPPINGS, SEQUENCES, SETS

Visit = Callable[[Any], Any]

ARRAYS = ("sparse", "ndarray", "numpy_scalar", "bytes", "bytearray")
"""Single values whose data is in tensors."""


def with_children(node: Any, visit: Visit, visit_key: Visit | None = None) -> Any:
    """A copy of the node, with what `visit` gives for each node in it. `visit_key` is for keys and members of sets."""

    def each(nodes: list[Any], function: Visit) -> list[Any]:
        return [function(child) if type(child) is list else child for child in nodes]

    tag = tag_of(node)
    if tag in MAPPINGS:
        return [tag, each(node[1], visit_key or visit), each(node[2], visit), *each(node[3:], visit)]
    if tag in SEQUENCES or tag in SETS:
        return [tag, each(node[1], visit if tag in SEQUENCES else visit_key or visit), *node[2:]]
    if tag == "instance":
        return [tag, node[1], *each(node[2:3], visit), node[3], each(node[4], visit)]
    if tag in ARRAYS:
        first = 1 if tag.startswith("byte") else 3
        return [*node[:first], *each(node[first:], visit)]
    return node


def with_tensors(node: Any, replace: Callable[[int], Any]) -> Any:
    """A copy of the node, with what `replace` gives for each tensor's index."""
    if tag_of(node) == "tensor":
        return replace(node[0])
    return with_children(node, lambda child: with_tensors(child, replace))


def tensors_in(node: Any) -> list[int]:
    found: list[int] = []
    with_tensors(node, found.append)
    return found


def leaves(
    skeleton: Any,
    tensors: Sequence[torch.Tensor],
    is_leaf: Callable[[Any], bool] = lambda _: False,
    root: str = "state",
) -> Iterator[tuple[str, Any]]:
    """Each node that holds no others, with its path. Below the top, `is_leaf` may keep a container whole."""
    # No inner function calls itself here: that cycle would keep the tensors, and the files that they are views of.
    tag, children = tag_of(skeleton), []
    if tag in MAPPINGS:
        children = [(f"[{key_text(key, tensors)}]", item) for key, item in zip(skeleton[1], skeleton[2], strict=True)]
    elif tag in SEQUENCES:
        children = [(f"[{index}]", item) for index, item in enumerate(skeleton[1])]
    elif tag == "instance":
        attributes = zip(skeleton[3], skeleton[4], strict=True)
        children = [("", skeleton[2]), *((f".{name}", item) for name, item in attributes)]
    if not children:
        yield root, skeleton
    for label, child in children:
        yield from [(root + label, child)] if is_leaf(child) else leaves(child, tensors, is_leaf, root + label)


def key_text(key: Any, tensors: Sequence[torch.Tensor]) -> str:
    """The same on every rank, although a NumPy scalar's place among the tensors is not."""
    return repr(with_tensors(key, lambda index: tensors[index].tolist()))


def without_keys(node: Any, unwanted: Collection[Any]) -> Any:
    """A mapping less some of its keys. Any other node stays as it is."""
    if not unwanted or tag_of(node) not in MAPPINGS:
        return node
    pairs = [pair for pair in zip(node[1], node[2], strict=True) if pair[0] not in unwanted]
    return [node[0], [key for key, _ in pairs], [item for _, item in pairs], *node[3:]]
