"""Carries out what a node's rules ask for its standby workers, from one plan to the next."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from ...system.threads import start_task
from ..protocol import node_io as io
from ..protocol.messages import Member, View
from ..rendezvous.membership import Membership
from ..rendezvous.stores import RoundStore
from .preloader import Preloader
from .process import ProcessSpec
from .standby_group import StandbyGroup


class Standbys:
    def __init__(
        self,
        membership: Membership,
        preloader: Preloader,
        specs_for: Callable[[View, int], list[ProcessSpec]],
        post: Callable[[io.StandbyEvent], None],
    ) -> None:
        self._membership, self._preloader, self._specs_for, self._post = membership, preloader, specs_for, post
        self._waiting: StandbyGroup | None = None
        self._promoted: StandbyGroup | None = None
        self._members: tuple[Member, ...] = ()
        """Of the newest plan, with the port of its store."""
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def store_port(self) -> int | None:
        return self._waiting.store.port if self._waiting and self._waiting.store else None

    def start(self, view: View) -> None:
        assert view.standby and view.standby.plan, "standbys start by a plan"
        plan, store = view.standby.plan, None
        nodes = [member.node.id for member in plan.members]
        if (node_rank := nodes.index(self._membership.node.id)) == 0:
            try:
                (store := RoundStore(self._membership.bind_host)).enter_round(node_rank)
            except (OSError, RuntimeError) as error:
                return self._post(io.StandbysFailed(plan.id, f"their store could not be started: {error!r:.200}"))
            plan = plan.with_store_port(store.port)
        # Only a failure spends a restart. A change of nodes is waiting for its standbys, so those give way to nothing.
        is_for_a_failure = nodes == [member.node.id for member in view.members]
        expected = replace(view, members=plan.members, round=view.round + 1, restarts=view.restarts + is_for_a_failure)
        self._waiting, self._members = StandbyGroup(plan.id, store, self._preloader, self._post), plan.members
        self._waiting.start(self._specs_for(expected, node_rank), gives_way=is_for_a_failure)

    async def check(self) -> None:
        """Between rounds. Afterwards, the memory of any that have been discarded is free."""
        if self._waiting:
            await self._waiting.check()
        if self._waiting and self._waiting.is_discarded:
            self.discard()
        self._close(self._promoted)
        self._promoted = None
        if self._closing:
            await asyncio.wait(self._closing)

    async def gpu_bytes(self) -> int:
        return await self._waiting.gpu_bytes() if self._waiting else 0

    def take(self, view: View) -> tuple[StandbyGroup, View]:
        """For the round that starts from them. In the view that it gives, the store's port is that of theirs."""
        assert self._waiting, "the node's rules know that it has standbys"
        group = self._promoted = self._waiting
        self._waiting = None
        return group, replace(view, members=self._members)

    def discard(self) -> None:
        self._close(self._waiting)
        self._waiting = None

    async def close(self) -> None:
        self.discard()
        await self.check()

    def _close(self, group: StandbyGroup | None) -> None:
        if group:
            group.discard()
            self._closing.add(task := start_task("standbys", group.close()))
            task.add_done_callback(self._closing.discard)
