"""A summary of a state, key by key, by which its ranks are compared."""

from __future__ import annotations

import json
from typing import Any

import torch
import xxhash

from ..format.builder import tag_of
from ..format.messages import Fingerprint
from ..format.tree import MAPPINGS, SEQUENCES, Flat

SAMPLED_BYTES = 64
_OWN_STATISTICS = ("running_mean']", "running_var']")
"""DDP lets batch norm's differ until the next forward pass."""


def is_compared(count: int) -> bool:
    """Saves 1, 2, 4 and so on, and then every 256th."""
    return count & (count - 1) == 0 or count % 256 == 0


def fingerprint(flat: Flat) -> Fingerprint:
    found: Fingerprint = {}

    def visit(node: Any, path: str) -> None:
        tag = tag_of(node)
        if tag in MAPPINGS:
            for key, item in zip(node[1], node[2], strict=True):
                visit(item, f"{path}[{key!r}]")
        elif tag in SEQUENCES and any(tag_of(item) in ("tensor", "dtensor", *MAPPINGS) for item in node[1]):
            for index, item in enumerate(node[1]):
                visit(item, f"{path}[{index}]")
        elif tag == "instance":
            visit(node[2], path)
            for name, item in zip(node[3], node[4], strict=True):
                visit(item, f"{path}.{name}")
        elif tag == "tensor":
            tensor = flat.tensors[node[0]]
            found[path] = f"shape {tuple(tensor.shape)}", "" if path.endswith(_OWN_STATISTICS) else _sample(tensor)
        elif tag in ("dtensor", "ndarray"):
            found[path] = f"shape {tuple(node[2])}", _sample(flat.tensors[node[3][0]]) if tag == "ndarray" else ""
        else:
            found[path] = "a plain value", xxhash.xxh3_64_hexdigest(json.dumps(_with_samples(node, flat)).encode())

    visit(flat.skeleton, "state")
    return found


def _with_samples(node: Any, flat: Flat) -> Any:
    tag = tag_of(node)
    if tag in SEQUENCES:
        return [_with_samples(item, flat) for item in node[1]]
    has_data = tag in ("ndarray", "numpy_scalar", "sparse", "bytes", "bytearray") and type(node[-1]) is list
    return _sample(flat.tensors[node[-1][0]]) if has_data else node


def _sample(tensor: torch.Tensor) -> str:
    if not tensor.numel() or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return ""
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return xxhash.xxh3_64_hexdigest(data[:: len(data) // SAMPLED_BYTES | 1].cpu().numpy().tobytes())
