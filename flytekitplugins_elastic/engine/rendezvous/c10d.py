"""The protocol over a `TCPStore`. The node that hosts the store leads.

Reports go into one queue, and each node has a queue of its own for views, so nobody polls. A
`TCPStore` client never reconnects, and its calls to a frozen server ignore their time-out. Each
connection therefore lives on threads of its own, which are left behind when it breaks.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import threading
import uuid
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace
from torch.distributed import TCPStore

from ...config import Endpoint
from ...system import EVERY_ADDRESS, LOOPBACK, address_facing, is_loopback, is_this_machine, listen, start_thread
from ..protocol.messages import Message, Node, NodeStatus, Phase, Report, Status, View
from .heartbeats import Heartbeats
from .leadership import Leader
from .membership import JoinSpec, Membership, Outage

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


def serve_store(listener: socket.socket) -> TCPStore:
    """Hands a listening socket to a new store, which would otherwise bind every address."""
    host, port = listener.getsockname()[:2]
    host = host if is_loopback(host) else LOOPBACK
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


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
    """The store and the leader, on the node that has them."""

    def __init__(self, owner: C10dMembership, listener: socket.socket, liveness: Heartbeats) -> None:
        self._owner = owner
        self._server: Any = serve_store(listener)
        self._inbox = f"{owner.spec.job_id}/reports"
        self._mailboxes: dict[str, str] = {}
        self._leader = Leader(owner.spec.rules(owner.timeouts), owner.node.id, liveness, self._publish)
        self._leader.start()
        self._reader = start_thread("reports", self._read, _client(self._server.host, self._server.port, 60))

    def announce(self, node: Node) -> None:
        self._server.set(_HOST_KEY, msgspec.json.encode(_Host(self._owner.spec.job_id, node)))

    def close(self, job_is_over: bool) -> None:
        timeout = self._owner.timeouts.close
        if job_is_over:
            self._leader.alone.wait(timeout)  # The others have yet to read that it is.
        self._server.queue_push(self._inbox, _GOODBYE)
        self._reader.join(timeout)
        self._leader.stop(timeout)
        self._server.num_keys()  # A round trip, after which the last view has been passed on.
        self._server = None

    def _read(self, store: Any) -> None:
        while (data := _pop(store, self._inbox)) != _GOODBYE:
            self._owner.operations += 1
            with contextlib.suppress(msgspec.DecodeError):
                letter = msgspec.json.decode(data, type=_Letter)
                node_id = letter.report.node.id
                old, self._mailboxes[node_id] = self._mailboxes.get(node_id), letter.reply_to
                if old not in (None, letter.reply_to):
                    store.queue_push(old, _GOODBYE)
                    self._leader.greet(node_id)
                self._leader.hear(letter.report)

    def _publish(self, view: View, audience: Collection[str]) -> None:
        data = msgspec.json.encode(view)
        for node_id in audience:
            self._owner.operations += 1
            self._server.queue_push(self._mailboxes[node_id], data)


class _Link:
    """One connection to the store."""

    def __init__(self, job_id: str) -> None:
        self.mailbox = f"{job_id}/views/{uuid.uuid4().hex}"
        self.has_news = threading.Event()
        self.opened = threading.Event()
        """Set by the first view, which the leader sends once it has reached this node's beacon."""
        self.ended = threading.Event()
        self.trouble = ""

    def end(self, trouble: str = "") -> None:
        self.trouble = self.trouble or trouble
        for event in (self.ended, self.opened, self.has_news):
            event.set()


class C10dMembership(Membership):
    def __init__(self, spec: JoinSpec) -> None:
        super().__init__(spec)
        self._endpoint = Endpoint.parse_all(spec.endpoint, DEFAULT_PORT, "PET_RDZV_ENDPOINT")[0]
        if self._endpoint.host == "localhost":
            self._endpoint = Endpoint(LOOPBACK, self._endpoint.port)
        self.bind_host = self._endpoint.host if is_loopback(self._endpoint.host) else EVERY_ADDRESS
        self._hosting: _Hosting | None = None
        self._link = _Link(spec.job_id)
        self._leaving = threading.Event()
        self._job_is_over = False

    def leave(self) -> None:
        link = self._link
        self._leaving.set()
        self.post(NodeStatus(Status.LEFT))
        if link.opened.is_set():
            link.ended.wait(self.timeouts.heartbeat)
        link.end()
        self._keeper.join(self.timeouts.heartbeat)
        if self._hosting:
            self._hosting.close(self._job_is_over)
        self._liveness.close()

    def _connect(self) -> None:
        self._liveness = Heartbeats(self.node.id, self.bind_host, self.timeouts)
        self.node = replace(self.node, heartbeat_port=self._liveness.port)
        self._keeper = start_thread("c10d", self._stay_connected)

    def _send(self) -> None:
        self._link.has_news.set()

    def _stay_connected(self) -> None:
        pause = 0.02
        while not self._leaving.is_set():
            link = self._link = _Link(self.spec.job_id)
            try:
                self._host_if_due()
            except OSError as error:
                self._listener(Outage(f"cannot host the store at {self._endpoint}: {error.strerror}"))
            else:
                talker = start_thread("c10d-link", self._talk, link)
                if not link.opened.wait(self.timeouts.read):
                    link.end("it does not answer, or its node cannot connect back to this one")
                link.ended.wait()
                if not link.trouble:
                    talker.join(self.timeouts.heartbeat)
                else:
                    self._listener(Outage(f"cannot reach the store at {self._endpoint}: {link.trouble}"))
            self._leaving.wait(pause)
            pause = min(2 * pause, 0.5)

    def _host_if_due(self) -> None:
        due = self.spec.hosts_store
        if self._hosting or due is False or (due is None and not is_this_machine(self._endpoint.host)):
            return
        try:
            listener = listen(self.bind_host, self._endpoint.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return  # Another node on this machine was first. Connecting will tell.
            raise
        self._hosting = _Hosting(self, listener, self._liveness)

    def _talk(self, link: _Link) -> None:
        try:
            address = self._find_store()
            store = _client(address, self._endpoint.port, self.timeouts.read)
            self.operations += 2
            store.wait([_HOST_KEY], timedelta(seconds=self.timeouts.read))
            host = msgspec.json.decode(store.get(_HOST_KEY), type=_Host)
            if host.job_id != self.spec.job_id:
                return link.end("it belongs to another job or attempt")
            reader = start_thread(
                "c10d-views", self._read, link, _client(address, self._endpoint.port, self.timeouts.read)
            )
            watch = self._liveness.watch(host.node, lambda: link.end(f"{host.node.name} is gone"))
            try:
                self._write(link, store)
            finally:
                watch.cancel()
            reader.join(self.timeouts.heartbeat)
        except (OSError, RuntimeError, msgspec.DecodeError) as error:
            link.end(getattr(error, "strerror", None) or str(error).partition("\n")[0])

    def _find_store(self) -> str:
        """Resolves and tries the address first, since torch would retry for long and loudly."""
        with socket.create_connection((self._endpoint.host, self._endpoint.port), self.timeouts.heartbeat) as probe:
            address = str(probe.getpeername()[0])
        own = address_facing(address, self._endpoint.port)
        if is_loopback(own):
            own = self._endpoint.host  # Many machines resolve their own name to loopback.
        self.node = replace(self.node, host=self.spec.local_addr or own)
        if self._hosting:
            self._hosting.announce(self.node)
        return address

    def _write(self, link: _Link, store: Any) -> None:
        while not link.ended.is_set():
            link.has_news.clear()
            report = self._report()
            self.operations += 1
            store.queue_push(f"{self.spec.job_id}/reports", msgspec.json.encode(_Letter(report, link.mailbox)))
            if report.standing.status is Status.LEFT:
                store.queue_push(link.mailbox, _GOODBYE)
                return
            link.has_news.wait()

    def _read(self, link: _Link, store: Any) -> None:
        try:
            while (data := _pop(store, link.mailbox)) != _GOODBYE and not link.ended.is_set():
                self.operations += 1
                view = msgspec.json.decode(data, type=View)
                link.opened.set()
                self._job_is_over = view.phase is Phase.CLOSED
                self._deliver(view)
            link.end()
        except (RuntimeError, msgspec.DecodeError):
            link.end("the connection broke")
