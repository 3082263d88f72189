"""Tensors that do not change between saves. They are copied once, into a file that the parts of many steps point into.

A tensor is taken as unchanged only while it has its mark and a sample of it is the same. The sample is for writes
through a pointer that is older than the mark. Failing either, all of it is compared with the file.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..format import cow
from ..format.layout import FrozenFile
from ..format.messages import SMALL_PART, CheckpointError
from ..server.memory.buffer import require_memory

WORTH_A_FILE = 1 << 20
_SAMPLE, _LONGEST_PAUSE = 64, 256

_Place = tuple[Any, ...]


@dataclass
class _Watched:
    mark: object | None
    sample: bytes | None = None
    offset: int | None = None
    """In the file, if it is there."""
    is_steady: bool = False
    """It has outlasted a step, or is a parameter that does not train."""


class FrozenTensors:
    """Of one part of one worker."""

    def __init__(self) -> None:
        self.file: FrozenFile | None = None
        self._watched: dict[_Place, _Watched] = {}
        self._changing: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._step: int | None = None
        self._pause = self._saves_to_wait = 0

    def offsets(self, tensors: Sequence[torch.Tensor], step: int) -> dict[int, int]:
        """At each save: by index, where `file` has those of the tensors that need no copy."""
        large = ((index, each) for index, each in enumerate(tensors) if each.nbytes > SMALL_PART)
        places = {index: _place(each) for index, each in large if each.untyped_storage() not in self._changing}
        present = {place: tensors[index].detach() for index, place in places.items()}
        self._check(present, step)
        self._saves_to_wait -= 1
        if self._saves_to_wait < 0 and self._is_outdated(present):
            with contextlib.suppress(CheckpointError):  # The save itself says so, if it lacks memory too.
                self._make_file(present)
        found = {index: self._watched[place].offset for index, place in places.items() if place in self._watched}
        return {index: offset for index, offset in found.items() if offset is not None}

    def restore(self, own: torch.Tensor, saved: torch.Tensor, file: FrozenFile | None) -> torch.Tensor:
        """Copies, and remembers what came from a frozen file, so that the next save need not copy it back."""
        offset = file.offset_of(saved) if file and type(own) in (torch.Tensor, nn.Parameter) else None
        if file is None or offset is None or own.dtype != saved.dtype:
            return own.copy_(saved)
        if self.file is None or self.file.name != file.name:
            self.file, self._watched = file, {}
        known = self._watched.get(_place(own))
        if not (known and known.offset == offset and known.sample is None and cow.has_mark(own, known.mark)):
            own.copy_(saved)
            self._watched[_place(own)] = _Watched(cow.mark(own), offset=offset, is_steady=True)
        return own

    def forget(self) -> None:
        self.file, self._watched = None, {}

    def _check(self, present: dict[_Place, torch.Tensor], step: int) -> None:
        untrained = _untrained() if self._step is None and not self.file and _size(present) >= WORTH_A_FILE else ()
        before, self._watched = self._watched, {}
        for (place, tensor), sample in zip(present.items(), _samples([*present.values()]), strict=True):
            if (watched := before.get(place)) is None:
                watched = _Watched(cow.mark(tensor), is_steady=tensor.untyped_storage() in untrained)
            elif cow.has_mark(tensor, watched.mark) and sample == (watched.sample or self._sample_of(watched, tensor)):
                watched.is_steady |= step != self._step
            elif self.file and watched.offset is not None and self.file.equals(watched.offset, tensor):
                watched.mark = cow.mark(tensor)
            else:
                self._changing.add(tensor.untyped_storage())
                continue
            watched.sample, self._watched[place] = sample, watched
        self._step = step

    def _sample_of(self, watched: _Watched, tensor: torch.Tensor) -> bytes:
        """Of one that has just been restored."""
        assert self.file is not None
        assert watched.offset is not None
        return _samples([self.file.view(watched.offset, tensor)])[0]

    def _is_outdated(self, present: dict[_Place, torch.Tensor]) -> bool:
        steady = [(present[place].nbytes, each.offset) for place, each in self._watched.items() if each.is_steady]
        size = self.file.size if self.file else 0
        missing = sum(nbytes for nbytes, offset in steady if offset is None)
        unused = size - sum(nbytes for nbytes, offset in steady if offset is not None)
        return missing + unused >= max(WORTH_A_FILE, size // 8)

    def _make_file(self, present: dict[_Place, torch.Tensor]) -> None:
        # A new file costs several copies, so a state whose tensors come and go gets one less and less often.
        self._saves_to_wait, self._pause = self._pause, min(2 * self._pause + 1, _LONGEST_PAUSE)
        steady = {place: present[place] for place, each in self._watched.items() if each.is_steady}
        offsets: dict[_Place, int] = {}
        if (size := _size(steady)) >= WORTH_A_FILE:
            require_memory(size)
            self.file, found = FrozenFile.of([*steady.values()])
            offsets = dict(zip(steady, found, strict=True))
        else:
            self.file = None
        for place, watched in self._watched.items():
            watched.offset = offsets.get(place)


def _place(tensor: torch.Tensor) -> _Place:
    kind = tensor.device, tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return cow.address_of(tensor), tensor.shape, tensor.stride(), *kind


def _size(tensors: dict[_Place, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _samples(tensors: list[torch.Tensor]) -> list[bytes]:
    """The lowest byte of evenly spread elements, in which the smallest change shows. A GPU is waited for once."""
    samples: dict[int, bytes] = {}
    for device in {tensor.device for tensor in tensors}:
        columns = {index: _column(tensor) for index, tensor in enumerate(tensors) if tensor.device == device}
        samples.update(zip(columns, map(bytes, torch.stack([*columns.values()]).cpu().numpy()), strict=True))
    return [samples[index] for index in range(len(tensors))]


def _column(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        places = torch.arange(_SAMPLE, device=tensor.device) * (tensor.numel() // _SAMPLE - 1 | 1)
        return tensor[torch.unravel_index(places, tensor.shape)][:, None].view(torch.uint8)[:, 0]
    return tensor.as_strided((_SAMPLE, 1), (tensor.numel() // _SAMPLE - 1 | 1, 1)).view(torch.uint8)[:, 0]


def _untrained() -> set[torch.UntypedStorage]:
    """A state dict does not tell which of its tensors are parameters, so all objects are searched."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", nn.Parameter)
    found = [each for each in gc.get_referrers(nn.Parameter, sharded) if type(each) in (nn.Parameter, sharded)]
    frozen = [each for each in found if isinstance(each, nn.Parameter) and not each.requires_grad]
    local = [each.to_local() if hasattr(each, "to_local") else each for each in frozen]
    return {each.untyped_storage() for each in local if each.layout is torch.strided}
