"""A node's side of the protocol behind torch's `RendezvousHandler`, for torchrun's own agent."""

from __future__ import annotations

import contextvars
import os
import socket
import threading
import time
from datetime import timedelta

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from ...config import LONGEST_WAIT, NodeRange, check_rdzv_configs
from ...system.log import logger
from ...system.threads import LoopThread, on_crash
from ..protocol.messages import JobCounters, NodeStatus, Outage, Phase, Stage, View
from ..protocol.node import KNOCK_INTERVAL
from ..protocol.seat import Seat
from ..secret import given_secret
from ..spec import JoinSpec
from .backends import open_membership
from .stores import RoundStore


def handler_for_torchrun(parameters: RendezvousParameters) -> Rendezvous:
    check_rdzv_configs(parameters.backend, parameters.config)
    if not parameters.endpoint:
        raise ValueError(f"The {parameters.backend} backend needs --rdzv-endpoint=host:port.")
    spec = JoinSpec(
        job_id=parameters.run_id,
        nodes=NodeRange(parameters.min_nodes, parameters.max_nodes),
        name=f"{socket.gethostname()}-{os.getpid()}",
        backend=parameters.backend,
        endpoint=parameters.endpoint,
        local_addr=parameters.local_addr,
        secret=given_secret(os.environ),
    )
    return Rendezvous(spec.configured(parameters.config, os.environ))


class Rendezvous(RendezvousHandler):
    def __init__(self, spec: JoinSpec) -> None:
        self._spec = spec
        self._changed = threading.Condition()
        self._view, self._status, self._counters = View(), NodeStatus(Stage.PREPARING), JobCounters()
        self._has_view = False
        self._outage: Outage | None = None
        self._outage_began = 0.0
        self._seat: Seat | None = None
        self._store: RoundStore | None = None
        self._is_closed = False
        contextvars.copy_context().run(self._join)

    def get_backend(self) -> str:
        return self._spec.backend

    def get_run_id(self) -> str:
        return self._spec.job_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        if self._seat is None:
            self._outwait_earlier_run()
        view, rank = self._enter_round()
        address = RendezvousStoreInfo(view.members[0].node.host, view.members[0].offer.store_port)
        timeout = timedelta(seconds=min(self._spec.timeouts.join, LONGEST_WAIT))
        store = PrefixStore("agents", TCPStore(address.master_addr, address.master_port, timeout=timeout))
        return RendezvousInfo(store, rank, len(view.members), address)

    def num_nodes_waiting(self) -> int:
        """torchrun starts a new round when this is not zero, so a lost node counts too."""
        return int(self._seat is not None and self._seat.is_spent(self._view))

    def is_closed(self) -> bool:
        return self._view.phase is Phase.CLOSED

    def set_closed(self) -> None:
        with self._changed:
            self._post(NodeStatus(Stage.STORED, self._status.offer))
            self._changed.wait_for(lambda: self.is_closed() or self._outage, self._spec.timeouts.close)

    def shutdown(self) -> bool:
        if not self._is_closed:
            if (self._seat and self._seat.round_id) or self._view.phase.is_ending:  # A spare has no say.
                self.set_closed()
            self._is_closed = True
            self._loop.submit(self.membership.leave()).result()
            self._loop.close()
            if self._store:
                self._store.close()
        return self.is_closed()

    def _join(self) -> None:
        async def join() -> None:
            self.membership = open_membership(self._spec, self._on_update)

        on_crash.set(lambda what, error: self._on_update(Outage(f"{what} died: {error!r}", hopeless=True)))
        self._loop = LoopThread("rendezvous")
        self._loop.submit(join()).result()

    def _outwait_earlier_run(self) -> None:
        """A restarted pod finds the run that it closed itself, for as long as a peer is still in that one."""
        deadline, is_said = time.monotonic() + self._spec.timeouts.join, False
        while True:
            with self._changed:
                while not self._has_view and not self._hopeless_outage():
                    self._changed.wait(1)
            if not self.is_closed() or time.monotonic() > deadline:
                return
            if not is_said:
                logger.info(
                    "waiting: an earlier run of %r is over, and its other nodes have yet to leave", self.get_run_id()
                )
            is_said = True
            self._loop.submit(self.membership.leave()).result()
            self._loop.close()
            time.sleep(1)
            self._view, self._counters, self._has_view = View(), JobCounters(), False
            contextvars.copy_context().run(self._join)

    def _enter_round(self) -> tuple[View, int]:
        with self._changed:
            seat, store = self._offer()
            while not seat.is_invited(view := self._view):
                if view.phase.is_ending:
                    if view.cause:
                        raise RendezvousTimeoutError(view.cause.headline)
                    # Not a graceful exit: torchrun crashes on the empty result that it makes of one.
                    raise RendezvousClosedError(
                        f"The job {self._spec.job_id!r} is over, since torchrun has ended on another of its nodes."
                    )
                if why := self._hopeless_outage():
                    raise RendezvousConnectionError(why)
                if seat.is_spent(view):
                    seat, store = self._offer()
                if not self._changed.wait(KNOCK_INTERVAL) and self.membership.node.id in view.dropped:
                    self._post(self._status)
            rank = view.rank_of(seat.offer)
            assert rank is not None
            store.enter_round(rank)
            self._seat = Seat(seat.offer, view.round_id)
            self._post(NodeStatus(Stage.RUNNING, seat.offer))
            return view, rank

    def _offer(self) -> tuple[Seat, RoundStore]:
        if self._store:
            self._store.close()
        self._store = RoundStore(self.membership.bind_host)
        self._seat = Seat(self._store.offer())
        self._post(NodeStatus(Stage.READY, self._seat.offer))
        return self._seat, self._store

    def _post(self, status: NodeStatus) -> None:
        self._status = status
        self._loop.call(self.membership.post, status, self._counters)

    def _hopeless_outage(self) -> str | None:
        outage, limit = self._outage, self._spec.timeouts.join
        if outage and outage.hopeless:
            return outage.why
        if outage and time.monotonic() - self._outage_began >= limit:
            return f"Gave up after join_timeout={limit:g} s: {outage.why}"
        return None

    def _on_update(self, update: View | Outage) -> None:
        with self._changed:
            if isinstance(update, View):
                self._view, self._outage, self._counters = update, None, self._counters.after(update)
                self._has_view = True
                if self.membership.node.id in update.dropped:
                    self._post(self._status)
            else:
                if self._outage is None:
                    self._outage_began = time.monotonic()
                self._outage = update
            self._changed.notify_all()
