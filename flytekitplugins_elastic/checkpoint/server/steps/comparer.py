"""On the first node: refuses large tensors that differ between ranks, and finds out whether small values do."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

from ....system.log import logger
from ...format.messages import CheckpointError, Compare, Fingerprint, Verdict, Version
from ..memory.digests import Digest
from ..node import NodeCheckpoints, RoundState
from ..peers.messages import CompareDigests, Discard, RequireValues
from ..peers.team import RETRY_PAUSE, SHORT_TIMEOUT, Team

COMPARE_PATIENCE = 5.0
"""How long a rank waits for rank 0's save. After that it goes on unchecked."""
FIRST_PATIENCE = 2.0
"""How long rank 0's first save waits for the other ranks. After that it may be the only rank that saves."""
IDLE_RANKS_AFTER = 10.0
_REMEMBERED, _REMEMBERED_DIGESTS = 16, 4096


class Comparer:
    def __init__(self, node: NodeCheckpoints, current: RoundState) -> None:
        self._node, self._round = node, current
        self._of_rank_zero: dict[int, Compare] = {}
        self._digests: dict[Version, int] = {}
        self._savers: set[int] = set()
        self._compared = {0}
        self._differs_since: Version | None = None
        self._has_warned_of_idle_ranks = False

    async def compare(self, request: Compare) -> Verdict:
        self._savers.add(request.rank)
        if request.rank == 0:
            self._remember(request)
            if request.count == 1 and self._may_differ_unseen(request):
                size = request.step.world_size
                await self._node.changes.until(lambda: len(self._compared) == size, FIRST_PATIENCE)
            return self._accepted()
        if (verdict := await self._compare_with_rank_zero(request)).kind != "differs":
            self._compared.add(request.rank)
            self._node.changes.announce()
        return verdict

    async def compare_digests(self, digests: Iterable[Digest]) -> None:
        known = self._digests
        if versions := [version for version, digest in digests if known.setdefault(version, digest) != digest]:
            await self._require_values(min(versions), "a value in the state differs between ranks")
        while len(known) > _REMEMBERED_DIGESTS:
            del known[next(iter(known))]

    async def send_digests(self) -> None:
        """On every node. Whatever is lost here is compared when a step is uploaded or resumed from."""
        current = self._round
        while True:
            with contextlib.suppress(CheckpointError), Team(current.peers, SHORT_TIMEOUT) as team:
                while await self._node.changes.until(lambda: current.new_digests):
                    digests, current.new_digests = list(current.new_digests), set()
                    await (team.ask(0, CompareDigests(digests)) if current.peers.own else self.compare_digests(digests))
            await asyncio.sleep(RETRY_PAUSE)

    def warn_of_idle_ranks(self, least_saves: int = 1) -> None:
        last = self._of_rank_zero.get(max(self._of_rank_zero, default=0))
        if not last or last.count < least_saves or self._has_warned_of_idle_ranks:
            return
        idle = sorted(set(range(last.step.world_size)) - self._savers)
        if idle and (last.step.has_ranked_parts or self._differs_since):
            self._has_warned_of_idle_ranks = True
            logger.warning(
                "rank 0 saves and rank %d%s does not. A step with per_rank, DTensors or values that differ needs every "
                "rank's part, so none is complete and none is uploaded: call checkpoint.save on every rank",
                *(idle[0], f" (with {len(idle) - 1} more)" if idle[1:] else ""),
            )

    def _may_differ_unseen(self, first: Compare) -> bool:
        """If another rank died before its first save, rank 0's would pass for the whole step."""
        resume = self._round.opening.resume if self._round.opening else None
        return not first.step.has_ranked_parts and (resume is None or "values" in resume.step.kinds)

    async def _compare_with_rank_zero(self, request: Compare) -> Verdict:
        known = self._of_rank_zero
        await self._node.changes.until(lambda: max(known, default=0) >= request.count, COMPARE_PATIENCE)
        first = known.get(request.count)
        if first is None or first.step.version != request.step.version or first.digest == request.digest:
            return self._accepted() if known or request.count < 4 else Verdict("rank 0 does not save")
        if request.fingerprint is None or first.fingerprint is None:
            return Verdict("differs")
        if why := _mismatch(first, request, first.fingerprint, request.fingerprint):
            with Team(self._round.peers, SHORT_TIMEOUT) as team:
                await team.ask_the_living(Discard(first.step))
            return Verdict("refused", why)
        if keys := [key for key, value in first.fingerprint.items() if request.fingerprint[key] != value]:
            names = keys[0] + (f" (and {len(keys) - 1} more)" if keys[1:] else "")
            await self._require_values(first.step.version, f"{names} differs between rank 0 and rank {request.rank}")
        return self._accepted()

    async def _require_values(self, version: Version, why: str) -> None:
        async def tell_all() -> None:
            with Team(self._round.peers, SHORT_TIMEOUT) as team:
                await team.ask_the_living(RequireValues(since))

        if self._differs_since is None:
            logger.warning(
                "%s. Each rank will get its own back, but load() will fail if the world size changes. "
                "If a job of another size can do without it, save it in per_rank",
                why,
            )
        since = self._differs_since = min(version, self._differs_since or version)
        await self._round.once(("values", since), tell_all)

    def _accepted(self) -> Verdict:
        return Verdict("accepted", values_differ=self._differs_since is not None)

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
    advice = "All ranks need the same keys and shapes: save what differs, such as a pipeline stage, in per_rank."
    if ("rank" in first.step.kinds) != ("rank" in other.step.kinds):
        return f"Only one of rank 0 and rank {other.rank} passes per_rank: pass it on every rank, or on none."
    for key in (*ours, *theirs):
        if key not in ours or key not in theirs:
            saver, idler = (0, other.rank) if key in ours else (other.rank, 0)
            return f"Rank {saver} saves {key}, and rank {idler} does not. {advice}"
        if ours[key].shape != theirs[key].shape:
            return f"{key} has {ours[key].shape} on rank 0, and {theirs[key].shape} on rank {other.rank}. {advice}"
        if ours[key].digest != theirs[key].digest and (ours[key].is_shared or theirs[key].is_shared):
            return (
                f"{key} differs between rank 0 and rank {other.rank}, and a node keeps large tensors, modules and "
                "optimizers only once. Keep it the same on all ranks, as DistributedDataParallel does, or save it in "
                "per_rank."
            )
    if first.step.kinds != other.step.kinds or (list(ours) != list(theirs) and "shard" in first.step.kinds):
        return f"Rank 0 and rank {other.rank} save their DTensors in different places or orders. {advice}"
    return ""
