"""Keeps one step from being written over on all nodes at once, while training moves on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from ...format.messages import Key, Step
from ..memory.digests import differing, digests_in
from ..memory.placement import Census
from ..node import NodeCheckpoints
from ..peers.messages import HeldParts, Hold, RequireValues
from ..peers.team import Team

HOLD_ATTEMPTS = 6
HOLD_PATIENCE, REPLICA_PATIENCE = 5.0, 0.5
"""How long a node that is behind is waited for. A step that any node has all of can do without it."""


@dataclass(frozen=True)
class HeldStep:
    step: Step
    nodes: dict[int, HeldParts]
    census: Census


async def hold_parts(node: NodeCheckpoints, request: Hold, holds: contextlib.ExitStack) -> HeldParts:
    step, current, pool = request.step, node.round, node.buffers
    holds.close()

    def hold() -> dict[Key, int]:
        buffers = (holds.enter_context(pool.holding(key)) for key in pool.parts() if key.step == node.named(step))
        return {buffer.key: buffer.size for buffer in buffers if buffer and buffer.key}

    def is_settled() -> bool:
        assert current is not None
        keys = current.peers.placement.own_parts(current.peers.own, node.named(step))
        has_all = all(map(pool.find, keys)) and current.savers.get(node.named(step), set()) >= current.saving_ranks
        return current.has_reached(step) or not node.connected_workers or has_all

    sizes = hold()
    if current and step.version.round == node.generation and not is_settled():
        await node.changes.until(is_settled, request.patience)
        sizes = hold()
    return HeldParts(list(sizes.items()), node.is_leaving, [d for d in digests_in(pool) if d[0] == step.version])


async def hold_step(team: Team, step: Step, patience: float | None = None) -> HeldStep | None:
    """None unless the nodes that can be reached have all of it."""
    usual = HOLD_PATIENCE if step.has_ranked_parts else REPLICA_PATIENCE
    nodes: dict[int, HeldParts] = await team.ask_the_living(
        Hold(step, usual if patience is None else patience), HeldParts
    )
    census = Census(team.peers.placement, {member: dict(held.sizes) for member, held in nodes.items()})
    if "values" not in step.kinds and (
        step.with_values() in census.steps or differing(digest for held in nodes.values() for digest in held.digests)
    ):
        await team.ask_the_living(RequireValues(step.version))
        return await hold_step(team, step.with_values(), patience)
    return HeldStep(step, nodes, census) if census.is_complete(step) else None


async def hold_newest(node: NodeCheckpoints, team: Team, others: Iterable[Step] = ()) -> HeldStep | None:
    """Of the steps that this node has a part of, and `others`."""
    tried: set[Step] = set()
    for _ in range(HOLD_ATTEMPTS):
        keys = node.buffers.parts()
        if not (steps := {*others, *(key.step for key in keys)} - tried):
            break
        tried.add(step := max(steps, key=lambda step: step.version))
        with contextlib.ExitStack() as holds:
            for key in keys:  # At once: a fast worker would write over it before this node has heard its own request.
                if key.step == step:
                    holds.enter_context(node.buffers.holding(key))
            if held := await hold_step(team, step):
                return held
    return None
