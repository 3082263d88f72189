"""The checkpoint server in a node's agent. It outlives workers, and serves them and the job's other nodes.

It has a loop and a thread of its own, since it moves gigabytes, and since a process outside any task has one too.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import msgspec

from ...system.log import logger
from ...system.sockets import listen
from ...system.threads import LoopThread
from ..format.location import BlobLocation, UploadPolicy
from ..format.messages import WorkerRequest
from .node import NewsCallback, NodeCheckpoints
from .peer_connection import PeerConnection
from .peers.listener import Listener
from .peers.messages import Inventory, PeerRequest
from .peers.team import Peer, Peers
from .service import Service
from .worker_connection import WorkerConnection

T = TypeVar("T")

ADDRESS_VARIABLE = "FLYTE_ELASTIC_CHECKPOINT_SERVER"
IDLE_NOTICE_DELAY = 900.0
"""A long job that never saves hears of it then, and not only at its end."""


class CheckpointServer:
    """Its methods may be called from any thread."""

    def __init__(
        self,
        bind_host: str | None = None,
        uploads: UploadPolicy | None = None,
        report: NewsCallback = lambda *_: None,
        may_upload: Callable[[], bool] = lambda: True,
        extra_buffers: int = 0,
    ) -> None:
        """Without a host it serves no peers. `may_upload` is asked on a thread, before each periodic upload."""
        name = f"flyte-elastic-{secrets.token_hex(8)}"
        address = f"@{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
        local = socket.create_server(address.replace("@", "\0"), family=socket.AF_UNIX, backlog=1024)
        remote = None if bind_host is None else listen(bind_host)
        self._port = remote.getsockname()[1] if remote else 0

        async def start() -> None:
            node = self.node = NodeCheckpoints(report, extra_buffers)
            service = self._service = Service(node, uploads or UploadPolicy(), may_upload)
            self._workers = Listener(local, node.token, WorkerRequest, partial(WorkerConnection, service))
            self._peers = Listener(remote, node.token, PeerRequest, partial(PeerConnection, service))

        self._loop = LoopThread("checkpoints")
        self._loop.submit(start()).result()
        self.address = f"{self.node.token}:{address}"
        """The value of `ADDRESS_VARIABLE`, by which workers find this server."""

    def use(self, location: BlobLocation) -> Future[None]:
        """It fails if another job has the folder, or if the run there was started with other inputs."""
        return self._loop.submit(self._use(location))

    def inventory(self) -> Future[Any]:
        """Ends the round, and gives JSON for the other nodes of the next. No worker is running."""
        return self._loop.submit(self._inventory())

    def allocate_ahead(self, nodes: Sequence[tuple[str, int, Any]]) -> Future[None]:
        """On a node that waits for a place among these, which are as for `begin_round`. Nothing need wait for it."""
        return self._loop.submit(self._service.allocate_ahead(self._meet(-1, nodes)))

    def begin_round(
        self, serial: int, node_rank: int, nodes: Sequence[tuple[str, int, Any]], follows_failure: bool = False
    ) -> None:
        """Takes each node's host, number of workers and inventory. A serial that skips one tells of a missed round."""
        self._loop.call(self._service.begin_round, serial, self._meet(node_rank, nodes), follows_failure)

    def hand_over(self) -> Future[None]:
        """Saves with shards or `per_rank` wait from here on, until `let_saves_return`."""
        return self._loop.submit(self._after_draining(self._service.hand_over))

    def let_saves_return(self) -> None:
        self._loop.call(self._service.let_saves_return)

    def flush(self, has_succeeded: bool = False) -> Future[str | None]:
        """Stores the newest step and files. Gives the reason if they have not reached the blob store."""
        return self._loop.submit(self._after_draining(partial(self._service.flush, has_succeeded)))

    def release(self) -> Future[None]:
        """Lets another job have the folder."""
        self._loop.call(self._warn_if_nothing_is_saved)
        return self._loop.submit(self._service.release())

    def close(self) -> None:
        self._loop.call(self._service.end_round)
        self._loop.close()
        self.node.buffers.clear()
        self.node.spares.buffers.clear()
        self.node.files.clear()

    def _meet(self, own: int, nodes: Sequence[tuple[str, int, Any]]) -> Peers:
        members = [Peer(host, workers, msgspec.convert(inventory, Inventory)) for host, workers, inventory in nodes]
        return Peers(own, members, self._peers.connect)

    async def _use(self, location: BlobLocation) -> None:
        await self._service.use(location)
        asyncio.get_running_loop().call_later(IDLE_NOTICE_DELAY, self._warn_if_nothing_is_saved)

    def _warn_if_nothing_is_saved(self) -> None:
        """Only for a path that the user has chosen, and only on the round's first node."""
        node = self.node
        is_first = node.round and node.round.peers.own == 0
        has_saved = node.buffers.state.saved or node.stored or node.files.digest()
        if node.claim and node.catalog and is_first and not has_saved:
            logger.warning(
                "this job has stored nothing in %s, since its program has saved no step with checkpoint.save or "
                "resumable. Files that a program writes by itself, as with torch.save, do not go there",
                node.catalog.folder,
            )

    async def _inventory(self) -> Any:
        await self._workers.drain()
        self._workers.hang_up()
        self._service.end_round()
        return msgspec.to_builtins(Inventory(self._port, self.node.token, is_in_use=self.node.generation > 0))

    async def _after_draining(self, work: Callable[[], Awaitable[T]]) -> T:
        await self._workers.drain()  # Workers that have ended may have left commits in their sockets.
        return await work()
