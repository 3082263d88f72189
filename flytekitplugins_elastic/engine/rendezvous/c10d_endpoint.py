"""c10d with no shared blob store. The store belongs at the endpoint, which is the only place that a newcomer knows.

While the endpoint is away, the first of the last round's nodes that can be reached stands in for it, once most of
those nodes have come. It hands the job back when the endpoint answers again.
"""

from __future__ import annotations

import asyncio
import contextlib

from ...config import Endpoint
from ...system.sockets import EVERY_ADDRESS, bind_host_for
from ...system.threads import in_thread, start_task
from ..protocol.leader import inheritance
from ..protocol.leader_io import Confirm, Resign
from ..protocol.messages import Node, NodeStatus, Outage, Stage
from .c10d import CONNECTION_ERRORS, C10dMembership
from .c10d_store import connect, resolve
from .leadership import Leadership, Mandate

ENDPOINT_POLL = 0.5


class EndpointMembership(C10dMembership):
    _is_standing_in = False

    async def _run(self) -> None:
        if self.spec.fails_over:
            self._stand_by()
        await self._learn_secret()
        pause = 0.02
        while True:
            try:
                await self._host_if_due()
            except OSError as error:
                self._listener(Outage(f"cannot host the store at {self._endpoint}: {error.strerror}"))
            else:
                self._listener(await self._use(self._endpoint))
                if self.spec.fails_over and self._host and not await self._host_if_due():
                    await self._use_stand_ins(self._host)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)

    def _on_doubt(self, doubt: Confirm | Resign) -> None:
        if isinstance(doubt, Resign):
            self._listener(Outage(f"Gave up after join_timeout={self.timeouts.join:g} s: {doubt.why}", hopeless=True))

    async def _tell_everyone(self, leadership: Leadership) -> None:
        """Latecomers know only the endpoint, so a stand-in passes the news on to whoever comes to host there."""
        if not self._is_standing_in:
            return await super()._tell_everyone(leadership)
        informed, is_back = (
            asyncio.ensure_future(each) for each in (super()._tell_everyone(leadership), self._await_the_endpoint())
        )
        try:
            await asyncio.wait([informed, is_back], return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_back.cancel()
        if informed.cancel():
            self._running.cancel()
            numbers = tuple(set(range(self.spec.nodes.max)) - leadership.uninformed)
            self._newest_view, self._posted = None, (NodeStatus(Stage.STORED, informed=numbers), self._posted[1])
            self._running = start_task("c10d", self._stay_at_the_endpoint())
            while not self._job_is_over:
                await asyncio.sleep(0.05)

    async def _stay_at_the_endpoint(self) -> None:
        while True:
            await self._use(self._endpoint)
            await asyncio.sleep(ENDPOINT_POLL)

    def _mandate(self) -> Mandate:
        if not self.spec.fails_over:
            return Mandate()
        return Mandate(inheritance(self._newest_view, term=0), self._host, arbiter="majority")

    async def _host_if_due(self) -> bool:
        bind_host = bind_host_for(self._endpoint.host) if self.bind_host != EVERY_ADDRESS else EVERY_ADDRESS
        if not self._hosting and (listener := await self._listen_at_the_endpoint(bind_host)):
            self._start_hosting(listener, self._mandate())
        return self._hosting is not None

    async def _use_stand_ins(self, lost: Node) -> None:
        """Every node tries them in the same order, so those that reach each other meet at the same one."""
        tried, is_back = {lost.id}, start_task("endpoint watch", self._await_the_endpoint())
        try:
            while not is_back.done() and (candidate := self._next_candidate(tried)):
                tried.add(candidate.id)
                await self._use_stand_in(candidate, is_back)
        finally:
            is_back.cancel()

    def _next_candidate(self, tried: set[str]) -> Node | None:
        view = self._newest_view
        members = view.members if view and not self._job_is_over else ()
        return next((m.node for m in members if view and m.node.id not in {*tried, *view.dropped}), None)

    async def _use_stand_in(self, candidate: Node, is_back: asyncio.Task[None]) -> None:
        before = self._newest_view
        assert before is not None and self._standby is not None
        self._is_standing_in = candidate.id == self.node.id
        if self._is_standing_in:
            self._start_hosting(self._standby.dup(), self._mandate(), [member.node.id for member in before.members])
        using = start_task("c10d", self._use(Endpoint(candidate.host, candidate.store_port)))
        try:
            await asyncio.wait([using, is_back], return_when=asyncio.FIRST_COMPLETED)
            # Only the stand-in ends its own term, so that the job is never in two places.
            view = self._newest_view
            if using.done() or (view and view is not before and (view.phase.is_ending or not self._hosting)):
                self._listener(Outage(f"cannot reach the store at {self._endpoint}, and {(await using).why}"))
        finally:
            using.cancel()
        self._is_standing_in = False
        await self._stop_hosting()

    async def _await_the_endpoint(self) -> None:
        while True:
            with contextlib.suppress(*CONNECTION_ERRORS):
                address = await in_thread("c10d-connect", resolve, self._endpoint, self.timeouts.heartbeat)
                greeting, *_ = await in_thread("c10d-connect", connect, address, self.timeouts.read)
                if greeting.host(self.cipher):
                    return
            await asyncio.sleep(ENDPOINT_POLL)
