"""Gives what only one node holds a second copy: in the background, and at once when the node is evicted.

The first node drives one copy at a time, always of its newest step. Every node sends its parts to its successor
(`CopyParts`), shows that it still has them (`Hold`), and only then lets go of the step before (`Copied`).
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from ....system.log import logger
from ...format.messages import CheckpointError, Key, Step
from ..file_sharing import FileSharing
from ..memory.placement import Census
from ..node import NodeCheckpoints, RoundState
from ..peers.link import Link
from ..peers.messages import AwaitOwnParts, Copied, CopyParts, HeldParts, Hold, Keep
from ..peers.team import RETRY_PAUSE, SHORT_TIMEOUT, Team
from .holds import hold_newest

QUIET_TROUBLE = 3.0
"""A lost node ends its round sooner than this, and is reported as that."""
OWN_PARTS_PATIENCE = 30.0


async def copy_steps(node: NodeCheckpoints, current: RoundState) -> None:
    """On the first node."""
    copied: Step | None = None

    def has_news() -> bool:
        return current.complete not in (None, copied) and bool(current.complete and current.complete.has_ranked_parts)

    async def copy_while_there_is_news() -> None:
        nonlocal copied
        await node.changes.until(has_news)
        with Team(current.peers, SHORT_TIMEOUT) as team:
            streak.begin()
            await team.ask_all(AwaitOwnParts())  # Workers are waiting for those, which need the same links.
            while await node.changes.until(has_news) and (step := current.complete):
                streak.begin()
                await team.ask_all(CopyParts(step))
                nodes = await team.ask_all(Hold(step), HeldParts)
                census = Census(current.peers.placement, {member: dict(held.sizes) for member, held in nodes.items()})
                if not census.is_complete(step, copies=2):
                    raise CheckpointError("later saves took the step's place before it was copied")
                await team.ask_all(Copied(step))
                logger.debug("step %d is on two nodes", step.version.step)
                copied = step
                streak.end()

    streak = _Streak()
    await streak.keep_trying(copy_while_there_is_news)


async def send_own_parts(node: NodeCheckpoints, current: RoundState, step: Step, link: Link) -> None:
    node.buffers.copying = step
    if not await node.changes.until(lambda: current.has_reached(step), OWN_PARTS_PATIENCE):
        raise CheckpointError(f"node {current.peers.own} has not saved step {step.version.step} on all its ranks")
    async with current.sending:  # An evicted node needs its link for the last step.
        keys = step.ranked_parts(current.peers.own_ranks)
        await _send(node, keys, link, lambda: not node.is_leaving or current.complete == step)


async def keep_part(node: NodeCheckpoints, request: Keep, link: Link) -> None:
    current, key = node.round, request.key
    if current and current.opening and not current.has_own_parts:  # It may be on its way already.
        await link.keep_waiting(node.changes.until(lambda: current.has_own_parts or current.is_over))
    await node.await_room(key, request.size, is_own := key.kind == "state")
    if node.is_leaving:
        raise CheckpointError("a node is leaving")
    if node.buffers.find(key):
        return await link.answer(False)
    with node.buffers.writing(key, request.size, is_own) as buffer:
        await link.answer(True)
        await link.receive_contents(buffer.fd, request.size)
    await link.answer()


async def hand_over(node: NodeCheckpoints, current: RoundState, files: FileSharing) -> bool:
    """Tells whether the node may go without an upload: what it holds is safe, or the whole job is going."""
    peers = current.peers
    try:
        with Team(peers, SHORT_TIMEOUT) as team:
            while True:
                complete, held = current.complete, await hold_newest(node, team)
                staying = [
                    n for n in peers.successors if not held or (n in held.nodes and not held.nodes[n].is_leaving)
                ]
                if not staying:
                    return held is not None and len(held.nodes) > 1
                if held:
                    lost = held.census.lost_with(set(held.nodes) - set(staying), held.step)
                    async with current.sending, peers.link(staying[0], SHORT_TIMEOUT) as link:
                        await _send(node, filter(node.buffers.find, lost), link)
                # A step that was under way can end meanwhile. No further one can, since saves are held back.
                if current.complete == complete or not (current.complete and current.complete.has_ranked_parts):
                    break
            if node.files.digest():
                await files.hand_over()
    except CheckpointError as error:
        logger.warning("cannot hand this node's checkpoints over to another: %s", error)
        return False
    return True


async def _send(
    node: NodeCheckpoints, keys: Iterable[Key], link: Link, is_wanted: Callable[[], bool] = lambda: True
) -> None:
    for key in keys:
        if not (buffer := node.buffers.find(key)):
            raise CheckpointError("later saves took the step's place before it was copied")
        size = buffer.size
        if await link.ask(Keep(key, size), bool):
            await link.send_contents(buffer.fd, size, lambda: buffer.key == key and is_wanted())  # noqa: B023
            await link.await_answer()


class _Streak:
    """Of copies that fail. It gets one warning, and one line when it is over."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._has_warned = False

    @property
    def is_on(self) -> bool:
        return self._since is not None

    def begin(self) -> None:
        self._since = self._since or time.monotonic()

    def end(self) -> None:
        if self._has_warned:
            logger.info("shards and per_rank are being copied again")
        self._since, self._has_warned = None, False

    async def keep_trying(self, copy: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await copy()
            except CheckpointError as error:
                if self._since and time.monotonic() - self._since > QUIET_TROUBLE and not self._has_warned:
                    logger.warning("cannot copy shards and per_rank to a second node, and will keep trying: %s", error)
                    self._has_warned = True
            await asyncio.sleep(RETRY_PAUSE)
