"""A node that waits for a place asks the job's members how large their parts are, and allocates spares for those."""

from __future__ import annotations

import asyncio
import contextlib

from ...format.messages import CheckpointError
from ..node import NodeCheckpoints
from ..peers.messages import ListSizes
from ..peers.team import SHORT_TIMEOUT, Peers

ASK_INTERVAL = 10.0
"""For a spare pod that is there before the job's first save."""
MEMBERS_ASKED = 3


def list_sizes(node: NodeCheckpoints) -> list[int]:
    """Of the node's own parts of its newest step, and of their frozen files."""
    current = node.round
    resume = current.opening.resume if current and current.opening else None
    if not (current and (step := current.complete or (resume.step if resume else None))):
        return []
    peers = current.peers
    buffers = [*filter(None, map(node.buffers.find, peers.placement.own_parts(peers.own, step)))]
    return [file.size for file in (*buffers, *{buffer.frozen for buffer in buffers}) if file]


async def allocate_ahead(node: NodeCheckpoints, peers: Peers) -> None:
    while not (node.spares.buffers or node.buffers.parts()):
        for member in range(len(peers.nodes))[:MEMBERS_ASKED]:
            # The member may be the one that this node replaces. A lack of memory is for the load to report.
            with contextlib.suppress(CheckpointError):
                if sizes := await peers.ask(member, ListSizes(), list[int], SHORT_TIMEOUT):
                    return await node.spares.allocate(sizes)
        await asyncio.sleep(ASK_INTERVAL)
