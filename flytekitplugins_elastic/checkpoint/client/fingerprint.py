"""A summary of a state, key by key, by which its ranks are compared."""

from __future__ import annotations

from collections.abc import Container, Sequence, Set
from typing import Any

import torch
import xxhash

from ...system.memory import memory_at
from ..format import nodes
from ..format.builder import tag_of
from ..format.cow import address_of
from ..format.messages import Fingerprint, Summary
from ..format.tree import Flat

BATCH_NORM_STATISTICS = ("running_mean", "running_var")
"""They differ between ranks under any wrapper, and any rank's will do."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def is_compared(count: int) -> bool:
    """Saves 1, 2, 4 and so on, and then every 256th."""
    return count & (count - 1) == 0 or count % 256 == 0


def fingerprint(flat: Flat, shared: Set[int], ddp_buffers: Container[int], uncompared: Sequence[str]) -> Fingerprint:
    """`shared` has the indices of the tensors that a node keeps once, and `ddp_buffers` has addresses."""

    def summary(path: str, node: Any) -> Summary:
        tag, is_shared = tag_of(node), not shared.isdisjoint(nodes.tensors_in(node))
        if tag == "dtensor":
            return Summary(f"shape {tuple(node[2])}", "", is_shared)
        if tag != "tensor":
            return Summary("a plain value", digest(node, flat.tensors), is_shared)
        tensor = flat.tensors[node[0]]
        may_differ = path.removesuffix("']").endswith(BATCH_NORM_STATISTICS) or address_of(tensor) in ddp_buffers
        return Summary(f"shape {tuple(tensor.shape)}", "" if may_differ else checksum(tensor), is_shared)

    def is_plain(node: Any) -> bool:
        """Such a container may have other keys or another length on each rank."""
        return not any(
            tag_of(leaf) in ("tensor", "dtensor") or not shared.isdisjoint(nodes.tensors_in(leaf))
            for _, leaf in nodes.leaves(node, flat.tensors)
        )

    skeleton = nodes.without_keys(flat.skeleton, uncompared)
    return {path: summary(path, node) for path, node in nodes.leaves(skeleton, flat.tensors, is_plain)}


def digest(node: Any, tensors: Sequence[torch.Tensor]) -> str:
    """Equal for equal values, whatever the order of a dict's keys."""

    def describe(node: Any) -> Any:
        tag = tag_of(node)
        if tag == "tensor":
            return tuple(tensors[node[0]].shape), checksum(tensors[node[0]])
        node = nodes.with_children(node, describe)
        return sorted(map(repr, zip(node[1], node[2], strict=True))) if tag == "dict" else node

    return xxhash.xxh3_64_hexdigest(repr(describe(node)).encode())


def checksum(tensor: torch.Tensor) -> str:
    """Of all its bytes. A GPU's are added up there, which costs far less than fetching them."""
    if not tensor.numel():
        return ""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if data.is_cpu:
        return xxhash.xxh3_64_hexdigest(memory_at(address_of(data), data.nbytes))
    is_aligned = not (data.nbytes % 8 or data.storage_offset() % 8)
    word = torch.int64 if is_aligned else _WORDS.get(tensor.element_size(), torch.int64)
    return str(data.view(word).sum(dtype=word).item())
