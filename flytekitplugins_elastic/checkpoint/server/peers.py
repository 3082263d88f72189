"""A round's nodes and what each holds. Every node has the same peers, and so picks the same step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..format.messages import Inventory, Key, Resume, Step
from .link import Link

PEER_TIMEOUT = 30.0
"""For each read or write. A lost peer ends the round long before."""


@dataclass(frozen=True)
class Peer:
    host: str
    workers: int
    inventory: Inventory

    async def connect(self, timeout: float = PEER_TIMEOUT) -> Link:
        return await Link.open(self.host, self.inventory.port, self.inventory.token, timeout)


@dataclass(frozen=True)
class Peers:
    round: int
    own: int
    nodes: Sequence[Peer]

    @property
    def own_ranks(self) -> range:
        first = sum(node.workers for node in self.nodes[: self.own])
        return range(first, first + self.nodes[self.own].workers)

    @property
    def world_size(self) -> int:
        return sum(node.workers for node in self.nodes)

    @property
    def others(self) -> list[Peer]:
        return [node for index, node in enumerate(self.nodes) if index != self.own]

    @property
    def neighbour(self) -> Peer | None:
        """The node that keeps a copy of what only this one has."""
        return self.nodes[(self.own + 1) % len(self.nodes)] if len(self.nodes) > 1 else None

    def holders_of(self, key: Key) -> list[Peer]:
        """In another order on each node, so that newcomers do not all ask the same one."""
        holders = [self.nodes[index] for index in self._holders.get(key, ()) if index != self.own]
        turn = self.own % len(holders) if holders else 0
        return holders[turn:] + holders[:turn]

    @property
    def has_parts(self) -> bool:
        return bool(self._holders)

    def newest_complete(self, need_per_rank: bool = True) -> Resume | None:
        steps: set[Step] = {key.step for key in self._holders}
        for step in sorted(steps, key=lambda step: step.version, reverse=True):
            # At another world size, no rank could use its `per_rank`.
            with_per_rank = need_per_rank and step.world_size == self.world_size
            if all(key in self._holders for key in step.parts() if key.kind != "rank" or with_per_rank):
                return Resume(step, has_per_rank=with_per_rank)
        return None

    @cached_property
    def _holders(self) -> dict[Key, list[int]]:
        holders = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for holding in node.inventory.holdings:
                for kind, ranks in holding.ranks.items():
                    for rank in ranks:
                        holders[Key(holding.step, kind, rank)].append(index)
        return dict(holders)
