"""DTensors. Each rank saves its own pieces, and torch.distributed.checkpoint works out which ones a rank must load."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.futures import Future

from ..format.spans import Span
from .loan import Copy, Loan

BATCH = 64 << 20
"""So much is asked for at once, and copied while a peer may be sending more."""

_extents: dict[tuple[Any, ...], tuple[list[int], list[int]]] = {}
"""torch takes longer to work one out than to copy the piece."""


class Shards(Protocol):
    def outline(self, rank: int) -> Any:
        """As `pieces`, with a shape for each tensor."""

    def pieces(self, rank: int, adopts: bool) -> AbstractContextManager[tuple[Any, Loan, Copy]]:
        """Of a shard that a peer has, only what is awaited is brought here.

        With `adopts`, whole pieces are copied, and the next save need not copy those back that were frozen.
        """


def local_pieces(dtensors: list[DTensor]) -> list[dict[str, Any]]:
    with torch.no_grad():
        return [{"offsets": _extent(tensor)[0], "tensor": tensor.to_local()} for tensor in dtensors]


def load_pieces(targets: dict[int, torch.Tensor], shards: Shards, rank: int, saved_world_size: int) -> None:
    outlines = {rank: shards.outline(rank)} if rank < saved_world_size else {}
    fits = rank in outlines and all(_extent(t) == _saved_extent(outlines[rank][index]) for index, t in targets.items())
    if not fits:
        outlines |= {other: shards.outline(other) for other in range(saved_world_size) if other != rank}
    state = {str(index): target for index, target in targets.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Each rank loads by itself on purpose.
        try:
            dcp.load(state, storage_reader=_ShardReader(targets, outlines, shards, fits), no_dist=True)
        except dcp.CheckpointException as error:  # It is no `Exception`, and hides the real one.
            ((cause, _),) = error.failures.values()
            raise cause from None


def own_piece(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return whole[tuple(slice(offset, offset + size) for offset, size in zip(*_extent(like), strict=True))]


def _extent(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The offsets and shape of this rank's piece."""
    if isinstance(tensor, Span):
        return [tensor.start], list(tensor.local.shape)
    if not isinstance(tensor, DTensor):
        return [0] * tensor.dim(), list(tensor.shape)
    mesh = tensor.device_mesh
    key = mesh.shape, tuple(mesh.get_coordinate() or ()), tensor.placements, tensor.shape
    if key not in _extents:
        (chunk,) = tensor.__create_chunk_list__()  # What torch.distributed.checkpoint itself asks a DTensor.
        _extents[key] = list(chunk.offsets), list(chunk.sizes)
    return _extents[key]


def _saved_extent(piece: dict[str, Any]) -> tuple[list[int], list[int]]:
    return piece["offsets"], piece["tensor"]


def _region_of(item: Any, pieces: Any) -> torch.Tensor:
    piece: torch.Tensor = pieces[int(item.storage_index.fqn)]["tensor"]
    return piece[tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))]


def _in_batches(reads: Iterable[tuple[Any, torch.Tensor]]) -> Iterable[list[tuple[Any, torch.Tensor]]]:
    batches, size = defaultdict(list), 0
    for item, region in reads:
        batches[size // BATCH].append((item, region))
        size += region.nbytes
    return batches.values()


class _ShardReader(dcp.StorageReader):
    def __init__(self, targets: dict[int, torch.Tensor], outlines: dict[int, Any], shards: Shards, fits: bool) -> None:
        self._shards, self._fits = shards, fits
        self._owners: dict[tuple[str, torch.Size], int] = {}
        self._tensors: dict[str, Any] = {}
        self._elements = sum(torch.Size(_extent(target)[1]).numel() for target in targets.values())
        for index, target in targets.items():
            chunks = []
            for rank, outline in outlines.items():
                offsets, shape = map(torch.Size, _saved_extent(outline[index]))
                # Replicas of a piece are read from the first rank that has it, which is this one if it can be.
                if shape.numel() and self._owners.setdefault((str(index), offsets), rank) == rank:
                    chunks.append(ChunkStorageMetadata(offsets, shape))
            self._tensors[str(index)] = TensorStorageMetadata(TensorProperties(target.dtype), target.shape, chunks)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return dcp.Metadata(self._tensors)

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        by_owner, unfilled = defaultdict(list), self._elements
        for item in plan.items:
            unfilled -= item.lengths.numel()
            by_owner[self._owners[item.storage_index.fqn, item.storage_index.offset]].append(item)
        if unfilled > 0:
            raise ValueError("The checkpoint lacks pieces of a DTensor: every rank must save the same state.")
        for rank, items in by_owner.items():
            with self._shards.pieces(rank, adopts=self._fits) as (pieces, loan, copy):
                for batch in _in_batches((item, _region_of(item, pieces)) for item in items):
                    loan.await_regions(region for _, region in batch)
                    for item, region in batch:
                        target = planner.resolve_tensor(item).detach()
                        copy(target, region)
                        planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
