"""Any other handler in torch's registry, made to look like one of our backends.

The handler only forms each round's group. Its rank 0 then hosts a c10d store for that group, on which the usual
protocol runs until the round is over. The round and the restart count carry over as they do after a lost store.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import replace

import msgspec
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousParameters,
)

from ...config import Endpoint, NodeRange
from ...system.sockets import EVERY_ADDRESS, bind_host_for, free_port
from ...system.threads import in_thread, start_task, within
from ..protocol.messages import NodeStatus, Outage, Phase, Probe, Stage, View
from ..spec import JoinSpec
from .c10d_endpoint import EndpointMembership
from .membership import Membership, ViewCallback

POLL_INTERVAL = 0.1
GROUP_TIMEOUT = 30.0
"""A group that has no round by then has lost a node, and is formed again."""
_NO_WORKER_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
"""Without it, torch's dynamic handler makes a store for the workers once, and a node that joins later hangs on it."""


class TorchAdapter(Membership):
    def __init__(self, spec: JoinSpec, listener: ViewCallback) -> None:
        super().__init__(spec, listener)
        self.bind_host = bind_host_for(spec.local_addr) if spec.local_addr else EVERY_ADDRESS
        self._handler: RendezvousHandler | None = None
        self._group: EndpointMembership | None = None
        self._view = View()
        self._group_is_over = self._wants_new_group = False
        self._news = asyncio.Event()
        self._set_variable = _NO_WORKER_STORE not in os.environ
        os.environ.setdefault(_NO_WORKER_STORE, "1")
        self._forming = start_task("torch adapter", self._keep_forming())

    @property
    def store_port(self) -> int | None:
        return self._group.store_port if self._group else None

    async def leave(self) -> None:
        await super().leave()
        self._forming.cancel()
        if self._set_variable:
            os.environ.pop(_NO_WORKER_STORE, None)
        if self._group:
            await self._group.leave()
        if self._handler and self._job_is_over:
            with contextlib.suppress(Exception):  # Another node may have taken the handler's store with it.
                await within(self.timeouts.close, in_thread("handler", self._handler.shutdown))

    def _send(self) -> None:
        status, counters = self._posted
        self._news.set()
        if self._group is None:
            if trouble := status.defect or (status.stage is Stage.UNFIT and status.failure):
                self._listener(Outage(trouble.headline))
            return
        is_for_next_group = self._view.round_id and status.stage is Stage.READY
        if is_for_next_group or (self._wants_new_group and status.stage is Stage.RUNNING):
            status = NodeStatus(Stage.PREPARING, None, status.failure, status.stacks)
        self._group.post(status, counters)

    def _on_update(self, update: View | Outage) -> None:
        if self._group_is_over or self._job_is_over:
            return
        if isinstance(update, View):
            self._view, self.secret = update, self._group.secret if self._group else self.secret
            self._group_is_over = update.phase is Phase.GATHERING and bool(update.round_id)
            self._deliver(msgspec.structs.replace(update, probe=Probe()))  # The group's own membership has answered it.
        elif update.hopeless:
            self._listener(update)
        elif self._view.round_id:
            self._group_is_over = True
            self._deliver(View())
        self._news.set()

    async def _keep_forming(self) -> None:
        while True:
            await self._until(lambda: self._posted[0].stage is Stage.READY and self._is_unused())
            try:
                spec = await in_thread("handler", self._form_group)
            except Exception as error:
                return self._listener(Outage(f"The {self.spec.backend} rendezvous failed: {error!r}", hopeless=True))
            self._view, self._group_is_over, self._wants_new_group = View(), False, False
            self._group = EndpointMembership(spec, self._on_update, self.node.id)
            self._send()
            with contextlib.suppress(asyncio.TimeoutError):
                await within(GROUP_TIMEOUT, self._until(lambda: bool(self._view.round_id)))
                await self._follow_round(spec)
            self._group_is_over, group, self._group = True, self._group, None
            await asyncio.shield(group.leave(with_the_others=True))

    def _is_unused(self) -> bool:
        return self._view.rank_of(self._posted[0].offer) is None

    async def _follow_round(self, spec: JoinSpec) -> None:
        assert self._handler is not None
        has_room = spec.hosts_store and spec.nodes.max < self.spec.nodes.max
        while has_room and not self._group_is_over and self._view.phase is Phase.RUNNING:
            with contextlib.suppress(Exception):  # If it lasts, the next group will meet it.
                if await in_thread("handler", self._handler.num_nodes_waiting):
                    self._wants_new_group = True
                    self._send()
            await asyncio.sleep(POLL_INTERVAL)
        await self._until(lambda: self._group_is_over)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._news.clear()
            await self._news.wait()

    def _form_group(self) -> JoinSpec:
        spec = self.spec
        if self._handler is None:
            assert spec.create_handler is not None
            arguments = spec.backend, spec.endpoint, spec.job_id, spec.nodes.min, spec.nodes.max, spec.local_addr
            self._handler = spec.create_handler(RendezvousParameters(*arguments, **spec.handler_configs))
        info = self._handler.next_rendezvous()
        # Some handlers give out the same store in every round.
        key = f"flyte-elastic/{(info.store.add('flyte-elastic/arrivals', 1) - 1) // info.world_size}"
        if info.rank == 0:
            info.store.set(key, str(Endpoint(spec.local_addr or socket.getfqdn(), free_port())))
        return replace(
            spec,
            nodes=NodeRange(info.world_size, info.world_size),
            expected_nodes=None,
            number=-1 if spec.takes_rank_zero else info.rank,
            endpoint=info.store.get(key).decode(),
            hosts_store=info.rank == 0,
            secret=spec.secret if self.secret is None else self.secret,
        )
