"""On the first node: checks that every rank saves the same state as rank 0, since a node keeps only one."""

from __future__ import annotations

import asyncio

from ...log import logger
from ..format.messages import Compare, Fingerprint, Verdict
from .node import NodeCheckpoints, RoundState
from .peer_messages import Discard
from .peers import SHORT_TIMEOUT, Team

PATIENCE = 5.0
"""How long a rank waits for rank 0's save. After that it goes on unchecked."""
IDLE_RANKS_AFTER = 10.0
_REMEMBERED = 16


class Comparer:
    def __init__(self, node: NodeCheckpoints, current: RoundState) -> None:
        self._node, self._round = node, current
        self._of_rank_zero: dict[int, Compare] = {}
        self._savers: set[int] = set()
        self._has_warned_of_idle_ranks = self._has_warned_of_values = False

    async def compare(self, request: Compare) -> Verdict:
        known = self._of_rank_zero
        self._savers.add(request.rank)
        if request.rank == 0:
            self._remember(request)
            return Verdict("accepted")
        await self._node.changes.until(lambda: max(known, default=0) >= request.count, PATIENCE)
        first = known.get(request.count)
        if first is None or first.step.version != request.step.version or first.digest == request.digest:
            return Verdict("accepted" if known or request.count < 4 else "rank 0 does not save")
        if request.fingerprint is None or first.fingerprint is None:
            return Verdict("differs")
        if why := _mismatch(first, request, first.fingerprint, request.fingerprint):
            with Team(self._round.peers, SHORT_TIMEOUT) as team:
                await team.ask_the_living(Discard(first.step))
            return Verdict("refused", why)
        if not self._has_warned_of_values:
            self._has_warned_of_values = True
            keys = [key for key, value in first.fingerprint.items() if request.fingerprint[key] != value]
            logger.warning(
                "%s differs between rank 0 and rank %d, and load() gives all ranks one rank's: save it in per_rank",
                *(keys[0] + (f" (and {len(keys) - 1} more)" if keys[1:] else ""), request.rank),
            )
        return Verdict("accepted")

    def warn_of_idle_ranks(self, least_saves: int = 1) -> None:
        last = self._of_rank_zero.get(max(self._of_rank_zero, default=0))
        if not last or last.count < least_saves or not last.step.has_ranked_parts or self._has_warned_of_idle_ranks:
            return
        if idle := sorted(set(range(last.step.world_size)) - self._savers):
            self._has_warned_of_idle_ranks = True
            logger.warning(
                "rank 0 saves and rank %d%s does not. A step with per_rank or DTensors needs every rank's part, so "
                "none is complete and none is uploaded: call checkpoint.save on every rank",
                *(idle[0], f" (with {len(idle) - 1} more)" if idle[1:] else ""),
            )

    def _remember(self, request: Compare) -> None:
        known = self._of_rank_zero
        if not known:
            self._round.start("idle ranks", self._look_for_idle_ranks)
        known[request.count] = request
        if len(known) > _REMEMBERED:
            del known[min(known)]
        self._node.changes.announce()

    async def _look_for_idle_ranks(self) -> None:
        await asyncio.sleep(IDLE_RANKS_AFTER)
        self.warn_of_idle_ranks()


def _mismatch(first: Compare, other: Compare, ours: Fingerprint, theirs: Fingerprint) -> str:
    advice = "`state` must be the same on every rank: save what differs, such as a pipeline stage, in per_rank."
    if ("rank" in first.step.kinds) != ("rank" in other.step.kinds):
        return f"Only one of rank 0 and rank {other.rank} passes per_rank: pass it on every rank, or on none."
    for key in (*ours, *theirs):
        if key not in ours or key not in theirs:
            saver, idler = (0, other.rank) if key in ours else (other.rank, 0)
            return f"Rank {saver} saves {key}, and rank {idler} does not. {advice}"
        if ours[key][0] != theirs[key][0]:
            return f"{key} has {ours[key][0]} on rank 0, and {theirs[key][0]} on rank {other.rank}. {advice}"
    if first.step.kinds != other.step.kinds or (list(ours) != list(theirs) and "shard" in first.step.kinds):
        return f"Rank 0 and rank {other.rank} save their DTensors in different places or orders. {advice}"
    return ""
