"""Tensors that do not change between saves. They are copied once, into a file that many steps' parts point into."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from ..format import cow
from ..format.layout import FrozenFile
from ..format.messages import SMALL_PART, CheckpointError
from ..server.memory.buffer import require_memory
from .changes import ChangeDetector, Sighting, samples_of

WORTH_A_FILE = 1 << 20
_LONGEST_PAUSE = 256


class _Region(NamedTuple):
    address: int
    shape: torch.Size
    stride: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype


@dataclass
class _Watched(Sighting):
    offset: int | None = None
    """In the file, if it is there."""
    is_steady: bool = False
    """It has outlasted a step, or is a parameter that does not train."""


class FrozenTensors:
    """Of one part of one worker."""

    def __init__(self) -> None:
        self.file: FrozenFile | None = None
        self._watched: dict[_Region, _Watched] = {}
        self._restored: set[_Region] = set()
        """Since the last save."""
        self._detector = ChangeDetector[_Region]()
        self._changing: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._step: int | None = None
        self._pause = self._saves_to_wait = 0
        self._is_stale = False

    def offsets(self, tensors: Sequence[torch.Tensor], step: int) -> dict[int, int]:
        """At each save: by index, where `file` has those of the tensors that need no copy."""
        large = ((index, each) for index, each in enumerate(tensors) if _may_freeze(each))
        regions = {index: _region(each) for index, each in large if each.untyped_storage() not in self._changing}
        present = {region: tensors[index].detach() for index, region in regions.items()}
        self._check(present, step)
        self._saves_to_wait -= 1
        if self._saves_to_wait < 0 and self._is_outdated(present):
            with contextlib.suppress(CheckpointError):  # The save itself says so, if it lacks memory too.
                self._make_file(present)
        found = {index: self._watched[region].offset for index, region in regions.items() if region in self._watched}
        return {index: offset for index, offset in found.items() if offset is not None}

    def restore(self, own: torch.Tensor, saved: torch.Tensor, file: FrozenFile | None) -> torch.Tensor:
        """Copies, and remembers what came from a frozen file, so that the next save need not copy it back."""
        offset = file.offset_of(saved) if file and type(own) in (torch.Tensor, nn.Parameter) else None
        if file is None or offset is None or own.dtype != saved.dtype or not _may_freeze(own):
            return own.copy_(saved)
        if self.file is None or self.file.name != file.name:
            self.file, self._watched = file, {}
        known = self._watched.get(region := _region(own))
        if not (known and known.offset == offset and region in self._restored and cow.has_mark(own, known.mark)):
            own.copy_(saved)
            self._watched[region] = _Watched(cow.mark(own), samples_of([saved])[0], offset, is_steady=True)
            self._restored.add(region)
        return own

    def forget(self) -> None:
        self.file, self._watched = None, {}

    def is_stale(self) -> bool:
        """Whether a write that got past its mark is missing from the last save. This reads all that has its mark."""
        for region, watched in self._watched.items():
            if watched.offset is not None and (memory := cow.memory_with(watched.mark, region.dtype)) is not None:
                start = (region.address - cow.address_of(memory)) // memory.itemsize
                if not self._is_same(region, 0, memory.as_strided(region.shape, region.stride, start)):
                    cow.distrust(memory)
                    self._is_stale = True
        return self._is_stale

    def _check(self, present: dict[_Region, torch.Tensor], step: int) -> None:
        untrained = _untrained() if self._step is None and not self.file and _size(present) >= WORTH_A_FILE else ()
        watched: dict[_Region, _Watched] = {}
        for region, tensor in present.items():
            if known := self._watched.get(region):
                known.is_steady |= step != self._step
            watched[region] = known or _Watched(cow.mark(tensor), is_steady=tensor.untyped_storage() in untrained)
        self._watched, self._restored, self._step, self._is_stale = watched, set(), step, False
        for region in self._detector.changed(present, watched, self._is_same):
            self._changing.add(present[region].untyped_storage())
            del watched[region]

    def _is_same(self, region: _Region, row: int, block: torch.Tensor) -> bool | None:
        if self.file is None or (watched := self._watched.get(region)) is None or watched.offset is None:
            return None
        return self.file.equals(watched.offset + row * (block.nbytes // len(block)), block)

    def _is_outdated(self, present: dict[_Region, torch.Tensor]) -> bool:
        steady = [(present[region].nbytes, each.offset) for region, each in self._watched.items() if each.is_steady]
        size = self.file.size if self.file else 0
        missing = sum(nbytes for nbytes, offset in steady if offset is None)
        unused = size - sum(nbytes for nbytes, offset in steady if offset is not None)
        return missing + unused >= max(WORTH_A_FILE, size // 8)

    def _make_file(self, present: dict[_Region, torch.Tensor]) -> None:
        # A new file costs several copies, so a state whose tensors come and go gets one less and less often.
        self._saves_to_wait, self._pause = self._pause, min(2 * self._pause + 1, _LONGEST_PAUSE)
        steady = {region: present[region] for region, each in self._watched.items() if each.is_steady}
        file: FrozenFile | None = None
        offsets: dict[_Region, int] = {}
        if (size := _size(steady)) >= WORTH_A_FILE:
            require_memory(size)
            file, found = FrozenFile.of([*steady.values()])
            offsets = dict(zip(steady, found, strict=True))
        watched = {region: replace(each, offset=offsets.get(region)) for region, each in self._watched.items()}
        self.file, self._watched = file, watched  # Together, since a signal handler may save in the middle of a save.


def _may_freeze(tensor: torch.Tensor) -> bool:
    return tensor.nbytes > SMALL_PART and not (tensor.is_conj() or tensor.is_neg())


def _region(tensor: torch.Tensor) -> _Region:
    return _Region(cow.address_of(tensor), tensor.shape, tensor.stride(), tensor.device, tensor.dtype)


def _size(tensors: dict[_Region, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _untrained() -> set[torch.UntypedStorage]:
    """A state dict does not tell which of its tensors are parameters, so all objects are searched."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", nn.Parameter)
    found = [each for each in gc.get_referrers(nn.Parameter, sharded) if type(each) in (nn.Parameter, sharded)]
    frozen = [each for each in found if isinstance(each, nn.Parameter) and not each.requires_grad]
    local = [each.to_local() if hasattr(each, "to_local") else each for each in frozen]
    return {each.untyped_storage() for each in local if each.layout is torch.strided}
