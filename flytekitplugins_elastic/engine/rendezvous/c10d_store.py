"""The protocol over a `TCPStore`: the side that hosts it and leads, and one connection to it.

Reports go into one queue, and each node has a queue of its own for views, so nobody polls. A
`TCPStore` client never reconnects, and its calls to a frozen server ignore their time-out. Each
connection therefore lives on threads of its own, which are left behind when it breaks.

Anyone can read and write the store, so all but the job's id is sealed, and what does not open is passed over.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec

from ...config import Endpoint
from ...system.threads import is_set_within, loop_caller, start_thread
from ..cipher import Cipher, ForeignMessageError
from ..protocol.leader_io import Confirm, Publish, Reconnected, Resign
from ..protocol.messages import Message, Node, Report, Stage, View
from ..spec import JoinSpec
from .leadership import Leadership, Mandate
from .store_clients import open_client
from .stores import serve_store

_HOST_KEY = "flyte-elastic/host"
_GOODBYE = b""


class Greeting(Message, frozen=True):
    job_id: str
    sealed_host: bytes

    def host(self, cipher: Cipher) -> Node | None:
        """None if it has another key."""
        try:
            return msgspec.json.decode(cipher.open(_HOST_KEY, self.sealed_host), type=Node)
        except ForeignMessageError:
            return None


class _Letter(Message, frozen=True):
    report: Report
    reply_to: str


class StoreHost:
    """The store is in this process, so it answers at once."""

    def __init__(
        self,
        spec: JoinSpec,
        cipher: Cipher,
        node_id: str,
        listener: socket.socket,
        mandate: Mandate,
        on_doubt: Callable[[Confirm | Resign], None],
        voters: Collection[str] = (),
    ) -> None:
        """It leads only once most of `voters` have reported to it."""
        self.operations, self.port = 0, int(listener.getsockname()[1])
        self._spec, self._cipher, self._on_doubt, self._voters = spec, cipher, on_doubt, set(voters)
        self._server: Any = serve_store(listener)
        self._inbox = _inbox_of(cipher, node_id)
        self._mailboxes: dict[str, str] = {}
        self._early_reports: dict[str, Report] = {}
        self._start_leading = partial(Leadership, spec, node_id, self._perform, mandate, self._early_reports.values())
        self.leadership = None if voters else self._start_leading()
        self._on_loop, self._has_read_all = loop_caller(), asyncio.Event()
        start_thread("c10d-reports", self._read, open_client(Endpoint(self._server.host, self.port), 60))

    def announce(self, node: Node) -> None:
        greeting = Greeting(self._spec.job_id, self._cipher.seal(_HOST_KEY, msgspec.json.encode(node)))
        self._server.set(_HOST_KEY, msgspec.json.encode(greeting))

    async def until_views_are_read(self) -> None:
        """By the nodes that are in the job. A silent one is waited for no longer than `heartbeat_timeout`."""

        def mailboxes() -> list[str]:
            return [self._mailboxes[node_id] for node_id in self.leadership.followers] if self.leadership else []

        for mailbox in mailboxes():
            self._server.queue_push(mailbox, b"?")  # A node takes this, and passes it over, once it has read the rest.
        deadline = time.monotonic() + self._spec.timeouts.heartbeat
        while any(map(self._server.queue_len, mailboxes())) and time.monotonic() < deadline:
            await asyncio.sleep(0.002)

    async def close(self, with_the_others: bool = False) -> None:
        if with_the_others and self.leadership:
            await self.leadership.outlast_the_others()
        self._push(self._inbox, _GOODBYE)
        await is_set_within(self._has_read_all, self._spec.timeouts.close)
        if self.leadership:
            self.leadership.close()
        for mailbox in self._mailboxes.values():  # Or torch would print a trace on each node.
            self._push(mailbox, _GOODBYE)
        self._server.num_keys()  # A round trip, after which the last view has been passed on.
        self._server = None

    def _read(self, store: Any) -> None:
        for data in _messages(store, self._inbox, self._cipher):
            with contextlib.suppress(msgspec.DecodeError):
                self._on_loop(self._hear, msgspec.json.decode(data, type=_Letter))
        self._on_loop(self._has_read_all.set)

    def _hear(self, letter: _Letter) -> None:
        self.operations += 1
        node_id = letter.report.node.id
        old, self._mailboxes[node_id] = self._mailboxes.get(node_id), letter.reply_to
        if has_reconnected := old not in (None, letter.reply_to):
            self._push(old, _GOODBYE)
        if self.leadership:
            if has_reconnected:
                self.leadership.tell(Reconnected(node_id))
            self.leadership.tell(letter.report)
        else:
            self._early_reports[node_id] = letter.report
            if 2 * len(self._voters & self._early_reports.keys()) > len(self._voters):
                self.leadership = self._start_leading()

    def _perform(self, action: Publish | Confirm | Resign) -> None:
        if not isinstance(action, Publish):
            return self._on_doubt(action)
        data = msgspec.json.encode(action.view)
        for node_id in action.audience:
            self.operations += 1
            self._push(self._mailboxes[node_id], data)

    def _push(self, queue: str, data: bytes) -> None:
        self._server.queue_push(queue, self._cipher.seal(queue, data))


class StoreConnection:
    """One connection to the store."""

    def __init__(self, on_view: Callable[[View], None]) -> None:
        self._on_view, self._on_loop = on_view, loop_caller()
        self._mailbox = f"views/{uuid.uuid4().hex}"
        self._outbox: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self.is_connected = self.is_locked_out = False
        self.opened = asyncio.Event()
        """Set by the first view, which the leader sends once this node's heartbeat server has answered."""
        self.ended = asyncio.Event()
        self.trouble = ""

    def start(self, cipher: Cipher, host: Node, writing: Any, reading: Any) -> None:
        self._cipher, self._inbox, self.is_connected = cipher, _inbox_of(cipher, host.id), True
        start_thread("c10d-write", self._write, writing)
        start_thread("c10d-views", self._read, reading)

    def send(self, report: Report) -> None:
        self._push(self._inbox, msgspec.json.encode(_Letter(report, self._mailbox)))
        if report.status.stage is Stage.LEFT:
            self._push(self._mailbox, _GOODBYE)
            self._outbox.put(None)

    def end(self, trouble: str = "") -> None:
        if not self.ended.is_set():
            if self.is_connected:  # Or its reader would wait for as long as the store lives.
                self._push(self._mailbox, _GOODBYE)
            self.trouble, self.is_connected = trouble, False
            self._outbox.put(None)
            self.opened.set()
            self.ended.set()

    def _push(self, queue: str, data: bytes) -> None:
        """Sealed on the loop, so that what an earlier link has yet to send counts as older."""
        self._outbox.put((queue, self._cipher.seal(queue, data)))

    def _take(self, view: View) -> None:
        if not self.ended.is_set():
            self.opened.set()
            self._on_view(view)

    # On threads.

    def _write(self, store: Any) -> None:
        try:
            while item := self._outbox.get():
                store.queue_push(*item)
        except RuntimeError:
            self._on_loop(self.end, "the connection broke")

    def _read(self, store: Any) -> None:
        with contextlib.suppress(RuntimeError, msgspec.DecodeError):
            for data in _messages(store, self._mailbox, self._cipher):
                if self.ended.is_set():
                    break
                self._on_loop(self._take, msgspec.json.decode(data, type=View))
        self._on_loop(self.end, "the connection broke")


def resolve(endpoint: Endpoint, timeout: float) -> Endpoint:
    """Gives the address that takes connections. It is tried first, since torch would retry for long and loudly."""
    with socket.create_connection((endpoint.host, endpoint.port), timeout) as probe:
        return Endpoint(str(probe.getpeername()[0]), endpoint.port)


def connect(address: Endpoint, timeout: float) -> tuple[Greeting, Any, Any]:
    """It blocks, and gives a client for each of a link's threads."""
    writing, reading = (open_client(address, timeout) for _ in range(2))
    writing.wait([_HOST_KEY], timedelta(seconds=timeout))
    return msgspec.json.decode(writing.get(_HOST_KEY), type=Greeting), writing, reading


def _inbox_of(cipher: Cipher, host_id: str) -> str:
    """Each host has its own, so that no report to an earlier host opens there."""
    return f"reports/{cipher.derive(f'reports to {host_id}')}"


def _messages(store: Any, queue: str, cipher: Cipher) -> Iterator[bytes]:
    while True:
        try:
            data = cipher.open_newest(queue, bytes(store.queue_pop(queue)))
        except ForeignMessageError:
            continue
        except RuntimeError as error:
            if "wait timeout" in str(error):
                continue
            raise
        if data == _GOODBYE:
            return
        yield data
