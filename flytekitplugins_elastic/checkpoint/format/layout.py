"""How one part of a checkpoint lies in a memory file: a preamble, the tensors' bytes, then a JSON header.

Tensors that do not change lie in a second file, the frozen one, which the header names.
"""

from __future__ import annotations

import io
import json
import math
import os
import struct
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import xxhash

from ...system import cuda
from ...system.memory import (
    OwnOffset,
    is_same_memory,
    map_file,
    map_lazily,
    memory_at,
    memory_file,
    populate,
    read_into,
    use_huge_pages,
)
from .builder import Builder
from .cow import address_of
from .leaves import dtype_named
from .messages import ByteSpan, CheckpointError

_PREAMBLE = struct.Struct("<QQ")
"""The header's offset and length."""
_ALIGNMENT = 64

_Entry = tuple[torch.dtype, tuple[int, ...], int, bool]
"""A tensor's dtype, shape and offset, and whether that is in the frozen file. Tied tensors have the same entry."""


class Value(Protocol):
    @property
    def skeleton(self) -> Any: ...

    @property
    def tensors(self) -> list[torch.Tensor]: ...


class Layout:
    """Where each tensor goes. It is kept from save to save, since working it out costs more than a small copy."""

    def __init__(self, signature: tuple[Any, ...]) -> None:
        self.signature = signature
        dtypes, shapes, twins, frozen = signature
        self.own = [index for index in range(len(dtypes)) if index not in twins and index not in frozen]
        sizes = {index: shapes[index].numel() * dtypes[index].itemsize for index in self.own}
        offsets, self.end = dict(frozen), _ALIGNMENT
        self.gaps: list[tuple[int, int]] = []
        # Small tensors, such as batch norm's, may differ between nodes. Side by side, they are in one stored piece.
        for index in sorted(sizes, key=sizes.__getitem__):
            offsets[index] = self.end
            self.end += (sizes[index] // _ALIGNMENT + 1) * _ALIGNMENT
            self.gaps.append((offsets[index] + sizes[index], self.end))
        firsts = [index if index in frozen else twins.get(index, index) for index in range(len(dtypes))]
        self.entries: list[_Entry] = [(dtypes[i], tuple(shapes[i]), offsets[i], i in frozen) for i in firsts]
        self.table = json.dumps([(str(entry[0]), *entry[1 : 3 + entry[3]]) for entry in self.entries])

    @classmethod
    def of(cls, tensors: list[torch.Tensor], last: Layout | None, frozen: Mapping[int, int]) -> Layout:
        signature = [each.dtype for each in tensors], [each.shape for each in tensors], _find_twins(tensors), frozen
        return last if last and last.signature == signature else cls(signature)


class Packed:
    """A value that is ready to be copied. `offsets` has, by index, where `frozen` holds some of its tensors."""

    def __init__(
        self,
        flat: Value,
        last: Layout | None = None,
        frozen: FrozenFile | None = None,
        offsets: Mapping[int, int] | None = None,
    ) -> None:
        self.tensors, self.frozen = flat.tensors, frozen
        self.layout = Layout.of(flat.tensors, last, offsets or {})
        name = f',"{frozen.name}"' if frozen else ""
        self.header = f"[{json.dumps(flat.skeleton, check_circular=False)},{self.layout.table}{name}]".encode()
        self.size = self.layout.end + len(self.header)


class Target:
    """A memory file that is written again and again. It serves every value whose tensors fit in its `capacity`."""

    def __init__(self, fd: int, may_pin: bool = True) -> None:
        self.capacity = os.fstat(fd).st_size
        self._file, self._memory = OwnOffset(os.dup(fd), owns_fd=True), map_file(fd, self.capacity)
        self._layout: Layout | None = None
        self._views: list[torch.Tensor] = []
        self._may_pin = may_pin

    def write_tensors(self, packed: Packed, later: Container[int] = ()) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Gives the copies that are yet to be made, of the tensors whose indices are in `later`."""
        layout, sources, left = packed.layout, [packed.tensors[index] for index in packed.layout.own], []
        gpus = [*dict.fromkeys(each.device for each in sources if each.is_cuda)] if cuda.is_initialized() else []
        if gpus and self._may_pin:
            self._pin(gpus[0])
        with torch.inference_mode():
            if layout is not self._layout:
                self._layout, self._views = layout, [_view(self._memory, layout.entries[i]) for i in layout.own]
                for start, end in layout.gaps:  # So that equal states have equal bytes, whatever was here before.
                    self._memory[start:end] = bytes(end - start)
            for index, view, source in zip(layout.own, self._views, sources, strict=True):
                if index in later:
                    left.append((view, source.detach()))
                    continue
                try:
                    view.copy_(source, bool(gpus) and source.is_cuda)
                except (NotImplementedError, RuntimeError):
                    _as_bits(view).copy_(_as_bits(source))
        cuda.wait_for_copies(gpus)
        _PREAMBLE.pack_into(self._memory, 0, layout.end, len(packed.header))
        return left

    def write(self, packed: Packed, later: Container[int] = ()) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The header goes past the mapping, so one that grows with a log needs no new mapping and no new pin."""
        with io.BufferedWriter(OwnOffset(self._file.fd)) as file:
            file.seek(packed.layout.end)
            file.write(packed.header)
        return self.write_tensors(packed, later)

    def _pin(self, gpu: torch.device) -> None:
        self._may_pin = False
        whole = torch.frombuffer(self._memory, dtype=torch.uint8)
        weakref.finalize(self, cuda.pin(whole, gpu)).atexit = False


class Scratch(Target):
    """A target in this process's own memory, for values that are too small to be worth pinning."""

    def __init__(self, capacity: int) -> None:
        with open(memory_file("scratch"), "rb+") as file:
            file.truncate(capacity)
            super().__init__(file.fileno(), may_pin=False)

    def to_bytes(self, packed: Packed) -> bytes:
        self.write_tensors(packed)
        return b"".join([self._memory[: packed.layout.end], packed.header])


class FrozenFile:
    """It is never written again. Its name is a digest of its bytes, and so the same on every node that has those."""

    def __init__(self, name: str, fd: int) -> None:
        self.name, self.fd, self.size = name, os.dup(fd), os.fstat(fd).st_size
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.memory = map_lazily(fd, self.size)
        self._start = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()

    @classmethod
    def of(cls, tensors: list[torch.Tensor]) -> tuple[FrozenFile, list[int]]:
        """Also gives each tensor's offset."""
        packed = Packed(_Tensors(None, tensors))
        with open(memory_file("frozen"), "rb+") as file:
            file.truncate(packed.size)
            use_huge_pages(file.fileno(), 0, packed.size)
            Target(file.fileno(), may_pin=False).write(packed)
            name = xxhash.xxh3_128_hexdigest(map_file(file.fileno(), packed.size))
            return cls(name, file.fileno()), [offset for _, _, offset, _ in packed.layout.entries]

    def offset_of(self, view: torch.Tensor) -> int | None:
        return offset if 0 <= (offset := view.data_ptr() - self._start) < self.size else None

    def equals(self, offset: int, tensor: torch.Tensor) -> bool:
        """Bit for bit."""
        dense = tensor.cpu().contiguous()
        return is_same_memory(address_of(dense), self._start + offset, dense.nbytes)


@dataclass(frozen=True)
class _Tensors:
    skeleton: Any
    tensors: list[torch.Tensor]


def read_copy(
    fd: int,
    name: str = "state",
    frozen: FrozenFile | None = None,
    await_span: Callable[[ByteSpan], None] = lambda _: None,
) -> Any:
    """Reads the files, which costs less than mapping them. The new tensors cost most, and need no bytes yet."""
    skeleton, table, *_ = json.loads(read_header(fd))
    entries = _entries_of(table)
    copies = {entry: torch.empty(entry[1], dtype=entry[0], device="cpu") for entry in dict.fromkeys(entries)}
    populate((copy.data_ptr(), copy.nbytes) for copy in copies.values())
    for entry, copy in copies.items():
        await_span(span := _span_of(entry))
        read_into(_given(frozen).fd if span.file else fd, span.offset, memory_at(copy.data_ptr(), span.size))
    return Builder([copies[entry] for entry in entries]).build(skeleton, (name,))


class Views(Sequence[torch.Tensor]):
    """A part's tensors, as views of its files that are good only while those are held. Each is made when it is used."""

    def __init__(self, fd: int, frozen: FrozenFile | None = None, is_whole: bool = True) -> None:
        self.skeleton, table, *_ = json.loads(read_header(fd))
        self.entries, self._frozen = _entries_of(table), frozen
        # Mapping all of a file at once would allocate its holes.
        self._memory = (map_file if is_whole else map_lazily)(fd, read_preamble(fd)[0])
        self._start = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        self._made: dict[_Entry, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        """Tied tensors have one view."""
        if (entry := self.entries[index]) not in self._made:
            self._made[entry] = _view(_given(self._frozen).memory if entry[3] else self._memory, entry)
        return self._made[entry]

    def span_at(self, index: int) -> ByteSpan:
        return _span_of(self.entries[index])

    def span_of(self, region: torch.Tensor) -> ByteSpan:
        """From the first to the last byte of a slice of one of these."""
        size = (
            1 + sum((n - 1) * step for n, step in zip(region.shape, region.stride(), strict=True))
        ) * region.itemsize
        offset = self._frozen.offset_of(region) if self._frozen else None
        return ByteSpan(0, region.data_ptr() - self._start, size) if offset is None else ByteSpan(1, offset, size)


def read_outline(fd: int) -> Any:
    """A shard with each tensor replaced by its shape."""
    skeleton, table, *_ = json.loads(read_header(fd))
    return Builder([shape for _, shape, *_ in table]).build(skeleton, ("shard",))


def read_header(fd: int) -> str:
    offset, length = read_preamble(fd)
    header = bytearray(length)
    read_into(fd, offset, memoryview(header))
    return header.decode()


def read_preamble(fd: int) -> tuple[int, ...]:
    return _PREAMBLE.unpack(os.pread(fd, _PREAMBLE.size, 0))


def _entries_of(table: list[Any]) -> list[_Entry]:
    dtypes = {name: dtype_named(name) for name in {row[0] for row in table}}
    return [(dtypes[name], tuple(shape), offset, any(is_frozen)) for name, shape, offset, *is_frozen in table]


def _span_of(entry: _Entry) -> ByteSpan:
    dtype, shape, offset, is_frozen = entry
    return ByteSpan(int(is_frozen), offset, math.prod(shape) * dtype.itemsize)


def _given(frozen: FrozenFile | None) -> FrozenFile:
    if frozen is None:
        raise CheckpointError("A part of the checkpoint has come without its frozen tensors.")
    return frozen


def _view(memory: memoryview, entry: _Entry) -> torch.Tensor:
    dtype, shape, offset, _ = entry
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """For the dtypes that torch can hold but not copy."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])


def _find_twins(tensors: list[torch.Tensor]) -> dict[int, int]:
    """Maps each tensor that is tied to an earlier one to that one."""
    addresses = [*map(address_of, tensors)]
    if len(set(addresses)) == len(addresses):
        return {}
    first: dict[int, int] = {}
    return {
        index: earlier
        for index, address in enumerate(addresses)
        if address
        and (earlier := first.setdefault(address, index)) != index
        and _is_same(tensors[earlier], tensors[index])
    }


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return len({(t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()) for t in (a, b)}) == 1
