"""A round's nodes, and conversations with them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ....system.threads import together
from ...format.messages import CheckpointError, Request
from ..memory.placement import Placement
from .link import Link
from .messages import Inventory

PEER_TIMEOUT = 30.0
"""For each read or write. A lost peer ends the round long before."""
RETRY_PAUSE = 0.25
SHORT_TIMEOUT = 4.0
"""For work that can be tried again, or do without the peer."""


class PeerError(CheckpointError):
    """A peer cannot be reached. What it answers with is a plain `CheckpointError`."""


@dataclass(frozen=True)
class Peer:
    host: str
    workers: int
    inventory: Inventory


@dataclass(frozen=True)
class Peers:
    own: int
    nodes: Sequence[Peer]
    connect_to_self: Callable[[], Link]

    @cached_property
    def placement(self) -> Placement:
        return Placement(tuple(node.workers for node in self.nodes))

    @cached_property
    def own_ranks(self) -> range:
        return self.placement.ranks_of(self.own)

    @property
    def successors(self) -> list[int]:
        return self.placement.successors(self.own)

    @contextlib.asynccontextmanager
    async def link(self, node: int, timeout: float = PEER_TIMEOUT) -> AsyncIterator[Link]:
        with self.naming(node), await self.connect(node, timeout) as link:
            yield link

    async def ask(self, node: int, request: Request, answer_type: Any = None, timeout: float = PEER_TIMEOUT) -> Any:
        async with self.link(node, timeout) as link:
            return await link.ask(request, answer_type)

    async def connect(self, node: int, timeout: float) -> Link:
        peer = self.nodes[node]
        if node == self.own:
            return self.connect_to_self()
        return await Link.open(peer.host, peer.inventory.port, peer.inventory.token, timeout)

    @contextlib.contextmanager
    def naming(self, node: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PeerError(f"node {node} ({self.nodes[node].host}) cannot be reached: {error}") from None


class Team(contextlib.ExitStack):
    """A connection to each node, for as long as they are to hold something."""

    def __init__(self, peers: Peers, timeout: float = PEER_TIMEOUT) -> None:
        super().__init__()
        self.peers, self._timeout = peers, timeout
        self.members = list(range(len(peers.nodes)))
        self._links: dict[int, Link] = {}

    async def link_to(self, node: int) -> Link:
        if node not in self._links:
            self._links[node] = self.enter_context(await self.peers.connect(node, self._timeout))
        return self._links[node]

    async def ask(self, node: int, request: Request, answer_type: Any = None) -> Any:
        with self.peers.naming(node):
            return await (await self.link_to(node)).ask(request, answer_type)

    async def ask_all(self, request: Request, answer_type: Any = None) -> dict[int, Any]:
        answers = await together(self.ask(node, request, answer_type) for node in self.members)
        return dict(zip(self.members, answers, strict=True))

    async def ask_the_living(self, request: Request, answer_type: Any = None) -> dict[int, Any]:
        """A node that cannot be reached is a member no longer."""
        answers = {}

        async def ask(node: int) -> None:
            with contextlib.suppress(PeerError):
                answers[node] = await self.ask(node, request, answer_type)

        await together(map(ask, self.members))
        self.members = sorted(answers)
        return {node: answers[node] for node in self.members}
