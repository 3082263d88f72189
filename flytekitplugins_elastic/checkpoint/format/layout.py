"""How one part of a checkpoint lies in a memory file: a preamble, the tensors' bytes, then a JSON header."""

from __future__ import annotations

import io
import json
import math
import mmap
import os
import struct
import weakref
from typing import Any, Protocol

import torch

from ...system import cuda
from ...system.memory import OwnOffset, map_file, memory_at, memory_file, populate, read_into
from .builder import Builder
from .leaves import dtype_named

_PREAMBLE = struct.Struct("<QQ")
"""The header's offset and length."""
_ALIGNMENT = 64

_Entry = tuple[torch.dtype, tuple[int, ...], int]
"""A tensor's dtype, shape and offset. Tied tensors have the same offset."""


class Value(Protocol):
    @property
    def skeleton(self) -> Any: ...

    @property
    def tensors(self) -> list[torch.Tensor]: ...


class Layout:
    """Where each tensor goes. It is kept from save to save, since working it out costs more than a small copy."""

    def __init__(self, signature: tuple[Any, ...]) -> None:
        self.signature = signature
        dtypes, shapes, twins = signature
        self.own = [index for index in range(len(dtypes)) if index not in twins]
        sizes = {index: shapes[index].numel() * dtypes[index].itemsize for index in self.own}
        offsets, self.end = {}, _ALIGNMENT
        self.gaps: list[tuple[int, int]] = []
        # Small tensors, such as batch norm's, may differ between nodes. Side by side, they are in one stored piece.
        for index in sorted(sizes, key=sizes.__getitem__):
            offsets[index] = self.end
            self.end += (sizes[index] // _ALIGNMENT + 1) * _ALIGNMENT
            self.gaps.append((offsets[index] + sizes[index], self.end))
        self.entries: list[_Entry] = [
            (dtype, tuple(shapes[index]), offsets[twins.get(index, index)]) for index, dtype in enumerate(dtypes)
        ]
        self.table = json.dumps([(str(dtype), shape, offset) for dtype, shape, offset in self.entries])

    @classmethod
    def of(cls, tensors: list[torch.Tensor], last: Layout | None) -> Layout:
        signature = [tensor.dtype for tensor in tensors], [tensor.shape for tensor in tensors], _find_twins(tensors)
        return last if last and last.signature == signature else cls(signature)


class Packed:
    """A value that is ready to be copied."""

    def __init__(self, flat: Value, last: Layout | None = None) -> None:
        self.tensors = flat.tensors
        self.layout = Layout.of(flat.tensors, last)
        self.header = f"[{json.dumps(flat.skeleton, check_circular=False)},{self.layout.table}]".encode()
        self.size = self.layout.end + len(self.header)


class Target:
    """A memory file that is written again and again. It serves every value whose tensors fit in its `capacity`."""

    def __init__(self, fd: int, may_pin: bool = True) -> None:
        self.capacity = os.fstat(fd).st_size
        self._file, self._memory = OwnOffset(os.dup(fd), owns_fd=True), map_file(fd, self.capacity)
        self._layout: Layout | None = None
        self._views: list[torch.Tensor] = []
        self._may_pin = may_pin

    def write_tensors(self, packed: Packed) -> None:
        layout, sources = packed.layout, packed.tensors
        if len(layout.own) < len(sources):
            sources = [sources[index] for index in layout.own]
        gpus = [*dict.fromkeys(each.device for each in sources if each.is_cuda)] if cuda.is_initialized() else []
        if gpus and self._may_pin:
            self._pin(gpus[0])
        with torch.inference_mode():
            if layout is not self._layout:
                self._layout, self._views = layout, [_view(self._memory, layout.entries[i]) for i in layout.own]
                for start, end in layout.gaps:  # So that equal states have equal bytes, whatever was here before.
                    self._memory[start:end] = bytes(end - start)
            for view, source in zip(self._views, sources, strict=True):
                try:
                    view.copy_(source, bool(gpus) and source.is_cuda)
                except (NotImplementedError, RuntimeError):
                    _as_bits(view).copy_(_as_bits(source))
        cuda.wait_for_copies(gpus)
        _PREAMBLE.pack_into(self._memory, 0, layout.end, len(packed.header))

    def write(self, packed: Packed) -> None:
        """The header goes past the mapping, so one that grows with a log needs no new mapping and no new pin."""
        self.write_tensors(packed)
        with io.BufferedWriter(OwnOffset(self._file.fd)) as file:
            file.seek(packed.layout.end)
            file.write(packed.header)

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
        return self._memory[: packed.layout.end] + packed.header


class BlankValue:
    """New tensors for the value that a header describes. Making them is most of the cost, and needs no data yet."""

    def __init__(self, header: str) -> None:
        self.header = header
        self._skeleton, table = json.loads(header)
        entries = _entries_of(table)
        blanks = {entry: torch.empty(entry[1], dtype=entry[0], device="cpu") for entry in dict.fromkeys(entries)}
        self._tensors = [blanks[entry] for entry in entries]
        spans = {offset: (blank.data_ptr(), blank.nbytes) for (_, _, offset), blank in blanks.items()}
        populate(spans.values())
        self._targets = {offset: memory_at(*span) for offset, span in spans.items()}

    def fill(self, fd: int, name: str = "state") -> Any:
        """Reads the file, which costs less than mapping it."""
        for offset, target in self._targets.items():
            read_into(fd, offset, target)
        return Builder(self._tensors).build(self._skeleton, (name,))


def read_copy(fd: int, expected: BlankValue | None = None, name: str = "state") -> Any:
    header = read_header(fd)
    return (expected if expected and expected.header == header else BlankValue(header)).fill(fd, name)


def read_views(fd: int) -> tuple[Any, list[torch.Tensor]]:
    """The skeleton and its tensors, which are views of the file, good only while it is held."""
    skeleton, table = json.loads(read_header(fd))
    memory, entries = map_file(fd, read_preamble(fd)[0]), _entries_of(table)
    views = {entry: _view(memory, entry) for entry in entries}
    return skeleton, [views[entry] for entry in entries]


def read_outline(fd: int) -> Any:
    """A shard with each tensor replaced by its shape."""
    skeleton, table = json.loads(read_header(fd))
    return Builder([shape for _, shape, _ in table]).build(skeleton, ("shard",))


def read_header(fd: int) -> str:
    offset, length = read_preamble(fd)
    header = bytearray(length)
    read_into(fd, offset, memoryview(header))
    return header.decode()


def read_preamble(fd: int) -> tuple[int, ...]:
    return _PREAMBLE.unpack(os.pread(fd, _PREAMBLE.size, 0))


def _entries_of(table: list[Any]) -> list[_Entry]:
    dtypes = {name: dtype_named(name) for name in {row[0] for row in table}}
    return [(dtypes[name], tuple(shape), offset) for name, shape, offset in table]


def _view(memory: mmap.mmap, entry: _Entry) -> torch.Tensor:
    dtype, shape, offset = entry
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """For the dtypes that torch can hold but not copy."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])


def _find_twins(tensors: list[torch.Tensor]) -> dict[int, int]:
    """Maps each tensor that is tied to an earlier one to that one."""
    addresses = [tensor.data_ptr() for tensor in tensors]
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
