"""A node's side of the protocol, behind torch's `RendezvousHandler`.

torchrun uses the blocking methods of that interface. Our agent must not block, so it listens for
views and calls `offer`, `enter` and `report`, of which those methods are made.
"""

from __future__ import annotations

import socket
import threading
import time
import uuid
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from ...system import listen
from ..protocol.messages import Failure, NodeStatus, Offer, Phase, Stack, Status, View
from .c10d import serve_store
from .membership import Listener, Membership, Outage


class Rendezvous(RendezvousHandler):
    def __init__(self, membership: Membership, listener: Listener | None = None) -> None:
        self.membership = membership
        self._listener = listener
        self._offer: Offer | None = None
        self._spare_listener: socket.socket | None = None
        self._round_id: str | None = None
        self._round_store: TCPStore | None = None
        self._changed = threading.Condition()
        self._view = View()
        self._outage: Outage | None = None
        self._outage_began = 0.0
        self._has_left = False
        membership.start(self._on_update)

    def offer(
        self,
        nproc: int = 1,
        services: dict[str, Any] | None = None,
        failure: Failure | None = None,
        stacks: tuple[Stack, ...] = (),
    ) -> None:
        """Ends this node's part in any round, saying what went wrong there, and asks for the next."""
        self._release()
        self._spare_listener = listen(self.membership.bind_host)
        self._offer = Offer(uuid.uuid4().hex[:12], nproc, self._spare_listener.getsockname()[1], services or {})
        self.membership.post(NodeStatus(Status.READY, self._offer, failure, stacks))

    def is_invited(self, view: View) -> bool:
        return view.phase is Phase.RUNNING and self._round_id is None and view.rank_of(self._offer) is not None

    def is_spent(self, view: View) -> bool:
        """Whether the round of this node's offer is over, with more to come."""
        if view.phase.is_ending:
            return False
        if self._round_id is not None:
            return view.phase is not Phase.RUNNING or view.round_id != self._round_id
        return view.phase is not Phase.RUNNING and view.rank_of(self._offer) is not None

    def enter(self, view: View) -> tuple[int, RendezvousStoreInfo]:
        """Gives this node's rank and the workers' store, which is new in every round."""
        rank = view.rank_of(self._offer)
        assert rank is not None and self._spare_listener is not None, "enter() needs an invitation"
        if rank == 0:
            self._round_store = serve_store(self._spare_listener)
        self._spare_listener.close()
        self._round_id = view.round_id
        self.report(Status.RUNNING)
        return rank, RendezvousStoreInfo(view.members[0].node.host, view.members[0].offer.store_port)

    def report(self, status: Status, failure: Failure | None = None) -> None:
        self.membership.post(NodeStatus(status, self._offer, failure))

    def hopeless_outage(self) -> str | None:
        """Why this node should give up reaching the job, if it should."""
        outage, limit = self._outage, self.membership.timeouts.join
        if outage and outage.hopeless:
            return outage.why
        if outage and time.monotonic() - self._outage_began >= limit:
            return f"Gave up after join_timeout={limit:g} s: {outage.why}"
        return None

    def leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            self.membership.leave()

    def close(self) -> None:
        self.leave()
        self._release()

    def _release(self) -> None:
        if self._spare_listener:
            self._spare_listener.close()
        self._round_id = self._round_store = None

    def _on_update(self, update: View | Outage) -> None:
        with self._changed:
            if isinstance(update, View):
                self._view, self._outage = update, None
            else:
                if self._outage is None:
                    self._outage_began = time.monotonic()
                self._outage = update
            self._changed.notify_all()
        if self._listener:
            self._listener(update)

    # torch's interface

    def get_backend(self) -> str:
        return self.membership.spec.backend

    def get_run_id(self) -> str:
        return self.membership.spec.job_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        self.offer()
        view = self._await_invitation()
        rank, address = self.enter(view)
        timeout = timedelta(seconds=self.membership.timeouts.join)
        store = PrefixStore("agents", TCPStore(address.master_addr, address.master_port, timeout=timeout))
        return RendezvousInfo(store, rank, len(view.members), address)

    def _await_invitation(self) -> View:
        with self._changed:
            while not self.is_invited(view := self._view):
                if view.phase.is_ending:
                    if view.cause:
                        raise RendezvousTimeoutError(view.cause.headline)
                    raise RendezvousGracefulExitError("The job ended without this node.")
                if why := self.hopeless_outage():
                    raise RendezvousConnectionError(why)
                if self.is_spent(view):
                    self.offer()
                self._changed.wait(self.membership.timeouts.keep_alive_interval)
            return view

    def num_nodes_waiting(self) -> int:
        """torchrun starts a new round when this is not zero, so a lost node counts too."""
        return int(self.is_spent(self._view))

    def is_closed(self) -> bool:
        return self._view.phase is Phase.CLOSED

    def set_closed(self) -> None:
        self.report(Status.STORED)
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed() or self._outage, self.membership.timeouts.close)

    def shutdown(self) -> bool:
        if self._round_id is not None or self._view.phase.is_ending:  # A spare has no say.
            self.set_closed()
        self.close()
        return self.is_closed()
