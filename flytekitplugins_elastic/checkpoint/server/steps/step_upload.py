"""The upload of one step that all nodes hold. One node directs it, and each sends its own share."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from ....config import LONGEST_WAIT
from ....system.threads import is_set_within, together
from ...format import layout
from ...format.manifest import (
    FORMAT,
    FORMAT_WITH_FROZEN,
    NO_OUTLINE,
    Manifest,
    StoredPart,
    frozen_part,
    piece_count,
    piece_size,
)
from ...format.messages import Frozen, Key
from ..blob.pieces import IN_FLIGHT, hash_pieces
from ..memory.buffer import Buffer
from ..node import NodeCheckpoints
from ..peers.messages import ExpectUpload, Inspect, Inspection, Upload
from ..peers.team import Team
from .divergence import judge
from .holds import HeldStep

Piece = tuple[Key, int]


def inspect(key: Key, buffer: Buffer) -> Inspection:
    outline = msgspec.Raw(msgspec.json.encode(layout.read_outline(buffer.fd))) if key.kind == "shard" else NO_OUTLINE
    frozen = Frozen(buffer.frozen.name, buffer.frozen.size) if buffer.frozen else None
    return Inspection(buffer.scan(key.kind), outline, hash_pieces(buffer) if key.kind == "state" else [], frozen)


class StepUpload:
    def __init__(self, team: Team, held: HeldStep, folder: str, mib_per_second: float, hurry: asyncio.Event) -> None:
        self._team, self._step, self._folder, self._rate, self._hurry = team, held.step, folder, mib_per_second, hurry
        self._state, self._owners = Key(held.step, "state"), held.census.uploaders(held.step)
        sizes = {member: dict(own.sizes) for member, own in held.nodes.items()}
        self._sizes = {key: sizes[owner][key] for key, owner in self._owners.items()}
        self._replicas = [member for member in sizes if sizes[member].get(self._state) == self._sizes[self._state]]
        self._hashes: dict[Piece, str] = {}
        self._frozen: dict[str, StoredPart] = {}
        self._inspections: dict[Key, Inspection] = {}

    async def announce(self) -> None:
        def expectation(member: int) -> ExpectUpload:
            return ExpectUpload(self._step, [*self._owned_by(member), *[self._state] * (member in self._replicas)])

        await together(self._team.ask(member, expectation(member)) for member in self._team.members)

    async def run(self, node: NodeCheckpoints) -> Manifest:
        shares: dict[int, list[Piece]] = defaultdict(list)
        for key, owner in self._owners.items():
            for index in range(piece_count(self._sizes[key])):
                shares[self._replicas[index % len(self._replicas)] if key == self._state else owner].append(
                    (key, index)
                )
        await together(self._upload_and_inspect(member, shares[member]) for member in self._team.members)
        # Nodes may differ after all, and a mixture of their states would be nobody's.
        pieces = {(self._state, index): own for index, own in enumerate(self._inspections[self._state].hashes)}
        await self._upload(self._owners[self._state], [p for p, own in pieces.items() if self._hashes[p] != own])
        await together(self._store_frozen(node, member) for member in self._team.members)
        parts = {key.name: self._describe(key) for key in self._owners} | self._frozen
        health = await judge(node, (inspection.scan for inspection in self._inspections.values()))
        step, number = self._step, FORMAT_WITH_FROZEN if self._frozen else FORMAT
        return Manifest(
            number, step.version.step, step.world_size, health.nans, parts, health.diverged, health.finite, step.run
        )

    async def _store_frozen(self, node: NodeCheckpoints, member: int) -> None:
        """Each step's folder has all that it needs, so that it can be pruned or moved by itself."""
        assert node.catalog is not None
        last_folder, last_parts = node.catalog.last_published
        for key in self._owned_by(member):
            if (frozen := self._inspections[key].frozen) and (name := frozen_part(frozen.name)) not in self._frozen:
                part = self._frozen[name] = last_parts.get(name) or StoredPart(frozen.size, [])
                prefixes = f"{last_folder}/{name}", f"{self._folder}/{name}"
                if not (part.pieces and await node.pieces.copy(*prefixes, part)):
                    pieces = [(key, index) for index in range(piece_count(frozen.size))]
                    self._frozen[name] = StoredPart(frozen.size, await self._send(member, pieces, frozen))

    async def _upload_and_inspect(self, member: int, pieces: Sequence[Piece]) -> None:
        await self._upload(member, pieces)
        for key in self._owned_by(member):
            self._inspections[key] = await self._team.ask(member, Inspect(key), Inspection)

    async def _upload(self, member: int, pieces: Sequence[Piece]) -> None:
        self._hashes.update(zip(pieces, await self._send(member, pieces), strict=True))

    async def _send(self, member: int, pieces: Sequence[Piece], frozen: Frozen | None = None) -> list[str]:
        hashes = []
        for start in range(0, len(pieces), IN_FLIGHT):
            batch = list(pieces[start : start + IN_FLIGHT])
            size = sum(piece_size(frozen.size if frozen else self._sizes[key], index) for key, index in batch)
            due = time.monotonic() + size / 2**20 / self._rate
            hashes += await self._team.ask(member, Upload(self._folder, batch, frozen is not None), list[str])
            await is_set_within(self._hurry, min(due - time.monotonic(), LONGEST_WAIT))
        return hashes

    def _owned_by(self, member: int) -> list[Key]:
        return [key for key, owner in self._owners.items() if owner == member]

    def _describe(self, key: Key) -> StoredPart:
        size, found = self._sizes[key], self._inspections[key]
        hashes = [self._hashes[key, index] for index in range(piece_count(size))]
        return StoredPart(size, hashes, found.outline, found.frozen.name if found.frozen else None)
