"""Which node owns, keeps, uploads and downloads which part. All of it is pure, so every node works out the same."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ...format.messages import Key, Step


@dataclass(frozen=True)
class Placement:
    workers: tuple[int, ...]
    """Of each node of a round."""

    @property
    def world_size(self) -> int:
        return sum(self.workers)

    def ranks_of(self, node: int) -> range:
        return range(first := sum(self.workers[:node]), first + self.workers[node])

    def owner_of(self, key: Key) -> int | None:
        if key.kind == "state" or key.step.world_size != self.world_size:
            return None
        return next(node for node in range(len(self.workers)) if key.rank in self.ranks_of(node))

    def own_parts(self, node: int, step: Step) -> list[Key]:
        """What the node's workers write, and read back. A step of another world size has no owners."""
        ranks = self.ranks_of(node) if step.world_size == self.world_size else range(0)
        return [*step.ranked_parts(ranks), Key(step, "state")]

    def successors(self, node: int) -> list[int]:
        """The first keeps a copy of what only this node has. The others stand in for one that is leaving."""
        return [(node + distance) % len(self.workers) for distance in range(1, len(self.workers))]

    def kept_ranks(self, node: int) -> set[int]:
        return {*self.ranks_of(node), *self.ranks_of((node - 1) % len(self.workers))}

    def downloads(self, node: int, step: Step) -> list[Key]:
        """Each shard is read by one node. After a change of size, that is the node whose ranks need most of it."""
        if step.world_size == self.world_size:
            return self.own_parts(node, step)
        ranks = self.ranks_of(node)
        block = range(*(edge * step.world_size // self.world_size for edge in (ranks.start, ranks.stop)))
        return [key for key in step.ranked_parts(block) if key.kind != "rank"] + [Key(step, "state")]


class Census:
    """Which nodes hold which parts."""

    def __init__(self, placement: Placement, parts: Mapping[int, Iterable[Key]]) -> None:
        self._placement = placement
        self._holders: dict[Key, list[int]] = defaultdict(list)
        for node, keys in sorted(parts.items()):
            for key in set(keys):
                self._holders[key].append(node)
        self.steps = sorted({key.step for key in self._holders}, key=lambda step: step.version, reverse=True)

    def holders_of(self, key: Key) -> list[int]:
        return self._holders.get(key, [])

    def is_complete(self, step: Step, copies: Literal[1, 2] = 1, need_per_rank: bool = True) -> bool:
        # At another world size, no rank could use its `per_rank`.
        need_per_rank &= step.world_size == self._placement.world_size
        return all(len(self.holders_of(key)) >= copies for key in step.parts() if key.kind != "rank" or need_per_rank)

    def newest_complete(self, copies: Literal[1, 2] = 1, need_per_rank: bool = True) -> Step | None:
        return next((step for step in self.steps if self.is_complete(step, copies, need_per_rank)), None)

    def newest_whole(self, copies: Literal[1, 2] = 1) -> Step | None:
        """With its `per_rank` at any world size, since the job may be back at the old one before it saves again."""
        return next((s for s in self.steps if all(len(self.holders_of(key)) >= copies for key in s.parts())), None)

    def step_to_resume(self) -> Step | None:
        return self.newest_whole() or self.newest_complete()

    def lost_with(self, leaving: Collection[int], step: Step) -> list[Key]:
        return [key for key in step.parts() if (nodes := self.holders_of(key)) and set(nodes) <= set(leaving)]

    def relied_on(self, step: Step, node: int) -> list[Key]:
        """The parts of a resumed step that a node must still have, for `second_copies` to give each two holders."""
        placement = self._placement
        if step.world_size == placement.world_size:
            return list(filter(self.holders_of, placement.own_parts(node, step)))
        return [key for key in step.parts() if key.kind == "state" or node in self.holders_of(key)]

    def second_copies(self, step: Step, node: int) -> dict[int, list[Key]]:
        """What a node sends to which other, so that two have each ranked part of a resumed step that is not lost."""
        placement, sent = self._placement, defaultdict(list)
        if step.world_size == placement.world_size:
            own = step.ranked_parts(placement.ranks_of(node))
            return {placement.successors(node)[0]: list(filter(self.holders_of, own))}
        keys = step.ranked_parts(range(step.world_size))
        loads = Counter((key.kind, holder) for key in keys for holder in self.holders_of(key))
        for key in keys:
            if len(holders := self.holders_of(key)) == 1:
                target = min(placement.successors(holders[0]), key=lambda other: loads[key.kind, other])
                loads[key.kind, target] += 1
                if holders == [node]:
                    sent[target].append(key)
        return dict(sent)

    def uploaders(self, step: Step) -> dict[Key, int]:
        """`per_rank` is left out if part of it is lost, as it may be after a change of size."""
        has_per_rank = all(map(self.holders_of, step.parts()))
        return {key: self._uploader_of(key) for key in step.parts() if key.kind != "rank" or has_per_rank}

    def _uploader_of(self, key: Key) -> int:
        owner, holders = self._placement.owner_of(key), self.holders_of(key)
        return owner if owner is not None and owner in holders else holders[key.rank % len(holders)]
