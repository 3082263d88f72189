"""A node's part in giving what only one node holds a second copy: in the background, and at once when it is evicted."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ....system.log import logger
from ....system.threads import together
from ...format.messages import CheckpointError, Key, Step
from ..file_sharing import FileSharing
from ..memory import room
from ..memory.placement import Census
from ..memory.retention_io import Planned
from ..node import NodeCheckpoints, RoundState
from ..peers import transfer
from ..peers.link import Link
from ..peers.messages import CopyStatus, Keep, PlanCopy, TakeOver, keys_in
from ..peers.team import SHORT_TIMEOUT, Peers, Team
from .holds import hold_newest


async def follow_plan(node: NodeCheckpoints, current: RoundState, plan: PlanCopy) -> CopyStatus:
    pool, step, stall = node.buffers, plan.step, node.backpressure.take_stall()
    if step and node.is_leaving:
        raise CheckpointError("a node is leaving")
    pool.tell(Planned(plan.serial, plan.last_copy, step.version if step else None))
    if step is None or not room.can_copy(pool.state, node.named(step)):
        return CopyStatus(False, stall)
    if census := _census_if_resumed(current, step):
        return CopyStatus(all(map(pool.find, census.relied_on(step, current.peers.own))), stall)
    await node.changes.until(lambda: current.has_reached(step) or step.version in current.refused or current.is_over)
    return CopyStatus(room.has_own_parts(pool.state, node.named(step)), stall)


async def send_own_parts(node: NodeCheckpoints, current: RoundState, step: Step, team: Team) -> None:
    def is_wanted() -> bool:
        return not node.is_leaving or current.complete == step

    async def send(target: int, keys: list[Key]) -> None:
        with current.peers.naming(target):
            await _send(node, current.peers, keys, await team.link_to(target), is_wanted)

    async with current.sending:  # An evicted node needs its link for the last step.
        await together(send(*each) for each in _transfers(current, step).items())


def _census_if_resumed(current: RoundState, step: Step) -> Census | None:
    if (opening := current.opening) and opening.resume and opening.resume.step == step:
        return Census(current.peers.placement, dict(enumerate(map(keys_in, opening.holdings))))
    return None


def _transfers(current: RoundState, step: Step) -> dict[int, list[Key]]:
    peers = current.peers
    if census := _census_if_resumed(current, step):
        return census.second_copies(step, peers.own)
    return {peers.successors[0]: step.ranked_parts(peers.own_ranks)}


async def keep_part(node: NodeCheckpoints, request: Keep, link: Link) -> None:
    current, key = node.round, request.key
    if current and current.opening and not current.has_own_parts:  # It may be on its way already.
        await link.keep_waiting(node.changes.until(lambda: current.has_own_parts or current.is_over))
    while not (node.buffers.find(key) or node.backpressure.admits(key, request.part.size)):
        await link.keep_waiting(node.backpressure.wait(key, request.part.size))
    if node.is_leaving:
        raise CheckpointError("a node is leaving")
    if node.buffers.find(key):
        return await link.answer(False)
    with node.buffers.writing(key, request.part.size) as buffer:
        await transfer.receive_copy(link, request, buffer, node.frozen)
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
                    await together(team.ask(member, TakeOver(held.step.version)) for member in staying)
                    lost = held.census.lost_with(set(held.nodes) - set(staying), held.step)
                    async with current.sending, peers.link(staying[0], SHORT_TIMEOUT) as link:
                        await _send(node, current.peers, filter(node.buffers.find, lost), link)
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
    node: NodeCheckpoints, peers: Peers, keys: Iterable[Key], link: Link, is_wanted: Callable[[], bool] = lambda: True
) -> None:
    for key in keys:
        if not (buffer := node.buffers.find(key)):
            raise CheckpointError("later saves took the step's place before it was copied")
        await transfer.send_copy(link, peers.nodes[peers.own], key, buffer, is_wanted)
