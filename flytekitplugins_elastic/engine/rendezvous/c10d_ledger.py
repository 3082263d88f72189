"""c10d with a blob store that all nodes share. Its ledger decides the host, and tells newcomers where that is."""

from __future__ import annotations

import asyncio
import contextlib
import socket

from msgspec.structs import replace

from ...checkpoint.format.location import BlobLocation
from ...config import Endpoint
from ...system.log import logger
from ...system.threads import in_thread, start_task, within
from ..protocol import election
from ..protocol.election import Candidate, Contact, Contacted, Entry, Follow, Lead, Newest, Read, ReadFailed
from ..protocol.leader import inheritance
from ..protocol.leader_io import Confirm, Confirmed, Resign
from ..protocol.messages import Node, Outage
from ..protocol.node_io import Tick
from ..spec import JoinSpec
from .c10d import C10dMembership
from .clock import Alarm, now
from .leadership import Mandate
from .ledger import Ledger
from .membership import ViewCallback


class LedgerMembership(C10dMembership):
    def __init__(self, spec: JoinSpec, listener: ViewCallback, location: BlobLocation) -> None:
        super().__init__(spec, listener)
        self._ledger, self._state = Ledger(location), election.ElectionState()
        self._events: asyncio.Queue[election.ElectionEvent] = asyncio.Queue()
        self._is_preferred = self._has_address = False
        self._following: asyncio.Task[None] | None = None

    def is_current(self) -> bool:
        newest, view = self._ledger.newest(self._state.entry), self._newest_view
        return newest is None or (view is not None and newest.term == view.term)

    async def _run(self) -> None:
        await self._learn_secret()
        with contextlib.suppress(OSError):  # Any port will do, since the ledger names it.
            self._standby = await self._listen_at_the_endpoint(self.bind_host)
        self._is_preferred = self._standby is not None
        self._stand_by(self._standby)
        alarm = Alarm(lambda: self._events.put_nowait(Tick()))
        event: election.ElectionEvent = Tick()
        try:
            while True:
                self._state, actions = election.step(self._candidate(), self._state, event, now())
                alarm.set(self._state.wake_at)
                if isinstance(event, ReadFailed) and self._state.role is None:
                    self._complain(Outage(f"cannot host the store at {self._endpoint}"))
                for action in actions:
                    await self._perform(action)
                event = await self._events.get()
        finally:
            alarm.set(None)
            if self._following:
                self._following.cancel()

    def _on_doubt(self, doubt: Confirm | Resign) -> None:
        if isinstance(doubt, Resign):
            logger.warning("this node gives the store up, since %s", doubt.why)
        self._events.put_nowait(doubt)

    def _candidate(self) -> Candidate:
        holds_on = bool(self._hosting and self._hosting.leadership and self._hosting.leadership.holds_on)
        view_term = self._newest_view.term if self._newest_view else None
        return Candidate(self.node, self.timeouts.silence, self._is_preferred, view_term, holds_on)

    async def _perform(self, action: election.ElectionAction) -> None:
        match action:
            case Read() if not self._job_is_over:
                start_task("ledger", self._read(action))
            case Confirmed() if self._hosting and self._hosting.leadership:
                self._hosting.leadership.tell(action)
            case Lead(term, replaces):
                await self._let_go()
                assert self._standby is not None
                inherited = inheritance(self._newest_view, replaces.term) if replaces else None
                mandate = Mandate(inherited, replaces.host if replaces else None, term, "ledger", self._may_resign)
                self._start_hosting(self._standby, mandate)
                self._following = start_task("c10d", self._follow(term, self.node))
            case Follow(term, host):
                await self._let_go()
                self._following = start_task("c10d", self._follow(term, host))

    async def _let_go(self) -> None:
        if self._following:
            self._following.cancel()
        self._link.end()
        if self._hosting:
            await self._stop_hosting()
            self._stand_by()

    async def _follow(self, term: int, host: Node | None) -> None:
        def on_contact(contact: Contact) -> None:
            self._events.put_nowait(Contacted(term, contact))

        pause, store = 0.02, Endpoint(host.host, host.store_port) if host else self._endpoint
        while True:
            self._complain(await self._use(store, on_contact))
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)

    def _complain(self, outage: Outage) -> None:
        state, why = self._state, outage.why
        if state.trouble:
            why = f"{why}; cannot use {self._ledger.folder} to find or choose a host: {state.trouble}"
        self._listener(Outage(why, outage.hopeless, job_goes_on=state.is_outvoted))

    async def _read(self, request: Read) -> None:
        try:
            entry = await within(self.timeouts.read, in_thread("ledger", self._ledger.read, request))
            if not self._has_address:  # Before this node can enter itself.
                self.node = replace(self.node, host=await in_thread("resolve", self._find_own_address, entry))
                self._has_address = True
        except Exception as error:
            self._events.put_nowait(ReadFailed(" ".join(str(error).split()) or type(error).__name__))
        else:
            self._events.put_nowait(Newest(entry))

    def _find_own_address(self, entry: Entry | None) -> str:
        """The endpoint's name does not resolve while its pod is away."""
        for name in (entry.host.host, self._endpoint.host) if entry else (self._endpoint.host,):
            with contextlib.suppress(OSError):
                return self._own_address(Endpoint(name, self._endpoint.port), name)
        return self._own_address(Endpoint(name := socket.gethostname(), self._endpoint.port), name)
