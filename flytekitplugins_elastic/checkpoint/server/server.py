"""The checkpoint server in a node's agent. It outlives workers, and serves them and the job's other nodes.

It has a loop and a thread of its own, since it moves gigabytes, and since a process outside any task has one too.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec

from ...sockets import listen
from ...threads import LoopThread
from ..format.location import BlobLocation, UploadPolicy
from ..format.messages import CheckpointError, Flush, Inventory, PeerRequest, WorkerRequest
from .connections import PeerConnection, WorkerConnection
from .listener import Listener
from .node import NodeCheckpoints
from .peers import Peer, Peers
from .uploader import FLUSH_TIMEOUT

ADDRESS_VARIABLE = "FLYTE_ELASTIC_CHECKPOINT_SERVER"


class CheckpointServer:
    """Its methods may be called from any thread."""

    def __init__(
        self,
        bind_host: str | None = None,
        blob: BlobLocation | None = None,
        uploads: UploadPolicy | None = None,
        on_saved: Callable[[int], None] = lambda _: None,
        may_upload: Callable[[], bool] = lambda: True,
    ) -> None:
        """Without a host it serves no peers. `may_upload` is asked on a thread, before each periodic upload."""
        name = f"flyte-elastic-{secrets.token_hex(8)}"
        address = f"@{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
        local = socket.create_server(address.replace("@", "\0"), family=socket.AF_UNIX, backlog=1024)
        remote = None if bind_host is None else listen(bind_host)
        self._port = remote.getsockname()[1] if remote else 0

        async def start() -> None:
            node = self.node = NodeCheckpoints(on_saved, blob, uploads or UploadPolicy(), may_upload)
            self._workers = Listener(local, node.token, WorkerRequest, partial(WorkerConnection, node))
            if remote:
                Listener(remote, node.token, PeerRequest, partial(PeerConnection, node))

        self._loop = LoopThread("checkpoints")
        self._loop.submit(start()).result()
        self.address = f"{self.node.token}:{address}"
        """The value of `ADDRESS_VARIABLE`, by which workers find this server."""

    def inventory(self) -> Future[Any]:
        """JSON for the other nodes of the next round. No worker is running."""
        return self._loop.submit(self._inventory())

    def begin_round(self, number: int, node_rank: int, nodes: Sequence[tuple[str, int, Any]]) -> None:
        """Takes each node's host, number of workers and inventory."""
        peers = Peers(number, node_rank, [Peer(host, n, msgspec.convert(held, Inventory)) for host, n, held in nodes])
        self._loop.call(self._workers.hang_up)
        self._loop.call(self.node.begin_round, peers)

    def hand_over(self) -> Future[None]:
        return self._loop.submit(self.node.hand_over())

    def flush(self) -> Future[None]:
        """The first node that is still there uploads, and the others keep their parts at hand until it has."""
        return self._loop.submit(self._flush())

    def close(self) -> None:
        self._loop.close()
        if self.node.uploader:
            self.node.uploader.close()
        self.node.buffers.clear()
        self.node.files.clear()

    async def _inventory(self) -> Any:
        await self._workers.drain()  # Workers that have ended may have left commits in their sockets.
        node = self.node
        return msgspec.to_builtins(Inventory(self._port, node.token, node.buffers.holdings(), node.files.digest()))

    async def _flush(self) -> None:
        node = self.node
        if not node.uploader:
            return
        await self._workers.drain()
        earlier = node.round.peers.nodes[: node.round.peers.own] if node.round and node.buffers.parts() else ()
        for peer in earlier:
            with contextlib.suppress(OSError, CheckpointError), await peer.connect(2) as link:
                await link.ask(Flush())  # Answered at once, which a frozen node would not.
                link.timeout = FLUSH_TIMEOUT
                await link.await_answer()
                return
        await node.uploader.flush()
