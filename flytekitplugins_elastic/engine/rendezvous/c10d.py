"""The protocol over a `TCPStore`. The node that hosts the store leads.

Reports go into one queue, and each node has a queue of its own for views, so nobody polls. A
`TCPStore` client never reconnects, and its calls to a frozen server ignore their time-out. Each
connection therefore lives on threads of its own, which are left behind when it breaks.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import queue
import socket
import uuid
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace
from torch.distributed import TCPStore

from ...config import Endpoint
from ...sockets import EVERY_ADDRESS, LOOPBACK, address_facing, is_loopback, is_this_machine, listen
from ...threads import in_thread, is_set_within, loop_caller, start_task, start_thread
from ..protocol.leader import Publish, Reconnected
from ..protocol.messages import Message, Node, NodeStatus, Outage, Report, Stage, View
from ..spec import JoinSpec
from .heartbeats import HeartbeatServer, await_loss
from .leadership import Leadership
from .membership import Listener, Membership
from .stores import serve_store

DEFAULT_PORT = 29400
_HOST_KEY = "flyte-elastic/host"
_GOODBYE = b"goodbye"
_FOREVER = timedelta(days=20)  # About the longest that fits the store's milliseconds. Waits are repeated.


class _Host(Message, frozen=True):
    job_id: str
    node: Node


class _Letter(Message, frozen=True):
    report: Report
    reply_to: str


def _client(host: str, port: int, connect_timeout: float) -> Any:
    store = TCPStore(host, port, timeout=timedelta(seconds=connect_timeout))
    store.set_timeout(_FOREVER)
    return store


def _pop(store: Any, queue: str) -> bytes:
    while True:
        try:
            return bytes(store.queue_pop(queue))
        except RuntimeError as error:
            if "wait timeout" not in str(error):
                raise


class _Hosting:
    """The store and the leader, on the node that has them. The store is in this process, so it answers at once."""

    def __init__(self, owner: Membership, listener: socket.socket) -> None:
        self._owner = owner
        self._server: Any = serve_store(listener)
        self._inbox = f"{owner.spec.job_id}/reports"
        self._mailboxes: dict[str, str] = {}
        self._leadership = Leadership(owner.spec, owner.node.id, self._publish)
        self._on_loop, self._has_read_all = loop_caller(), asyncio.Event()
        start_thread("c10d-reports", self._read, _client(self._server.host, self._server.port, 60))

    def announce(self, node: Node) -> None:
        self._server.set(_HOST_KEY, msgspec.json.encode(_Host(self._owner.spec.job_id, node)))

    async def close(self, with_the_others: bool) -> None:
        if with_the_others:
            await self._leadership.outlast_the_others()
        self._server.queue_push(self._inbox, _GOODBYE)
        await is_set_within(self._has_read_all, self._owner.timeouts.close)
        self._leadership.close()
        self._server.num_keys()  # A round trip, after which the last view has been passed on.
        self._server = None

    def _read(self, store: Any) -> None:
        while (data := _pop(store, self._inbox)) != _GOODBYE:
            with contextlib.suppress(msgspec.DecodeError):
                self._on_loop(self._hear, msgspec.json.decode(data, type=_Letter))
        self._on_loop(self._has_read_all.set)

    def _hear(self, letter: _Letter) -> None:
        self._owner.operations += 1
        node_id = letter.report.node.id
        old, self._mailboxes[node_id] = self._mailboxes.get(node_id), letter.reply_to
        if old not in (None, letter.reply_to):
            self._server.queue_push(old, _GOODBYE)
            self._leadership.tell(Reconnected(node_id))
        self._leadership.tell(letter.report)

    def _publish(self, publish: Publish) -> None:
        data = msgspec.json.encode(publish.view)
        for node_id in publish.audience:
            self._owner.operations += 1
            self._server.queue_push(self._mailboxes[node_id], data)


class _Link:
    """One connection to the store."""

    def __init__(self, job_id: str) -> None:
        self.mailbox = f"{job_id}/views/{uuid.uuid4().hex}"
        self.outbox: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self.is_connected = False
        self.opened = asyncio.Event()
        """Set by the first view, which the leader sends once this node's heartbeat server has answered."""
        self.ended = asyncio.Event()
        self.trouble = ""

    def end(self, trouble: str = "") -> None:
        if not self.ended.is_set():
            self.trouble = trouble
            self.outbox.put(None)
            self.opened.set()
            self.ended.set()


class C10dMembership(Membership):
    def __init__(self, spec: JoinSpec, listener: Listener, node_id: str | None = None) -> None:
        super().__init__(spec, listener, node_id)
        self._endpoint = Endpoint.parse_all(spec.endpoint, DEFAULT_PORT, "PET_RDZV_ENDPOINT")[0]
        if self._endpoint.host == "localhost":
            self._endpoint = Endpoint(LOOPBACK, self._endpoint.port)
        self.bind_host = self._endpoint.host if is_loopback(self._endpoint.host) else EVERY_ADDRESS
        self._heartbeats = HeartbeatServer(self.node.id, self.bind_host, self.timeouts)
        self.node = replace(self.node, heartbeat_port=self._heartbeats.port)
        self._hosting: _Hosting | None = None
        self._link = _Link(spec.job_id)
        self._connecting = start_task("c10d", self._stay_connected())

    @property
    def store_port(self) -> int | None:
        return self._endpoint.port if self._hosting else None

    async def leave(self, with_the_others: bool = False) -> None:
        link = self._link
        self._connecting.cancel()
        self.post(NodeStatus(Stage.LEFT), self._posted[1])
        if link.is_connected:
            await is_set_within(link.ended, self.timeouts.heartbeat)
        link.end()
        if self._hosting:
            await self._hosting.close(with_the_others or self._job_is_over)
        self._heartbeats.close()

    def _send(self) -> None:
        if self._link.is_connected:
            self.operations += 1
            self._link.outbox.put(self._report())

    async def _stay_connected(self) -> None:
        pause = 0.02
        while True:
            link = self._link = _Link(self.spec.job_id)
            try:
                await self._host_if_due()
            except OSError as error:
                self._listener(Outage(f"cannot host the store at {self._endpoint}: {error.strerror}"))
            else:
                await self._use(link)
                self._listener(Outage(f"cannot reach the store at {self._endpoint}: {link.trouble}"))
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)

    async def _host_if_due(self) -> None:
        due = self.spec.hosts_store
        if self._hosting or due is False:
            return
        if due is None and not await in_thread("resolve", is_this_machine, self._endpoint.host):
            return
        try:
            listener = listen(self.bind_host, self._endpoint.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return  # Another node on this machine was first. Connecting will tell.
            raise
        self._hosting = _Hosting(self, listener)

    async def _use(self, link: _Link) -> None:
        talking = start_task("c10d link", self._talk(link))
        try:
            if not await is_set_within(link.opened, self.timeouts.read):
                link.end("it does not answer, or its node cannot connect back to this one")
            await link.ended.wait()
        finally:
            talking.cancel()

    async def _talk(self, link: _Link) -> None:
        try:
            address, own = await in_thread("c10d-connect", self._find_store)
            self.node = replace(self.node, host=self.spec.local_addr or own)
            if self._hosting:
                self._hosting.announce(self.node)
            host, writing, reading = await in_thread("c10d-connect", self._connect, address)
        except (OSError, RuntimeError, msgspec.DecodeError) as error:
            return link.end(getattr(error, "strerror", None) or str(error).partition("\n")[0])
        if host.job_id != self.spec.job_id:
            return link.end("it belongs to another job or attempt")
        start_thread("c10d-write", self._write, link, writing)
        start_thread("c10d-views", self._read, link, reading)
        link.is_connected, self.operations = True, self.operations + 2
        self._send()
        if host.node.id != self.node.id:
            await await_loss(host.node, self.timeouts)
            await asyncio.sleep(0.01)  # A host that has left may have sent a last view.
            link.end(f"{host.node.name} is gone")

    def _on_view(self, link: _Link, view: View) -> None:
        if not link.ended.is_set():
            self.operations += 1
            link.opened.set()
            self._deliver(view)

    # On threads.

    def _find_store(self) -> tuple[str, str]:
        """Gives its address and this node's. It is tried first, since torch would retry for long and loudly."""
        with socket.create_connection((self._endpoint.host, self._endpoint.port), self.timeouts.heartbeat) as probe:
            address = str(probe.getpeername()[0])
        own = address_facing(address, self._endpoint.port)
        # Many machines resolve their own name to loopback.
        return address, self._endpoint.host if is_loopback(own) else own

    def _connect(self, address: str) -> tuple[_Host, Any, Any]:
        writing, reading = (_client(address, self._endpoint.port, self.timeouts.read) for _ in range(2))
        writing.wait([_HOST_KEY], timedelta(seconds=self.timeouts.read))
        return msgspec.json.decode(writing.get(_HOST_KEY), type=_Host), writing, reading

    def _write(self, link: _Link, store: Any) -> None:
        try:
            while (report := link.outbox.get()) and report.status.stage is not Stage.LEFT:
                self._push(store, link, report)
            if report:
                self._push(store, link, report)
                store.queue_push(link.mailbox, _GOODBYE)
        except RuntimeError:
            self._on_loop(link.end, "the connection broke")

    def _push(self, store: Any, link: _Link, report: Report) -> None:
        store.queue_push(f"{self.spec.job_id}/reports", msgspec.json.encode(_Letter(report, link.mailbox)))

    def _read(self, link: _Link, store: Any) -> None:
        with contextlib.suppress(RuntimeError, msgspec.DecodeError):
            while (data := _pop(store, link.mailbox)) != _GOODBYE and not link.ended.is_set():
                self._on_loop(self._on_view, link, msgspec.json.decode(data, type=View))
        self._on_loop(link.end, "the connection broke")
