"""A node's side of the c10d backend. The node that hosts the store leads, and subclasses decide which one that is."""

from __future__ import annotations

import asyncio
import errno
import socket
from abc import abstractmethod
from collections.abc import Callable, Collection
from functools import partial

import msgspec
from msgspec.structs import replace

from ...config import Endpoint
from ...system.log import logger
from ...system.sockets import (
    EVERY_ADDRESS,
    LOOPBACK,
    address_facing,
    bind_host_for,
    is_loopback,
    is_this_machine,
    listen,
)
from ...system.threads import in_thread, is_set_within, start_task, within
from ..protocol.election import Contact
from ..protocol.leader_io import Confirm, Resign
from ..protocol.messages import Node, NodeStatus, Outage, Stage, View
from ..secret import SecretFile
from ..spec import JoinSpec
from . import native_log
from .c10d_store import StoreConnection, StoreHost, connect, resolve
from .heartbeats import SECOND_OPINION_TIMEOUT, HeartbeatServer, await_loss
from .leadership import Leadership, Mandate
from .membership import Membership, ViewCallback

DEFAULT_PORT = 29400
CONNECTION_ERRORS = (OSError, RuntimeError, msgspec.DecodeError)


class C10dMembership(Membership):
    def __init__(self, spec: JoinSpec, listener: ViewCallback, node_id: str | None = None) -> None:
        super().__init__(spec, listener, node_id)
        self._endpoint = Endpoint.parse_all(spec.endpoint, DEFAULT_PORT, "PET_RDZV_ENDPOINT")[0]
        if self._endpoint.host == "localhost":
            self._endpoint = Endpoint(LOOPBACK, self._endpoint.port)
        self.bind_host = bind_host_for(spec.local_addr or self._endpoint.host)
        self._heartbeats = HeartbeatServer(self.node.id, self.bind_host, self.timeouts)
        self.node = replace(self.node, heartbeat_port=self._heartbeats.port)
        self._hosting: StoreHost | None = None
        self._standby: socket.socket | None = None
        self._link = StoreConnection(self._on_view)
        self._host: Node | None = None
        """The last one that this node was connected to."""
        native_log.hide_warnings(self)
        self._running = start_task("c10d", self._run())

    @property
    def store_port(self) -> int | None:
        return self._hosting.port if self._hosting else None

    @property
    def operations(self) -> int:
        return self._operations + (self._hosting.operations if self._hosting else 0)

    async def announce_eviction(self) -> None:
        await super().announce_eviction()
        if self._hosting:  # The store goes with this node, and so would a view that a busy node has yet to read.
            await self._hosting.until_views_are_read()

    async def leave(self, with_the_others: bool = False) -> None:
        await super().leave()
        await self._await_latecomers()
        link = self._link
        self._running.cancel()
        self.post(NodeStatus(Stage.LEFT), self._posted[1])
        if link.is_connected:
            await is_set_within(link.ended, self.timeouts.heartbeat)
        link.end()
        await self._stop_hosting(with_the_others or self._job_is_over)
        if self._standby:
            self._standby.close()
        self._heartbeats.close()
        native_log.show_warnings(self)

    @abstractmethod
    async def _run(self) -> None:
        """Keeps this node connected to wherever the store is."""

    @abstractmethod
    def _on_doubt(self, doubt: Confirm | Resign) -> None: ...

    async def _learn_secret(self) -> None:
        """Where any node may host, the ledger needs an exclusive write anyway. Otherwise only the host writes."""
        file, pause = self.spec.secret, 0.02
        while self.secret is None:
            assert isinstance(file, SecretFile)
            may_make = self.spec.fails_over or self.spec.hosts_store
            get = partial(file.read_or_make, exclusive=self.spec.fails_over) if may_make else file.read
            try:
                self.secret, why = await within(self.timeouts.read, in_thread("secret", get)), file.explain()
            except Exception as error:
                why = file.explain(error)
            if self.secret is None:
                self._listener(Outage(why))
                await asyncio.sleep(pause := min(2 * pause, 0.5))

    def _leading(self) -> Leadership | None:
        return self._hosting.leadership if self._hosting else None

    def _send(self) -> None:
        if self._link.is_connected:
            self._operations += 1
            self._link.send(self._report())

    def _on_view(self, view: View) -> None:
        self._operations += 1
        self._deliver(view)

    async def _listen_at_the_endpoint(self, bind_host: str) -> socket.socket | None:
        """None if that is not for this node to do."""
        due = self.spec.hosts_store
        if due is False or (due is None and not await in_thread("resolve", is_this_machine, self._endpoint.host)):
            return None
        try:
            return listen(bind_host, self._endpoint.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None  # Another node on this machine was first. Connecting will tell.
            raise

    def _stand_by(self, listener: socket.socket | None = None) -> None:
        self._standby = listener or listen(self.bind_host)
        self.node = replace(self.node, store_port=self._standby.getsockname()[1])

    def _start_hosting(self, listener: socket.socket, mandate: Mandate, voters: Collection[str] = ()) -> None:
        self._hosting = StoreHost(self.spec, self.cipher, self.node.id, listener, mandate, self._on_doubt, voters)

    async def _stop_hosting(self, with_the_others: bool = False) -> None:
        if hosting := self._hosting:
            self._hosting = None
            await asyncio.shield(hosting.close(with_the_others))

    async def _use(self, store: Endpoint, on_contact: Callable[[Contact], None] = lambda _: None) -> Outage:
        """Stays connected for as long as it can, and gives the reason for the end."""
        self._link.end()
        link = self._link = StoreConnection(self._on_view)
        talking = start_task("c10d link", self._talk(link, store, on_contact))
        try:
            if not await is_set_within(link.opened, self.timeouts.read):
                link.end("it does not answer, or its node cannot connect back to this one")
                on_contact(Contact.UNHEARD)
            else:
                await link.ended.wait()
                # If the host has died, its heartbeats are about to say so.
                if not (await asyncio.wait([talking], timeout=2 * SECOND_OPINION_TIMEOUT))[0]:
                    on_contact(Contact.UNHEARD)
        finally:
            talking.cancel()
        if link.is_locked_out:
            return self._locked_out(store)
        return Outage(f"cannot reach the store at {store}: {link.trouble}")

    async def _talk(self, link: StoreConnection, store: Endpoint, on_contact: Callable[[Contact], None]) -> None:
        try:
            address = await in_thread("c10d-connect", resolve, store, self.timeouts.heartbeat)
            self.node = replace(self.node, host=self._own_address(address, store.host))
            if self._hosting:
                self._hosting.announce(self.node)
            greeting, *clients = await in_thread("c10d-connect", connect, address, self.timeouts.read)
        except CONNECTION_ERRORS as error:
            on_contact(Contact.GONE if isinstance(error, ConnectionRefusedError) else Contact.UNHEARD)
            return link.end(getattr(error, "strerror", None) or str(error).partition("\n")[0])
        if greeting.job_id != self.spec.job_id:
            on_contact(Contact.GONE)
            return link.end("it belongs to another job or attempt")
        if (host := greeting.host(self.cipher)) is None:
            # A newcomer must not take a job over, or start a second one, just because it is not let in.
            on_contact(Contact.GONE if self._newest_view else Contact.HEARD)
            link.is_locked_out = True
            return link.end()
        link.start(self.cipher, host, *clients)
        self._host, self._operations = host, self._operations + 2
        self._send()
        if host.id != self.node.id:
            heard, unheard = (partial(on_contact, contact) for contact in (Contact.HEARD, Contact.UNHEARD))
            has_died = await await_loss(host, self.timeouts, on_alive=heard, on_quiet=unheard)
            await is_set_within(link.ended, 0.01)  # A host that has left may have sent a last view.
            link.end(f"{host.name} is gone")
            if not self._job_is_over:
                plan = "another node takes it over" if self.spec.fails_over else "the job waits for it to return"
                logger.warning("%s hosted the job's store and is gone: %s", host.name, plan)
            on_contact(Contact.GONE if has_died else Contact.UNHEARD)

    def _own_address(self, facing: Endpoint, name: str) -> str:
        """Many machines resolve their own name to loopback. Then that name is what others can use."""
        if self.bind_host != EVERY_ADDRESS:
            return self.bind_host
        own = self.spec.local_addr or address_facing(facing.host, facing.port)
        return name if is_loopback(own) and not self.spec.local_addr else own
