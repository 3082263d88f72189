"""Any other handler in torch's registry, made to look like one of our backends.

The handler decides who is in each round. The round's own store carries the offers, the first
failure and the end of the job. Like torchrun this polls, and a lost node costs a restart.
"""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace
from torch.distributed import PrefixStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousParameters,
    rendezvous_handler_registry,
)

from ...config import BUILT_IN_BACKENDS, Timeouts
from ...system import EVERY_ADDRESS, LOOPBACK, start_thread
from ..protocol.leader import SYMPTOM_PATIENCE
from ..protocol.messages import Failure, Member, Message, Phase, Status, View
from .membership import JoinSpec, Membership, Outage

POLL_INTERVAL = 0.1

HandlerCreator = Callable[[RendezvousParameters], RendezvousHandler]


def find_creator(backend: str) -> HandlerCreator:
    registered = rendezvous_handler_registry._registry  # It has no public look-up.
    if backend not in registered:
        names = ", ".join(sorted({*registered, *BUILT_IN_BACKENDS}))
        raise ValueError(f"rdzv_backend={backend!r} is not in torch's handler registry: register it, or use {names}.")
    return registered[backend]


class _Arrival(Message, frozen=True):
    member: Member
    restarts: int


class _Blame(Message, frozen=True):
    node_id: str
    failure: Failure


class TorchAdapter(Membership):
    def __init__(self, spec: JoinSpec, create: HandlerCreator) -> None:
        super().__init__(spec, Timeouts())
        local = spec.local_addr == LOOPBACK
        self.bind_host = LOOPBACK if local else EVERY_ADDRESS
        self.node = replace(self.node, host=spec.local_addr or socket.getfqdn())
        self._create = create
        self._news = threading.Event()
        self._leaving = False
        self._view = View()

    def leave(self) -> None:
        self._leaving = True
        self._news.set()
        self._thread.join(self.timeouts.close)

    def _connect(self) -> None:
        self._thread = start_thread("handler", self._run)

    def _send(self) -> None:
        self._news.set()

    def _run(self) -> None:
        spec = self.spec
        arguments = spec.backend, spec.endpoint, spec.job_id, spec.nodes.min, spec.nodes.max, spec.local_addr
        try:
            handler = self._create(RendezvousParameters(*arguments, **spec.configs))
            while self._await(self._has_new_offer):
                store = self._join(handler)
                if self._follow(handler, store):
                    self._close(store)
                    handler.shutdown()
                    return
        except Exception as error:
            self._listener(Outage(f"The {spec.backend} rendezvous failed: {error!r}", hopeless=True))

    def _has_new_offer(self) -> bool:
        return self._standing.status is Status.READY and self._view.rank_of(self._standing.offer) is None

    def _await(self, condition: Callable[[], object]) -> bool:
        while not condition():
            if self._leaving:
                return False
            self._news.wait(POLL_INTERVAL)
            self._news.clear()
        return True

    def _show(self, **changes: object) -> None:
        self._view = replace(self._view, **changes)
        self._listener(self._view)

    def _join(self, handler: RendezvousHandler) -> Any:
        info = handler.next_rendezvous()
        assert self._standing.offer is not None
        # Some handlers give out the same store in every round.
        generation = (info.store.add("flyte-elastic/arrivals", 1) - 1) // info.world_size
        store = PrefixStore(f"flyte-elastic/{generation}", info.store)
        own = _Arrival(Member(self.node, self._standing.offer), self._view.restarts)
        store.set(f"arrival/{info.rank}", msgspec.json.encode(own).decode())
        arrivals = [msgspec.json.decode(store.get(f"arrival/{i}"), type=_Arrival) for i in range(info.world_size)]
        members = tuple(arrival.member for arrival in arrivals)
        restarts = max(arrival.restarts for arrival in arrivals)
        number = self._view.round + 1
        self._show(phase=Phase.RUNNING, round=number, round_id=members[0].offer.id, members=members, restarts=restarts)
        return store

    def _follow(self, handler: RendezvousHandler, store: Any) -> bool:
        """Watches one round, and tells whether it was the last."""
        members = self._view.members
        failed_at: float | None = None
        counted = False
        while not self._leaving:
            standing = self._standing
            failure = standing.failure if standing.status is Status.FAILED else None
            if failure:
                failed_at = failed_at or time.monotonic()
                if not failure.symptom or time.monotonic() - failed_at > SYMPTOM_PATIENCE:
                    store.compare_set("blame", "", msgspec.json.encode(_Blame(self.node.id, failure)).decode())
            if store.check(["blame"]):
                return self._charge(msgspec.json.decode(store.get("blame"), type=_Blame))
            if standing.status is Status.DONE and not counted:
                counted = True
                if store.add("done", 1) == len(members):
                    store.set("all done", "1")
            if counted and store.check(["all done"]):
                self._show(phase=Phase.CLOSING, cause=None, writer=members[0].node.id)
                return True
            if len(members) < self.spec.nodes.max and handler.num_nodes_waiting() and not counted:
                self._show(phase=Phase.STOPPING, reason="a node joined", cause=None)
                return False
            self._news.wait(POLL_INTERVAL)
            self._news.clear()
        return False

    def _charge(self, blame: _Blame) -> bool:
        reason, cause = blame.failure.headline, blame.failure
        if self._view.restarts >= self.spec.max_restarts:
            self._show(phase=Phase.CLOSING, reason=reason, cause=cause, writer=blame.node_id)
            return True
        self._show(phase=Phase.STOPPING, reason=reason, cause=cause, restarts=self._view.restarts + 1)
        return False

    def _close(self, store: Any) -> None:
        if self._view.writer == self.node.id:
            if not self._await(lambda: self._standing.status is Status.STORING):
                return
            self._show(phase=Phase.STORING)
            if not self._await(lambda: self._standing.status is Status.STORED):
                return
            store.set("stored", "1")
        elif not self._await(lambda: store.check(["stored"])):
            return
        # Any node may be hosting the store, so each waits a little for the others to have read it.
        deadline = time.monotonic() + self.timeouts.close
        try:
            store.add("read", 1)
            self._await(lambda: store.add("read", 0) >= len(self._view.members) or time.monotonic() > deadline)
        except RuntimeError:
            pass  # Its host saw that all had, and went.
        self._show(phase=Phase.CLOSED)
