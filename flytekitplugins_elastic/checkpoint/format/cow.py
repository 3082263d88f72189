"""torch's copy-on-write flag, as a mark that tells whether a tensor may have been written. Its names are private.

The flag goes when torch gives out a pointer to write through. So it also sees writes through `.data` and by fused
optimizers, which bump no version counter. Some reads take such a pointer too: `data_ptr`, `numpy` and `torch.save`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import nn

from ...system import cuda
from ...system.memory import populate, privately_mapped_files

_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def address_of(tensor: torch.Tensor) -> int:
    """As `data_ptr`, which would take the mark off."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return tensor.data_ptr()
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start and start + int(tensor.storage_offset()) * tensor.element_size()


def mark(tensor: torch.Tensor) -> object | None:
    """None where a write could get past the flag: through NumPy or a CUDA graph, or into memory that is not torch's."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or not (tensor.is_cpu or (tensor.is_cuda and not cuda.has_graphs())):
        return None
    if not has_mark(tensor, _marks.get(storage)):
        try:
            torch._lazy_clone(tensor.detach())  # The clone is dropped, so the next write copies nothing.
        except RuntimeError:
            return None
        _marks[storage] = object()
    return _marks[storage]


def has_mark(tensor: torch.Tensor, given: object | None) -> bool:
    """Whether nothing has written to the tensor since `mark` gave that."""
    is_flagged = given is not None and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return is_flagged and _marks.get(tensor.untyped_storage()) is given


def make_markable(parameters: Iterable[torch.Tensor]) -> None:
    """Moves weights out of the file that `from_pretrained` has mapped, as a move to a GPU would.

    One that has a view, or shares its memory with an array or another process, stays where it is.
    """
    foreign = [each for each in parameters if type(each) is nn.Parameter and each.is_cpu and _is_foreign(each)]
    files = privately_mapped_files() if foreign else []
    for parameter in foreign:
        if any(address_of(parameter) in span for span in files):
            own = torch.empty_like(parameter)
            populate([(own.data_ptr(), own.nbytes)])
            parameter.data = own.copy_(parameter.detach())


def _is_foreign(parameter: torch.Tensor) -> bool:
    if parameter.layout is not torch.strided or (storage := parameter.untyped_storage()).resizable():
        return False
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)  # The parameter, and `storage`.
