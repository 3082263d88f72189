"""The small values in a state, which each rank saves for itself in case they differ. A node keeps the rest once.

They are a copy of the state's skeleton, with `SHARED` in the place of all else.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..format import nodes
from ..format.builder import Path, attribute_path, item_path, path_text, tag_of
from ..format.cow import address_of
from ..format.messages import CheckpointError
from ..format.nodes import key_text, leaves
from ..format.tree import MAPPINGS, SEQUENCES, Flat
from .fingerprint import BATCH_NORM_STATISTICS, digest

SHARED = ["shared"]
SMALL_TENSOR = 64 << 10
"""Also the most for all tensors of a module or an optimizer, so that a real model never waits for its GPU here."""
MAX_BYTES = 256 << 10
"""For all small tensors of a state. The smallest come first."""
_PADDING = 64


class DDPBuffers:
    """They may differ when a step is saved, since DDP sends rank 0's to all before the next forward pass."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._model_count: int | None = None

    def addresses(self, state: Flat) -> set[int]:
        if len(state.models) != self._model_count and torch.distributed.is_initialized():
            # A state may hold the bare module or its state dict, and neither leads to the wrapper.
            self._model_count = len(state.models)
            found = gc.get_referrers(DistributedDataParallel, *DistributedDataParallel.__subclasses__())
            self._wrappers.update(each for each in found if issubclass(type(each), DistributedDataParallel))
        modules = (wrapper for wrapper in self._wrappers if getattr(wrapper, "broadcast_buffers", False))
        return {address_of(buffer) for module in modules for buffer in module.buffers() if not buffer.is_sparse}


def shared_tensors(state: Flat, ddp_buffers: DDPBuffers) -> set[int]:
    """The indices of those that are not small values."""
    sizes, shared = [tensor.nbytes for tensor in state.tensors], set[int]()
    of_small_models: list[int] = []
    for indices, is_sharded in state.models:
        if is_sharded or sum(sizes[indices.start : indices.stop]) > SMALL_TENSOR:
            shared.update(indices)
        else:
            of_small_models += indices
    if of_small_models and (addresses := ddp_buffers.addresses(state)):
        shared.update(index for index in of_small_models if address_of(state.tensors[index]) in addresses)
    room = MAX_BYTES
    for index in sorted((index for index in range(len(sizes)) if index not in shared), key=sizes.__getitem__):
        room -= sizes[index] + _PADDING
        if room < 0 or sizes[index] > SMALL_TENSOR:
            shared.add(index)
    return shared


@dataclass(frozen=True)
class SmallValues:
    skeleton: Any
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, state: Flat, shared: Container[int], uncompared: Sequence[str]) -> SmallValues:
        tensors: list[torch.Tensor] = []

        def take(index: int) -> list[int]:
            tensors.append(state.tensors[index])
            return [len(tensors) - 1]

        def prune(node: list[Any], shared_keys: Container[Any] = ()) -> Any:
            tag = tag_of(node)
            if tag == "tensor":
                return SHARED if node[0] in shared else take(node[0])
            if tag == "dtensor" or (tag in nodes.ARRAYS and any(i in shared for i in nodes.tensors_in(node))):
                return SHARED
            if tag in MAPPINGS:
                if node[2] and all(type(item) is list and item[0] in shared for item in node[2]):
                    return SHARED  # As below, and faster: most of a real state is such dicts.
                pairs = zip(node[1], node[2], strict=True)
                items = [SHARED if key in shared_keys or _is_statistic(key) else item for key, item in pairs]
                node = [tag, node[1], items, node[3] and SHARED, *node[4:]]
            node = nodes.with_children(node, prune, lambda key: nodes.with_tensors(key, take))
            items = node[2] if tag in MAPPINGS else node[1] if tag in SEQUENCES else []
            return SHARED if items and all(item is SHARED for item in items) else node

        return cls(prune(state.skeleton, uncompared), tensors)

    def without(self, paths: Sequence[str]) -> SmallValues:
        """Less each key of the state that has one of these paths in it."""
        starts = ((key, f"state[{key_text(key, self.tensors)}]") for key in (self.skeleton[1] if paths else []))
        unwanted = [key for key, start in starts if any(path.startswith(start) for path in paths)]
        return SmallValues(nodes.without_keys(self.skeleton, unwanted), self.tensors)

    def put_into(self, skeleton: Any, tensors: Sequence[torch.Tensor]) -> Any:
        """Gives this rank's skeleton, from any rank's state. Its tensors are that state's, and then its own."""

        def renumber(node: Any) -> Any:
            return nodes.with_tensors(node, lambda index: [len(tensors) + index])

        def merge(own: Any, other: Any, path: Path) -> Any:
            tag = tag_of(own)
            if tag == "shared":
                if other is SHARED:
                    raise CheckpointError(f"{path_text(path)} cannot be loaded, since not every rank has saved it.")
                return other
            is_alike = tag == tag_of(other)
            if tag in MAPPINGS:
                others = _by_key(other, tensors) if is_alike else {}
                items = [
                    merge(item, others.get(key_text(key, self.tensors), SHARED), item_path(path, key))
                    for key, item in zip(own[1], own[2], strict=True)
                ]
                metadata = own[3] and (other[3] if is_alike else None)
                return [tag, [*map(renumber, own[1])], items, metadata, *own[4:]]
            if tag in SEQUENCES:
                twins = other[1] if is_alike and len(other[1]) == len(own[1]) else [SHARED] * len(own[1])
                items = [merge(*pair, item_path(path, i)) for i, pair in enumerate(zip(own[1], twins, strict=True))]
                return [tag, items, *own[2:]]
            if tag == "instance":
                others = dict(zip(other[3], other[4], strict=True)) if is_alike else {}
                named = zip(own[3], own[4], strict=True)
                items = [merge(item, others.get(name, SHARED), attribute_path(path, name)) for name, item in named]
                return [tag, own[1], merge(own[2], other[2] if is_alike else SHARED, path), own[3], items]
            return renumber(own)

        return merge(self.skeleton, skeleton, ("state",))


def differences(ranks: Iterable[SmallValues]) -> list[str]:
    """The paths at which some rank differs from the first."""
    first, *others = (
        {path: digest(node, own.tensors) for path, node in leaves(own.skeleton, own.tensors)} for own in ranks
    )
    return [*{path: None for other in others for path in first | other if first.get(path) != other.get(path)}]


def _is_statistic(key: Any) -> bool:
    return type(key) is str and key.endswith(BATCH_NORM_STATISTICS)


def _by_key(mapping: list[Any], tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {key_text(key, tensors): item for key, item in zip(mapping[1], mapping[2], strict=True)}
