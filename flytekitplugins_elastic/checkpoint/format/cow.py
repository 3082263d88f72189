"""torch's copy-on-write flag, as a mark that tells whether a tensor may have been written. Its names are private.

The flag goes when torch gives out a pointer to write through. So it also sees writes through `.data` and by fused
optimizers, which bump no version counter. Some reads take such a pointer too: `data_ptr`, `numpy` and `torch.save`.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ...system import cuda
from ...system.memory import populate, privately_mapped_files


class Mark:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)


_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, Mark] = weakref.WeakKeyDictionary()
_distrusted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def address_of(tensor: torch.Tensor) -> int:
    """As `data_ptr`, which would take the mark off."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return tensor.data_ptr()
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start and start + int(tensor.storage_offset()) * tensor.element_size()


def mark(tensor: torch.Tensor) -> Mark | None:
    """None where a write could get past the flag: through NumPy or a CUDA graph, or into memory that is not torch's."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or not (tensor.is_cpu or (tensor.is_cuda and not cuda.has_graphs())):
        return None
    if storage in _distrusted:
        return None
    if not has_mark(tensor, _marks.get(storage)):
        _guard_resizes()
        _marks[storage] = Mark(storage)  # Before the flag, or another thread could find that with the last mark.
        try:
            torch._lazy_clone(tensor.detach())  # The clone is dropped, so the next write copies nothing.
        except RuntimeError:
            return None
    return _marks[storage]


def has_mark(tensor: torch.Tensor, given: Mark | None) -> bool:
    """Whether nothing has written to the tensor since `mark` gave that."""
    is_flagged = given is not None and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return is_flagged and _marks.get(tensor.untyped_storage()) is given


def memory_with(given: Mark | None, dtype: torch.dtype) -> torch.Tensor | None:
    """All of the storage that was given the mark, if it still exists and has that."""
    if given is None or (storage := given.storage()) is None:
        return None
    memory = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
    return memory if has_mark(memory, given) else None


def distrust(tensor: torch.Tensor) -> None:
    """A write has got past its mark, so it loses that and gets no other."""
    _distrusted.add(storage := tensor.untyped_storage())
    _marks[storage] = Mark(storage)


def void_marks() -> None:
    """Whatever rests on a mark so far has to read the tensor."""
    _marks.update({storage: Mark(storage) for storage in [*_marks]})


@functools.cache
def _guard_resizes() -> None:
    """In torch 2.13, every write to a storage fails once it has been resized with the flag on."""

    def guarded(resize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(resize)
        def unmark_and_resize(self: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(RuntimeError):  # Some tensors have no storage.
                storage = self.untyped_storage() if isinstance(self, torch.Tensor) else self
                if storage in _marks:
                    storage.data_ptr()
            return resize(self, *args, **kwargs)

        return unmark_and_resize

    for kind, name in (torch.Tensor, "resize_"), (torch.Tensor, "resize_as_"), (torch.UntypedStorage, "resize_"):
        setattr(kind, name, guarded(getattr(kind, name)))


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
