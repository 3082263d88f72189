"""Checks each resume: the steps that are done again must have the batches, rates and parameters that they had before.

A worker notes them in memory that its agent hands on to the next worker of the same rank.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from .. import progress
from ..system.log import logger
from . import ranks

_ENTRY = struct.Struct("4Q")
"""Which batch of which run it is, and a digest of each of `_SUBJECTS`."""
_SUBJECTS = ("its batch", "its learning rates", "the parameters that train")
_WHOLE, _SAMPLES, _ITEMS = 16384, 256, 64
_SEQUENCES = list, tuple
_CONTAINERS = dict, *_SEQUENCES, Mapping
_MOST_RANKS = 1 << 20


class Trace:
    def __init__(self, saved: Mapping[str, int] | None, is_resumed: bool, start: int) -> None:
        """`saved` is None where earlier steps do not count: at a run's start, and at another world size."""
        self._since, self._count = (saved["since"], saved["count"]) if saved else (start, 0)
        self._memory, self._rank = progress.trace_memory(), ranks.rank()
        self._is_open, self._has_saved = is_resumed, saved is not None
        self._compared: list[int] = []
        self._difference: tuple[int, int] | None = None
        self.parameters: Sequence[torch.Tensor] = ()

    def state(self) -> dict[str, int]:
        return {"since": self._since, "count": self._count}

    def note(self, step: int, batches: Iterable[int], optimizers: Iterable[Any]) -> None:
        """Before a batch is trained. `step` is the one that it belongs to, counted from 1."""
        rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        readable = [float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True)]
        trained = bytes([parameter.requires_grad for parameter in self.parameters])
        digests = hash(tuple(batches)) % 2**64, hash(tuple(readable)) % 2**64, xxhash.xxh3_64_intdigest(trained)
        if (earlier := self._earlier() if self._is_open else None) is None:
            _ENTRY.pack_into(self._memory, self._place, self._tag, *digests)
        elif self._difference is None:
            self._compared = [*self._compared[:1], step]
            if earlier != digests:
                self._difference = step, sum(1 << i for i in range(3) if earlier[i] != digests[i])
        self._count += 1

    def findings(self) -> list[float]:
        """For `conclude`, which needs the largest of each over the ranks."""
        step, subjects = self._difference or (0, 0)
        difference = -((step * _MOST_RANKS + self._rank) * 8 + subjects) if subjects else -np.inf
        first, last = (self._compared[0], self._compared[-1]) if self._compared else (0, 0)
        return [self._is_open and self._earlier() is not None, difference, first, last, not self._compared]

    def conclude(self, findings: Sequence[float], is_last: bool) -> None:
        goes_on, difference, first, last, has_gaps = findings
        if not self._is_open or (goes_on and difference == -np.inf and not is_last):
            return
        self._is_open = False
        if self._rank:
            return
        if difference > -np.inf:
            place, subjects = divmod(int(-difference), 8)
            step, rank = divmod(place, _MOST_RANKS)
            what = " and ".join(subject for i, subject in enumerate(_SUBJECTS) if subjects >> i & 1)
            text = f"the resume is not exact: on rank {rank}, step {step} differs from the first time in {what}"
            progress.tell_verdict("inexact", step, text)
        elif last:
            steps = f"step {last:.0f}" if first == last else f"steps {first:.0f} to {last:.0f}"
            where = ", on the ranks that stayed on their node" if has_gaps else ""
            text = f"the resume is verified: {steps} had the same batches, learning rates and trained parameters{where}"
            progress.tell_verdict("verified", int(last), text)
        else:
            why = "no node has a trace of the steps after it" if self._has_saved else "the ranks are not the same"
            logger.info("the resume is not checked, since %s", why)

    @property
    def _tag(self) -> int:
        return xxhash.xxh3_64_intdigest(struct.pack("3q", self._since, self._rank, self._count))

    @property
    def _place(self) -> int:
        return self._count % (len(self._memory) // _ENTRY.size) * _ENTRY.size

    def _earlier(self) -> tuple[int, ...] | None:
        tag, *digests = _ENTRY.unpack_from(self._memory, self._place)
        return tuple(digests) if tag == self._tag else None


def digest_of(batch: Any) -> int:
    """Large tensors are sampled. One on a GPU counts by its shape alone, since reading it would wait."""
    digest = xxhash.xxh3_64()
    _feed(digest, batch, depth=6)
    return digest.intdigest()


def _feed(digest: Any, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):
            value = _readable(value)
    if isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            sample = value if value.nbytes <= _WHOLE else value.flat[:: value.size // _SAMPLES | 1]
            digest.update(sample.tobytes())
    elif depth and isinstance(value, _CONTAINERS):
        # By key, since a dict that was built from a set has another order in each process.
        items = value[:_ITEMS] if isinstance(value, _SEQUENCES) else [value[key] for key in sorted(value, key=str)]
        for item in items:
            _feed(digest, item, depth - 1)
    elif isinstance(value, str | bytes | int | float):
        digest.update(ascii(value[:_WHOLE] if isinstance(value, str | bytes) else value).encode())


def _readable(tensor: torch.Tensor) -> Any:
    if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        return None
    if not tensor.is_cpu:
        return tuple(tensor.shape)
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES | 1].to(torch.complex64).numpy(force=True)
