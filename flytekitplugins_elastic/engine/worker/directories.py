"""Brings the files that other nodes wrote into a directory to the same directory on rank 0's node.

It runs once on each node, as the round's epilogue, so a node that is lost meanwhile restarts the round.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ...system.log import logger
from ..cipher import Cipher, ForeignMessageError
from ..protocol.texts import list_names
from ..secret import STORE_KEY
from .leftovers import Leftovers, round_at
from .node_record import NodeRecord, RecordedRound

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


class _File(NamedTuple):
    serial: int
    """Of the round in which it was last written."""
    identity: list[int]


def merge_directories(directories: Sequence[str], store: SealedStore, record: NodeRecord) -> list[str]:
    """Gives the files that it has written or removed on this node."""
    node, nodes = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"])
    rounds = record.rounds()
    changed = _forget_earlier_rounds(record.taken)
    if node:
        (link := _StorePipe(store, node, 0)).send_json(rounds)
        for directory in map(Path, directories):
            _offer(directory, link, rounds)
        return changed
    links = [_StorePipe(store, 0, other) for other in range(1, nodes)]
    theirs = [RecordedRound(*row) for link in links for row in link.receive_json()]
    known = {each.serial: each for each in (*theirs, *rounds)}
    for directory in map(Path, directories):
        listings = [_list(directory, rounds), *(_receive_listing(directory, link) for link in links)]
        serials = [{name: file.serial for name, file in each.items()} for each in listings]
        Leftovers(serials, known).check(str(directory))
        changed += _gather(directory, listings, links, record.taken)
    if directories and any(each.has_lost_a_node for each in known.values()):
        logger.info(
            "a file that a lost node had only on its own disk is not in the output, unless it was written again"
        )
    return changed


def _list(directory: Path, rounds: Sequence[RecordedRound]) -> dict[str, _File]:
    skew = 0
    with contextlib.suppress(OSError):
        if len(rounds) > 1:  # A shared volume stamps files by its own clock.
            os.utime(directory)
            skew = directory.stat().st_ctime_ns - time.time_ns()
    paths = (Path(folder, name) for folder, _, names in os.walk(directory) for name in names if name != _DRAFT)
    return {  # By ctime, since a copy may keep its source's mtime.
        str(path.relative_to(directory)): _File(round_at(path.stat().st_ctime_ns - skew, rounds), _identity(path))
        for path in paths
        if path.is_file()
    }


def _offer(directory: Path, link: _StorePipe, rounds: Sequence[RecordedRound]) -> None:
    link.send_json(offered := _list(directory, rounds))
    wanted, to_compare = link.receive_json()
    if others := {*wanted, *to_compare} - offered.keys():
        raise ValueError(f"Another node asks for {min(others)!r}, which is not one of the files in {directory}.")
    link.send_json([_digest(directory / name) for name in to_compare])
    for name in wanted:
        link.send(_chunks(directory / name))


def _receive_listing(directory: Path, link: _StorePipe) -> dict[str, _File]:
    listing = {name: _File(*file) for name, file in link.receive_json().items()}
    for name in listing:
        if not Path(os.path.normpath(directory / name)).is_relative_to(directory):
            raise ValueError(f"Another node offers {name!r}, which is outside {directory}.")
    return listing


def _gather(
    directory: Path, listings: Sequence[Mapping[str, _File]], links: Sequence[_StorePipe], record: Path
) -> list[str]:
    """Of the files under one name, the latest round's is kept, and within a round the lowest rank's."""
    best: dict[str, _File] = {}
    for name, file in (each for listing in listings for each in listing.items()):
        if name not in best or file.serial > best[name].serial:
            best[name] = file
    taken: list[str] = []
    differing: set[str] = set()
    for link, listing in zip(links, listings[1:], strict=True):
        wanted, to_compare = [], []
        for name, file in listing.items():
            path, own = directory / name, listings[0].get(name)
            if file.serial < best[name].serial or (own and own.identity == file.identity):  # As on a shared disk.
                continue
            if path.is_dir() or any(parent.is_file() for parent in path.parents):
                differing.add(name)
            elif file is best[name]:
                wanted.append(name)
            elif file.identity[0] != best[name].identity[0]:
                differing.add(name)
            elif file.identity != best[name].identity:
                to_compare.append(name)
        link.send_json([wanted, to_compare])
        digests = zip(to_compare, link.receive_json(), strict=True)
        differing |= {name for name, digest in digests if _digest(directory / name) != digest}
        taken += [_take(directory, name, link, record) for name in wanted]
    (directory / _DRAFT).unlink(missing_ok=True)
    if differing:
        names = list_names(map(repr, sorted(differing)))
        logger.warning("nodes wrote different files as %s in %s: keeping the lowest rank's", names, directory)
    return taken


def _take(directory: Path, name: str, link: _StorePipe, record: Path) -> str:
    (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
    with open(directory / _DRAFT, "wb") as draft:
        draft.writelines(link.receive())
    with open(record, "a") as taken:
        print(json.dumps([str(path), _identity(directory / _DRAFT)]), file=taken)
    os.replace(directory / _DRAFT, path)
    return str(path)


def _forget_earlier_rounds(record: Path) -> list[str]:
    """What was brought here before a restart would now pass for this node's own work."""
    removed = []
    with contextlib.suppress(FileNotFoundError):
        for path, identity in map(json.loads, record.read_text().splitlines()):
            if os.path.isfile(path) and _identity(Path(path)) == identity:
                os.remove(path)
                removed.append(path)
        os.remove(record)
    return removed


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


class _StorePipe:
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
