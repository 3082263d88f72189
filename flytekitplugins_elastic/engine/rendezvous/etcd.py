"""The protocol over etcd v3. Any node can lead, so the job depends on no single pod.

    PREFIX/JOB/job/leader   the leading node, under its lease
    PREFIX/JOB/job/view     under a longer lease of the leader's, which outlasts an election
    PREFIX/JOB/nodes/ID     each node's report, under its lease. Only the leader watches these.

Every key has a lease, so none outlives the job. One thread makes all the requests.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import random
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future

import msgspec
from msgspec.structs import replace

from ...config import Endpoint
from ...system import EVERY_ADDRESS, address_facing, is_loopback, start_thread
from ..protocol.messages import Node, Phase, Report, View
from .etcd_client import Change, Connection, Credentials, EtcdError
from .heartbeats import Heartbeats
from .leadership import Leader
from .membership import JoinSpec, Membership, Outage

DEFAULT_PORT = 2379
DEFAULT_PREFIX = "/flyte-elastic"
VIEW_LEASE_FACTOR = 3


class EtcdMembership(Membership):
    outage_spares_workers = True

    def __init__(self, spec: JoinSpec) -> None:
        super().__init__(spec)
        self._endpoints = Endpoint.parse_all(spec.endpoint, DEFAULT_PORT)
        random.Random().shuffle(self._endpoints)  # Spreads the nodes over etcd's members.
        on_loopback = (
            is_loopback(spec.local_addr) if spec.local_addr else all(is_loopback(e.host) for e in self._endpoints)
        )
        if not on_loopback:
            self.bind_host = EVERY_ADDRESS
        self._prefix = f"{str(spec.configs.get('etcd_prefix', DEFAULT_PREFIX)).rstrip('/')}/{spec.job_id}/"
        self._leader_key, self._view_key = f"{self._prefix}job/leader", f"{self._prefix}job/view"
        self._inbox: queue.SimpleQueue[Change | EtcdError | None] = queue.SimpleQueue()
        self._leaving = threading.Event()
        self._lease = self._view_lease = 0
        self._is_posted = False
        self._view: View | None = None
        self._leading: Leader | None = None
        self._decided: View | None = None
        self._published: View | None = None
        self._leader_entry: bytes | None = None
        self._dead_leader_entry: bytes | None = None
        self._leader_watch: Future[None] = Future()

    def leave(self) -> None:
        if self._leading and self._job_is_over:
            self._leading.alone.wait(self.timeouts.close)  # The others have yet to read that it is.
        self._liveness.close()  # First, since the beacon is asked when the keys go.
        self._leaving.set()
        self._inbox.put(None)
        self._thread.join(self.timeouts.close)

    @property
    def _job_is_over(self) -> bool:
        return self._view is not None and self._view.phase is Phase.CLOSED

    @property
    def _own_entry(self) -> bytes:
        return msgspec.json.encode(self.node)

    def _connect(self) -> None:
        self._liveness = Heartbeats(self.node.id, self.bind_host, self.timeouts)
        self._thread = start_thread("etcd", self._stay_connected)

    def _send(self) -> None:
        self._is_posted = False
        self._inbox.put(None)

    def _stay_connected(self) -> None:
        errors: list[EtcdError] = []
        for endpoint in itertools.cycle(self._endpoints):
            began = time.monotonic()
            try:
                credentials = Credentials.find(endpoint, self.spec.configs)
                with contextlib.closing(Connection(endpoint, credentials, self.timeouts.heartbeat)) as etcd:
                    self._serve(etcd, endpoint)
            except EtcdError as error:
                worked = time.monotonic() - began > self.timeouts.silence
                errors = [*([] if worked else errors[-len(self._endpoints) :]), error]
            if len(errors) > len(self._endpoints):
                # Secrets may be rotated under a running job, which is then worth waiting for.
                hopeless = self._view is None and all(error.hopeless for error in errors)
                self._listener(Outage(str(errors[-1]), hopeless))
                self._leaving.wait(0.25)
            if self._leaving.is_set():
                return self._step_down()

    def _serve(self, etcd: Connection, endpoint: Endpoint) -> None:
        """Returns to leave, or to start afresh as a follower."""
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
            if self._leader_entry == self._own_entry:
                if not following_nodes:
                    self._lead(etcd.follow(f"{self._prefix}nodes/", inbox.put))
                    following_nodes = True
                self._publish_newest(etcd)
            else:
                self._step_down()
                if following_nodes:
                    return
            self._post_newest(etcd)
            self._campaign(etcd)
            self.operations, etcd.requests = self.operations + etcd.requests, 0
            with contextlib.suppress(queue.Empty):
                self._apply(inbox.get(timeout=max(0, renewal - time.monotonic())))
                while True:
                    self._apply(inbox.get_nowait())
        if self._job_is_over and self._view_lease:
            etcd.revoke(self._view_lease)
        etcd.revoke(self._lease)

    def _learn_address(self, endpoint: Endpoint) -> None:
        if not self.node.heartbeat_port:
            try:
                host = self.spec.local_addr or address_facing(endpoint.host, endpoint.port)
            except OSError as error:
                raise EtcdError(f"cannot reach etcd at the address {endpoint}: {error.strerror}") from None
            host = self.bind_host if self.bind_host != EVERY_ADDRESS else host
            self.node = replace(self.node, host=host, heartbeat_port=self._liveness.port)

    def _renew_leases(self, etcd: Connection) -> None:
        if not (self._lease and etcd.renew(self._lease)):
            self._lease, self._is_posted = etcd.grant(math.ceil(self.timeouts.silence)), False
        if self._view_lease and not etcd.renew(self._view_lease):
            self._view_lease, self._published = 0, None

    def _apply(self, news: Change | EtcdError | None) -> None:
        if isinstance(news, EtcdError):
            raise news
        if news is None:
            return
        self.operations += 1
        with contextlib.suppress(msgspec.DecodeError):
            if news.key == self._view_key and news.value:
                self._view = msgspec.json.decode(news.value, type=View)
                self._deliver(self._view)
            elif news.key == self._leader_key:
                self._leader_changed(news.value)
            elif self._leading and news.key.startswith(f"{self._prefix}nodes/"):
                if news.value:
                    self._leading.hear(msgspec.json.decode(news.value, type=Report))
                else:
                    self._leading.suspect(news.key.rpartition("/")[2])

    def _leader_changed(self, entry: bytes | None) -> None:
        self._leader_entry = entry
        self._leader_watch.cancel()
        if entry and entry != self._own_entry:

            def on_death() -> None:
                self._dead_leader_entry = entry
                self._inbox.put(None)

            # A silent leader is left to its lease: this node may be the one that is cut off.
            leader = msgspec.json.decode(entry, type=Node)
            self._leader_watch = self._liveness.watch(leader, on_lost=on_death, ignore_silence=True)

    def _campaign(self, etcd: Connection) -> None:
        entry = self._leader_entry
        if not self._job_is_over and (entry is None or entry == self._dead_leader_entry):
            etcd.put(self._leader_key, self._own_entry, self._lease, only_if=Change(self._leader_key, entry))
            self._leader_entry = b""  # The watch will tell who won.

    def _post_newest(self, etcd: Connection) -> None:
        if not self._is_posted:
            self._is_posted = True  # Before the report is read, so that a newer one is not missed.
            etcd.put(f"{self._prefix}nodes/{self.node.id}", msgspec.json.encode(self._report()), self._lease)

    def _lead(self, entries: dict[str, bytes]) -> None:
        if self._leading is None:
            self._decided = self._published = None
            self._leading = Leader(self.spec.rules(self.timeouts), self.node.id, self._liveness, self._publish)
            reports = []
            for entry in entries.values():
                with contextlib.suppress(msgspec.DecodeError):
                    reports.append(msgspec.json.decode(entry, type=Report))
            self._leading.start(self._view, reports)
        else:
            for key, entry in entries.items():
                self._apply(Change(key, entry))

    def _step_down(self) -> None:
        if self._leading:
            self._leading.stop(self.timeouts.close)
            self._leading, self._view_lease = None, 0

    def _publish(self, view: View, _: Collection[str]) -> None:
        self._decided = view
        self._inbox.put(None)

    def _publish_newest(self, etcd: Connection) -> None:
        view = self._decided
        if view and view != self._published:
            self._view_lease = self._view_lease or etcd.grant(math.ceil(VIEW_LEASE_FACTOR * self.timeouts.silence))
            data = msgspec.json.encode(view)
            etcd.put(self._view_key, data, self._view_lease, only_if=Change(self._leader_key, self._own_entry))
            self._published = view
