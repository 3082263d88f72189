"""The protocol over etcd v3. Any node can lead, so the job depends on no single pod.

    PREFIX/JOB/job/leader   the leading node, under its lease
    PREFIX/JOB/job/view     under a longer lease of the leader's, which outlasts an election
    PREFIX/JOB/nodes/NAME   each node's report, under its lease. Only the leader watches these.
    PREFIX/JOB/secret       empty, and held by the node that writes the job's secret to the shared folder

Every key has a lease, so none outlives the job. One thread makes all the requests, and tells the loop what it sees.
etcd may have no login, so every value is sealed, and one that does not open is passed over.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import queue
import random
import threading
import time
from dataclasses import dataclass
from functools import cached_property

import msgspec
from msgspec.structs import replace

from ...config import Endpoint
from ...system.log import logger
from ...system.sockets import EVERY_ADDRESS, address_facing, bind_host_for, is_loopback
from ...system.threads import is_set_within, start_task, start_thread
from ..cipher import ForeignMessageError
from ..protocol.leader_io import Confirm, LeaderEvent, Publish, Resign
from ..protocol.messages import Node, Outage, Phase, Report, View
from ..protocol.roll_call import Suspected
from ..secret import SecretFile
from ..spec import JoinSpec
from .etcd_client import Change, Connection, EtcdError
from .heartbeats import HeartbeatServer, await_loss
from .leadership import Leadership, Mandate
from .membership import Membership, ViewCallback

DEFAULT_PORT = 2379
VIEW_LEASE_FACTOR = 3
_UNREADABLE = (ForeignMessageError, msgspec.DecodeError)


@dataclass
class _Term:
    """One spell as the leader. The loop decides views, and the thread publishes the newest."""

    decided: View | None = None
    published: View | None = None
    is_resigned: bool = False


class EtcdMembership(Membership):
    outage_spares_workers = True

    def __init__(self, spec: JoinSpec, listener: ViewCallback) -> None:
        super().__init__(spec, listener)
        self._endpoints = Endpoint.parse_all(spec.endpoint, DEFAULT_PORT)
        random.Random().shuffle(self._endpoints)  # Spreads the nodes over etcd's members.
        if spec.local_addr:
            self.bind_host = bind_host_for(spec.local_addr)
        elif not all(is_loopback(each.host) for each in self._endpoints):
            self.bind_host = EVERY_ADDRESS
        self._prefix = f"{spec.etcd_prefix.rstrip('/')}/{spec.job_id}/"
        self._leader_key, self._view_key = f"{self._prefix}job/leader", f"{self._prefix}job/view"
        self._heartbeats = HeartbeatServer(self.node.id, self.bind_host, self.timeouts)
        self._leadership: Leadership | None = None
        self._leader_watch: asyncio.Task[None] | None = None
        self._has_left = asyncio.Event()
        # What the loop tells the thread.
        self._inbox: queue.SimpleQueue[Change | EtcdError | None] = queue.SimpleQueue()
        self._leaving = threading.Event()
        self._is_posted = False
        self._dead_leader_entry: bytes | None = None
        # The thread's own.
        self._lease = self._view_lease = 0
        self._view: View | None = None
        self._term: _Term | None = None
        self._leader_entry: bytes | None = None
        self._is_locked_out = False
        self._node_ids: dict[str, str] = {}
        """By the key of each one's report, which does not show it: an id is all that a heartbeat server asks for."""
        self._abstains_until = 0.0
        start_thread("etcd", self._stay_connected)

    async def leave(self) -> None:
        await super().leave()
        await self._await_latecomers()
        if self._leadership and self._job_is_over:
            await self._leadership.outlast_the_others()
        self._leaving.set()
        self._stop_leading()
        self._watch_leader(None, None)
        self._heartbeats.close()  # First, since it is asked when the keys go.
        self._inbox.put(None)
        await is_set_within(self._has_left, self.timeouts.close)

    def _leading(self) -> Leadership | None:
        return self._leadership

    def _send(self) -> None:
        self._is_posted = False
        self._inbox.put(None)

    def _start_leading(self, term: _Term, inherited: View | None, reports: list[Report]) -> None:
        def perform(action: Publish | Confirm | Resign) -> None:
            if isinstance(action, Publish):
                term.decided = action.view
            elif isinstance(action, Resign) and not term.is_resigned:
                term.is_resigned = True
                logger.warning("this node steps down as the leader, since %s", action.why)
            self._inbox.put(None)

        if not self._leaving.is_set():
            mandate = Mandate(inherited, may_resign=self._may_resign)
            self._leadership = Leadership(self.spec, self.node.id, perform, mandate, reports)

    def _tell_leader(self, event: LeaderEvent) -> None:
        if self._leadership:
            self._leadership.tell(event)

    def _stop_leading(self) -> None:
        if self._leadership:
            self._leadership.close()
            self._leadership = None

    def _watch_leader(self, entry: bytes | None, leader: Node | None) -> None:
        async def watch(leader: Node) -> None:
            # A silent leader is left to its lease: this node may be the one that is cut off.
            if await await_loss(leader, self.timeouts):
                self._dead_leader_entry = entry
                self._inbox.put(None)

        if self._leader_watch:
            self._leader_watch.cancel()
        if leader and leader.id != self.node.id and not self._leaving.is_set():
            self._leader_watch = start_task("leader watch", watch(leader))

    # On the thread.

    @cached_property
    def _own_entry(self) -> bytes:
        return self.cipher.seal(self._leader_key, msgspec.json.encode(self.node))

    @property
    def _is_closed(self) -> bool:
        return self._view is not None and self._view.phase is Phase.CLOSED

    def _stay_connected(self) -> None:
        errors: list[EtcdError] = []
        for endpoint in itertools.cycle(self._endpoints):
            began = time.monotonic()
            try:
                etcd = Connection(endpoint, self.spec.etcd_credentials, self.timeouts.heartbeat)
                with contextlib.closing(etcd):
                    self._serve(etcd, endpoint)
            except EtcdError as error:
                worked = time.monotonic() - began > self.timeouts.silence
                errors = [*([] if worked else errors[-len(self._endpoints) :]), error]
            else:
                errors = []
            if len(errors) > len(self._endpoints):
                # Secrets may be rotated under a running job, which is then worth waiting for.
                hopeless = self._view is None and all(error.hopeless for error in errors)
                self._on_loop(self._listener, Outage(str(errors[-1]), hopeless))
                self._leaving.wait(0.25)
            if self._leaving.is_set():
                return self._on_loop(self._has_left.set)

    def _serve(self, etcd: Connection, endpoint: Endpoint) -> None:
        """Returns to leave, or to start afresh as a follower."""
        if isinstance(self.spec.secret, SecretFile) and self.secret is None:
            self._learn_secret(etcd, self.spec.secret)
            if self.secret is None:
                return
        inbox = self._inbox = queue.SimpleQueue()
        self._renew_leases(etcd)
        self._learn_address(endpoint)
        present = etcd.follow(f"{self._prefix}job/", inbox.put)
        self._is_posted = False
        for key in (self._view_key, self._leader_key):
            self._apply(Change(key, present.get(key)))
        renewal = time.monotonic() + self.timeouts.keep_alive_interval
        following_nodes = False
        while not self._leaving.is_set():
            if time.monotonic() >= renewal:
                self._renew_leases(etcd)
                renewal = time.monotonic() + self.timeouts.keep_alive_interval
            if self._term and self._term.is_resigned:
                etcd.revoke(self._lease)  # The leader's key goes with it.
                self._abstains_until = time.monotonic() + self.timeouts.silence
                return self._step_down()
            if self._leader_entry == self._own_entry:
                if not following_nodes:
                    self._lead(etcd.follow(f"{self._prefix}nodes/", inbox.put))
                    following_nodes = True
                self._publish_newest(etcd)
            else:
                self._step_down()
                if following_nodes:
                    return
            if self._is_locked_out:
                self._on_loop(self._listener, self._locked_out(f"{endpoint}{self._prefix}"))
                self._abstains_until = time.monotonic() + self.timeouts.silence  # Or it could lock that job out.
            self._post_newest(etcd)
            self._campaign(etcd)
            self._operations, etcd.requests = self._operations + etcd.requests, 0
            with contextlib.suppress(queue.Empty):
                self._apply(inbox.get(timeout=max(0, renewal - time.monotonic())))
                while True:
                    self._apply(inbox.get_nowait())
        if self._is_closed and self._view_lease:
            etcd.revoke(self._view_lease)
        etcd.revoke(self._lease)

    def _learn_secret(self, etcd: Connection, file: SecretFile) -> None:
        """Returns without it only to leave."""
        # The blob store may never answer, and the node's rules put a deadline on an outage.
        self._on_loop(self._listener, Outage(f"this node is reading the job's secret from {file.path}"))
        pause = 0.02
        while True:
            try:
                self.secret, why = file.read() or self._make_secret(etcd, file), file.explain()
            except EtcdError:
                raise
            except Exception as error:
                why = file.explain(error)
            if self.secret:
                return
            self._on_loop(self._listener, Outage(why))
            if self._leaving.wait(pause := min(2 * pause, 0.5)):
                return

    def _make_secret(self, etcd: Connection, file: SecretFile) -> str | None:
        """etcd picks the writer, since this backend is also for blob stores that have no exclusive write."""
        key, lease = f"{self._prefix}secret", etcd.grant(math.ceil(VIEW_LEASE_FACTOR * self.timeouts.silence))
        try:
            return file.read_or_make(exclusive=False) if etcd.put(key, b"", lease, only_if=Change(key, None)) else None
        finally:
            etcd.revoke(lease)

    def _learn_address(self, endpoint: Endpoint) -> None:
        if not self.node.heartbeat_port:
            try:
                host = self.spec.local_addr or address_facing(endpoint.host, endpoint.port)
            except OSError as error:
                raise EtcdError(f"cannot reach etcd at the address {endpoint}: {error.strerror}") from None
            host = self.bind_host if self.bind_host != EVERY_ADDRESS else host
            self.node = replace(self.node, host=host, heartbeat_port=self._heartbeats.port)

    def _renew_leases(self, etcd: Connection) -> None:
        if not (self._lease and etcd.renew(self._lease)):
            self._lease, self._is_posted = etcd.grant(math.ceil(self.timeouts.silence)), False
        if self._term and self._view_lease and not etcd.renew(self._view_lease):
            self._view_lease, self._term.published = 0, None

    def _apply(self, news: Change | EtcdError | None) -> None:
        if isinstance(news, EtcdError):
            raise news
        if news is None:
            return
        self._operations += 1
        if news.key == self._leader_key:
            leader = self._open_leader(news.value) if news.value else None
            self._leader_entry, self._is_locked_out = news.value, bool(news.value and not leader)
            self._on_loop(self._watch_leader, news.value, leader)
        elif news.key == self._view_key and news.value:
            with contextlib.suppress(*_UNREADABLE):
                self._view = msgspec.json.decode(self.cipher.open_newest(news.key, news.value), type=View)
                self._on_loop(self._deliver, self._view)
        elif self._term and news.key.startswith(f"{self._prefix}nodes/"):
            if not news.value and news.key in self._node_ids:
                self._on_loop(self._tell_leader, Suspected(self._node_ids[news.key]))
            elif news.value and (report := self._open_report(news.key, news.value)):
                self._on_loop(self._tell_leader, report)

    def _open_leader(self, entry: bytes) -> Node | None:
        with contextlib.suppress(*_UNREADABLE):
            return msgspec.json.decode(self.cipher.open(self._leader_key, entry), type=Node)
        return None

    def _open_report(self, key: str, entry: bytes) -> Report | None:
        with contextlib.suppress(*_UNREADABLE):
            report = msgspec.json.decode(self.cipher.open_newest(key, entry), type=Report)
            self._node_ids[key] = report.node.id
            return report
        return None

    def _campaign(self, etcd: Connection) -> None:
        entry = self._leader_entry
        is_vacant = entry is None or entry == self._dead_leader_entry
        if is_vacant and not self._is_closed and time.monotonic() >= self._abstains_until:
            etcd.put(self._leader_key, self._own_entry, self._lease, only_if=Change(self._leader_key, entry))
            self._leader_entry = b""  # The watch will tell who won.

    def _post_newest(self, etcd: Connection) -> None:
        if not self._is_posted:
            self._is_posted = True  # Before the report is read, so that a newer one is not missed.
            key = f"{self._prefix}nodes/{self.cipher.derive(f'report of {self.node.id}')[:16]}"
            etcd.put(key, self.cipher.seal(key, msgspec.json.encode(self._report())), self._lease)

    def _lead(self, entries: dict[str, bytes]) -> None:
        if self._term is None:
            self._term = _Term()
            reports = [report for key, entry in entries.items() if (report := self._open_report(key, entry))]
            self._on_loop(self._start_leading, self._term, self._view, reports)
        else:
            for key, entry in entries.items():
                self._apply(Change(key, entry))

    def _step_down(self) -> None:
        if self._term:
            self._term, self._view_lease = None, 0
            self._on_loop(self._stop_leading)

    def _publish_newest(self, etcd: Connection) -> None:
        if (term := self._term) and (view := term.decided) and view != term.published:
            self._view_lease = self._view_lease or etcd.grant(math.ceil(VIEW_LEASE_FACTOR * self.timeouts.silence))
            data = self.cipher.seal(self._view_key, msgspec.json.encode(view))
            etcd.put(self._view_key, data, self._view_lease, only_if=Change(self._leader_key, self._own_entry))
            term.published = view
