"""Files that rank 0 writes and a run needs later. They are part of each save, so every node has them."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash

from ..checkpoint.client.frozen import WORTH_A_FILE
from ..checkpoint.format.cow import address_of
from ..system.memory import memory_at
from . import ranks

_NOTES = "notes"
_LEAST_ROOM, _MOST_SPARE_ROOM = 4096, 16 << 20


class KeptFiles:
    """Each node's first worker holds the contents, and every worker knows the names. Only rank 0 changes them."""

    def __init__(self, sizes: dict[str, int], load: Callable[[], dict[str, torch.Tensor]]) -> None:
        self.sizes = sizes
        self.contents = load() if sizes and ranks.is_first_on_node() else {}
        self.notes: dict[str, Any] = msgspec.msgpack.decode(self.read(_NOTES) or b"\x80")
        """What else only rank 0 knows, such as a tracker's run."""
        self.notes.setdefault("run", uuid.uuid4().hex[:12])
        self._changed_from: dict[str, int] = {}
        self._shared = set(sizes)
        self._stamps: dict[str, Any] = {}

    def read(self, name: str) -> bytes:
        return self._view(name).tobytes()

    def put(self, name: str, data: bytes | np.ndarray) -> None:
        old, new = self._view(name), np.frombuffer(data, np.uint8)
        start = len(old) if _is_same(old, new[: len(old)]) else 0
        if start < len(new) or len(new) != self.sizes.get(name):
            self._write(name, start, new[start:])

    def append(self, name: str, data: bytes) -> None:
        self._write(name, self.sizes.get(name, 0), np.frombuffer(data, np.uint8))

    def follow(self, folder: str, files: Mapping[str, Any], read: Callable[[str], bytes | np.ndarray]) -> None:
        """Makes these the kept files in `folder`. Each comes with a stamp that changes when it does."""
        for name in self.names_in(folder) - files.keys():
            del self.sizes[f"{folder}/{name}"], self.contents[f"{folder}/{name}"]
        for name, stamp in files.items():
            if (key := f"{folder}/{name}") not in self.sizes or self._stamps.get(key) != stamp:
                self.put(key, read(name))
                self._stamps[key] = stamp

    def follow_on_disk(self, folder: str, root: str, names: list[str]) -> None:
        """A file that has gone from the disk stays as it was kept."""
        stamps = {name: _stamp(Path(root, name)) for name in names}
        for name in [name for name, stamp in stamps.items() if stamp is None]:
            if f"{folder}/{name}" in self.sizes:
                self._stamps[f"{folder}/{name}"] = None
            else:
                del stamps[name]
        self.follow(folder, stamps, lambda name: _mapped(Path(root, name)))

    def put_back(self, folder: str, root: str) -> None:
        """On this node's disk, where that has something else."""
        for name in self.names_in(folder) if ranks.is_first_on_node() else ():
            path, data = Path(root, name), self._view(f"{folder}/{name}")
            stamp = _stamp(path)
            if not stamp or (stamp != self._stamps.get(f"{folder}/{name}") and not _is_same(_mapped(path), data)):
                path.parent.mkdir(parents=True, exist_ok=True)
                data.tofile(whole := path.with_name(f".{uuid.uuid4().hex}"))  # Nodes may share the folder.
                os.replace(whole, path)
            self._stamps[f"{folder}/{name}"] = _stamp(path)

    def names_in(self, folder: str) -> set[str]:
        names = {key.removeprefix(f"{folder}/") for key in self.sizes if key.startswith(f"{folder}/")}
        return {name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts}

    def news(self) -> bytes:
        """For `share`, if rank 0 has any."""
        if ranks.rank():
            return b""
        self.put(_NOTES, msgspec.msgpack.encode(self.notes))
        changes = {name: start for name, start in self._changed_from.items() if name in self.sizes}
        return msgspec.msgpack.encode((self.sizes, changes)) if changes or self._shared != self.sizes.keys() else b""

    def share(self, news: bytes, size: int) -> None:
        """A collective. `size` is that of rank 0's news."""
        if not size:
            return
        message = torch.frombuffer(bytearray(news or size), dtype=torch.uint8)
        ranks.broadcast(size, message)
        sizes, changes = msgspec.msgpack.decode(message.numpy().data)
        self.contents = {name: contents for name, contents in self.contents.items() if name in sizes}
        for name, start in changes.items() if os.environ.get("GROUP_WORLD_SIZE", "1") != "1" else ():
            place = self._room(name, start, sizes[name]) if ranks.is_first_on_node() else None
            ranks.broadcast(sizes[name] - start, place)
        self.sizes, self._shared, self._changed_from = sizes, set(sizes), {}

    def _view(self, name: str) -> np.ndarray:
        return _array(address_of(self.contents[name]), self.sizes[name]) if name in self.contents else _array(0, 0)

    def _write(self, name: str, start: int, data: np.ndarray) -> None:
        _array(self._room(name, start, start + len(data)).data_ptr(), len(data))[:] = data
        self.sizes[name] = start + len(data)
        self._changed_from[name] = min(start, self._changed_from.get(name, start))

    def _room(self, name: str, start: int, end: int) -> torch.Tensor:
        """With some to spare, since a state whose shapes change needs a new layout, and logs grow at every step."""
        old = self.contents.get(name)
        # A large file gets a new tensor, since one that has been written over is copied at every save from then on.
        if old is None or len(old) < end or (not start and end > WORTH_A_FILE):
            size = max(_LEAST_ROOM, end + min(end, _MOST_SPARE_ROOM))
            self.contents[name] = torch.zeros(size, dtype=torch.uint8, device="cpu")
            if old is not None:
                self.contents[name][:start] = old[:start]
        return self.contents[name][start:end]


class NewFiles:
    """Lists the files that a run adds to a folder, so that a resume can remove those that came after its step."""

    def __init__(self, folder: str, kept: KeptFiles) -> None:
        self._list = Path(folder, f".new-in-{kept.notes['run']}")

    def note(self, name: str, saved_step: int) -> None:
        self._list.parent.mkdir(parents=True, exist_ok=True)
        with self._list.open("ab") as file:
            file.write(msgspec.json.encode((saved_step, name)) + b"\n")

    def remove_since(self, step: int) -> None:
        for line in self._list.read_bytes().split(b"\n")[:-1] if self._list.exists() else ():
            saved_step, name = msgspec.json.decode(line)
            if saved_step >= step:
                (self._list.parent / name).unlink(missing_ok=True)

    def close(self) -> None:
        self._list.unlink(missing_ok=True)


def is_local(path: object) -> bool:
    return bool(path) and "://" not in str(path)


def _array(address: int, size: int) -> np.ndarray:
    """After `numpy()`, a tensor could never again be told to be unchanged, and would be copied at every save."""
    return np.frombuffer(memory_at(address, size) if size else bytearray(), np.uint8)


def _mapped(path: Path) -> np.ndarray:
    """A checkpoint may be too large for one more copy."""
    return np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    return len(one) == len(other) and xxhash.xxh3_128_digest(one.data) == xxhash.xxh3_128_digest(other.data)


def _stamp(path: Path) -> tuple[int, int] | None:
    status = path.stat() if path.is_file() else None
    return status and (status.st_size, status.st_mtime_ns)
