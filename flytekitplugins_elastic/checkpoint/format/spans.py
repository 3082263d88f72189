"""A vector that ranks have split at places of their own, as ZeRO does. A DTensor can only be split evenly."""

from __future__ import annotations

from typing import Any

import torch


class Span(torch.Tensor):
    """This rank's elements of it, from `start` on. It is saved, and loaded at any world size, as a DTensor is."""

    local: torch.Tensor
    start: int

    def __new__(cls, local: torch.Tensor, start: int, length: int) -> Span:
        span = torch.Tensor._make_wrapper_subclass(cls, (length,), dtype=local.dtype, device=local.device)
        span.local, span.start = local, start
        return span

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Span({self.start}:{self.start + len(self.local)} of {len(self)})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"A Span can only be saved and loaded, and {function} was called on one.")

    def to_local(self) -> torch.Tensor:
        return self.local

    # torch.distributed.checkpoint asks these of a tensor that it loads into.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size([self.start]), self.local.shape)]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.local
