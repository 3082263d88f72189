"""Brings the files that other nodes wrote into a directory to the same directory on rank 0's node.

It runs once on each node, as the round's epilogue, so a node that is lost meanwhile restarts the round.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import xxhash

from ...log import logger
from ..cipher import Cipher, ForeignMessageError
from ..secret import STORE_KEY

_CHUNK = 4 << 20
"""The store refuses values over 8 MiB."""
_DRAFT = ".flyte-elastic.part"


class SealedStore:
    """Our keys in the workers' store. Anyone can read and write that, so each value is sealed for its key."""

    def __init__(self, env: Mapping[str, str]) -> None:
        from torch.distributed import PrefixStore, TCPStore

        # Rank 0 may work on for long after the other nodes. Their wait ends with the round.
        store = TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), is_master=False)
        store.set_timeout(timedelta(days=20))
        self._store = PrefixStore("flyte-elastic/directories", store)
        self._cipher = Cipher(f"{env[STORE_KEY]} {env['MASTER_PORT']}")  # Each round has a port of its own.

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, self._cipher.seal(key, value))  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        try:
            return self._cipher.open(key, self._store.get(key))
        except ForeignMessageError:
            raise RuntimeError(
                f"Something outside the job has written {key!r} in the workers' store: keep others from its ports."
            ) from None

    def take(self, key: str) -> bytes:
        value = self.get(key)
        self._store.delete_key(key)
        return value


def merge_directories(directories: Sequence[str], store: SealedStore, record: str) -> None:
    node, nodes = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"])
    if node:
        link = _Link(store, node, 0)
        for directory in directories:
            _offer(Path(directory), link)
        return
    _forget_earlier_rounds(record)
    links = [_Link(store, 0, other) for other in range(1, nodes)]
    for directory in directories:
        if differing := sorted({name for link in links for name in _take(Path(directory), link, record)}):
            names = repr(differing[0]) + (f" and {len(differing) - 1} more" if differing[1:] else "")
            logger.warning("nodes wrote different files as %s in %s: keeping the lowest rank's", names, directory)


def _offer(directory: Path, link: _Link) -> None:
    files = (Path(folder, name) for folder, _, names in os.walk(directory) for name in names if name != _DRAFT)
    link.send_json(offered := {str(path.relative_to(directory)): _identity(path) for path in files if path.is_file()})
    wanted, to_compare = link.receive_json()
    if others := {*wanted, *to_compare} - offered.keys():
        raise ValueError(f"Another node asks for {min(others)!r}, which is not one of the files in {directory}.")
    link.send_json([_digest(directory / name) for name in to_compare])
    for name in wanted:
        link.send(_chunks(directory / name))


def _take(directory: Path, link: _Link, record: str) -> list[str]:
    """Gives the names under which the other node has something else."""
    wanted, to_compare, differing = [], [], []
    for name, identity in link.receive_json().items():
        path = Path(os.path.normpath(directory / name))
        if not path.is_relative_to(directory):
            raise ValueError(f"Another node offers {name!r}, which is outside {directory}.")
        if not os.path.lexists(path) and not any(parent.is_file() for parent in path.parents):
            wanted.append(name)
        elif not path.is_file() or _identity(path)[0] != identity[0]:
            differing.append(name)
        elif _identity(path) != identity:  # Otherwise it is the same file, on a shared disk.
            to_compare.append(name)
    link.send_json([wanted, to_compare])
    digests = zip(to_compare, link.receive_json(), strict=True)
    differing += [name for name, digest in digests if _digest(directory / name) != digest]
    for path in (directory / name for name in wanted):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(directory / _DRAFT, "wb") as draft:
            draft.writelines(link.receive())
        with open(record, "a") as taken:
            print(json.dumps([str(path), _identity(directory / _DRAFT)]), file=taken)
        os.replace(directory / _DRAFT, path)
    (directory / _DRAFT).unlink(missing_ok=True)
    return differing


def _forget_earlier_rounds(record: str) -> None:
    """What was brought here before a restart would now pass for this node's own, and win over the newer file."""
    with contextlib.suppress(FileNotFoundError):
        for path, identity in map(json.loads, Path(record).read_text().splitlines()):
            if os.path.isfile(path) and _identity(Path(path)) == identity:
                os.remove(path)
        os.remove(record)


def _identity(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_size, found.st_mtime_ns, found.st_ino]


def _chunks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _CHUNK), b"")


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    for chunk in _chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


class _Link:
    """Messages between two nodes, by way of the store, which holds two chunks of each direction at most."""

    def __init__(self, store: SealedStore, own: int, other: int) -> None:
        self._store, self._last = store, ""
        self._outgoing = (f"{own}>{other}/{number}" for number in count())
        self._incoming = (f"{other}>{own}/{number}" for number in count())

    def send(self, chunks: Iterable[bytes]) -> None:
        for chunk in chain(chunks, [b""]):
            self._store.set(key := next(self._outgoing), chunk)
            if self._last:
                self._store.take(f"{self._last}/taken")
            self._last = key

    def receive(self) -> Iterator[bytes]:
        while True:
            chunk = self._store.take(key := next(self._incoming))
            self._store.set(f"{key}/taken", b"")
            if not chunk:
                return
            yield chunk

    def send_json(self, value: Any) -> None:
        data = json.dumps(value).encode()
        self.send(data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))

    def receive_json(self) -> Any:
        return json.loads(b"".join(self.receive()))
