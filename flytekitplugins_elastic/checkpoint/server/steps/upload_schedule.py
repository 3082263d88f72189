"""On the first node: when a step is uploaded while the job trains, and which."""

from __future__ import annotations

import contextlib

from ...format.messages import CheckpointError, Key, Step
from ..memory.room import uploads_copied_step
from ..node import NodeCheckpoints, RoundState
from ..peers.team import Team
from .holds import hold_step

FIRST_STEP_PATIENCE = 30.0
COPY_PATIENCE = 600.0


def is_unstored(node: NodeCheckpoints, step: Step) -> bool:
    return node.stored is None or step.version > node.stored[0]


class UploadSchedule:
    def __init__(self, node: NodeCheckpoints) -> None:
        self._node = node
        self._firsts_tried: set[tuple[int, bool]] = set()

    async def await_turn(self, interval: float) -> RoundState | None:
        """Gives the round, if this node directs one."""
        await self._node.changes.until(self._first_step, interval)
        if (current := self._directed_round()) and (step := self._first_step()):
            self._firsts_tried.add((current.serial, self._node.stored is None))
            await self._await_all_nodes(current, step)
        return self._directed_round()

    async def hold_copied(self, current: RoundState, holds: contextlib.ExitStack) -> set[Step] | None:
        """Gives the steps that may be uploaded, or None if any may. Copies then pause, if room is short."""
        node, pool = self._node, self._node.buffers

        def is_any_step_fine() -> bool:
            has_news = (step := current.complete) and step.has_ranked_parts and is_unstored(node, step)
            return not (has_news and uploads_copied_step(pool.state)) or bool(current.copies_fail_since)

        def copied_parts() -> list[Key]:
            keys = (key for key in pool.parts() if key.step.version == pool.state.copied)
            return [key for key in keys if is_unstored(node, key.step)] if pool.state.copying is None else []

        await node.changes.until(lambda: is_any_step_fine() or copied_parts() or current.is_over, COPY_PATIENCE)
        if is_any_step_fine():
            return None
        for key in (keys := copied_parts()):
            holds.enter_context(pool.holding(key))
        return {key.step for key in keys}

    def _directed_round(self) -> RoundState | None:
        current = self._node.round
        return current if current and current.opening and current.peers.own == 0 and not current.is_over else None

    def _first_step(self) -> Step | None:
        """It goes at once. So does the first after step 0, which may be from before there were any weights."""
        current, stored = self._directed_round(), self._node.stored
        if not (current and (step := current.complete)) or (current.serial, stored is None) in self._firsts_tried:
            return None
        return step if stored is None or stored[0].step == 0 < step.version.step else None

    async def _await_all_nodes(self, current: RoundState, step: Step) -> None:
        """Nodes can be far apart at their first save, and only all of them can tell whether small values differ."""
        pool = self._node.buffers

        def is_confirmed() -> bool:
            return current.is_over or bool(pool.state.confirmed and pool.state.confirmed >= step.version)

        if step.has_ranked_parts:
            await self._node.changes.until(is_confirmed, FIRST_STEP_PATIENCE)
        elif current.peers.successors:
            with contextlib.suppress(CheckpointError), Team(current.peers) as team:
                await hold_step(team, step, FIRST_STEP_PATIENCE)
