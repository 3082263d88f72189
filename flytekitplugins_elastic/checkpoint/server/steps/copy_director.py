"""On the first node: decides which step gets a second copy, and when.

It drives one copy at a time. Every node keeps the step and room for its copy (`PlanCopy`), and sends its parts to its
successor (`CopyParts`). The next plan says that the copy is finished, and only then does a node let go of the last.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time

from ....system.log import logger
from ...format.messages import CheckpointError, Step, Version
from ..memory import room
from ..node import NodeCheckpoints, RoundState
from ..peers.messages import AwaitOwnParts, CopyParts, CopyStatus, PlanCopy
from ..peers.team import RETRY_PAUSE, SHORT_TIMEOUT, Team

QUIET_TROUBLE = 3.0
"""A lost node ends its round sooner than this, and is reported as that."""
STALL_SHARE = 0.05
"""The most of the time that training spends waiting for copies, if it saves faster than they can be made."""
NOTABLE_STALL = 1.0


class CopyDirector:
    def __init__(self, node: NodeCheckpoints, current: RoundState) -> None:
        self._node, self._round, self._pool = node, current, node.buffers
        self._serials = itertools.count(1)
        self._last_copy: Version | None = None
        self._has_warned_of_trouble = self._has_warned_of_stalls = False

    async def run(self) -> None:
        while True:
            await self._node.changes.until(lambda: room.next_copy(self._pool.state))
            try:
                with Team(self._round.peers, SHORT_TIMEOUT) as team:
                    await team.ask_all(AwaitOwnParts())  # Workers are waiting for those, which need the same links.
                    await self._keep_copying(team)
            except CheckpointError as error:
                self._note_trouble(error)
            await self._call_off()
            await asyncio.sleep(RETRY_PAUSE)

    async def _keep_copying(self, team: Team) -> None:
        refused: Version | None = None
        while True:
            # A node that refused a step may only have had a reader, and no later step may come.
            patience = RETRY_PAUSE if refused else None
            await self._node.changes.until(lambda: room.next_copy(self._pool.state, refused), patience)  # noqa: B023
            step, refused = room.next_copy(self._pool.state, refused), None
            if step and not await self._copy(team, self._node.named(step)):
                refused = step.version

    async def _copy(self, team: Team, step: Step) -> bool:
        is_ready = all(status.is_ready for status in await self._plan(team, step))
        began = time.monotonic()
        if is_ready:
            await team.ask_all(CopyParts(step))
        if is_copied := is_ready and self._node.named(step) == step:
            self._last_copy = step.version
        stall = max(status.stall for status in await self._plan(team, None))
        if is_copied:
            logger.debug("step %d is on two nodes", step.version.step)
            self._note_success()
            duration = time.monotonic() - began
            await self._rest(min(stall, duration), duration)
        return is_copied

    async def _plan(self, team: Team, step: Step | None) -> list[CopyStatus]:
        answers = await team.ask_all(PlanCopy(next(self._serials), self._last_copy, step), CopyStatus)
        return list(answers.values())

    async def _call_off(self) -> None:
        """Saves may be waiting for the room that a failed copy has taken."""
        with contextlib.suppress(CheckpointError), Team(self._round.peers, SHORT_TIMEOUT) as team:
            await team.ask_the_living(PlanCopy(next(self._serials), self._last_copy, None), CopyStatus)

    async def _rest(self, stall: float, duration: float) -> None:
        """It ends early once saves are too far apart for a copy to be in their way."""
        pause = stall * (1 / STALL_SHARE - 1)
        if stall > NOTABLE_STALL and not self._has_warned_of_stalls:
            self._has_warned_of_stalls = True
            logger.warning(
                "saves come faster than shards can be copied to a second node, and one has waited %.0f s for room. "
                "Copies will be about %.0f s apart, which is what a killed pod may cost. Save less often, or spend "
                "memory on it with FLYTE_ELASTIC_EXTRA_BUFFERS=2",
                *(stall, pause),
            )
        end = time.monotonic() + pause
        while (left := end - time.monotonic()) > 0:
            last = self._round.complete
            if not await self._node.changes.until(lambda: self._round.complete != last, min(left, 2 * duration)):  # noqa: B023
                break

    def _note_trouble(self, error: CheckpointError) -> None:
        since = self._round.copies_fail_since = self._round.copies_fail_since or time.monotonic()
        self._node.changes.announce()
        if time.monotonic() - since > QUIET_TROUBLE and not self._has_warned_of_trouble:
            logger.warning("cannot copy shards and per_rank to a second node, and will keep trying: %s", error)
            self._has_warned_of_trouble = True

    def _note_success(self) -> None:
        if self._has_warned_of_trouble:
            logger.info("shards and per_rank are being copied again")
        self._round.copies_fail_since, self._has_warned_of_trouble = None, False
