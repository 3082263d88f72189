"""The checkpoint service in a node's agent. It outlives workers, and serves them and the job's other nodes."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec

from ...log import logger
from ...system import listen, start_thread
from ..format.channel import Channel, Server
from ..format.location import BlobLocation
from ..format.messages import CheckpointError, Flush, Inventory, Keep, Key, PeerRequest, PullFiles, Step, WorkerRequest
from .blob import BlobStore
from .buffers import BufferPool
from .connections import PeerConnection, WorkerConnection
from .files import Files
from .peers import Peer, Peers
from .restore import Restore
from .uploader import FLUSH_TIMEOUT, Uploader

ADDRESS_VARIABLE = "FLYTE_ELASTIC_CHECKPOINT_SERVER"
MAX_REPLICA = 16 << 20
"""A `per_rank` up to this size is copied to the next node before `save` returns, so that it outlives its pod."""
REPLICA_TIMEOUT = 5.0
LAST_COMMIT_TIMEOUT = 0.5


class SaveListener(Protocol):
    def saved(self, step: int) -> None: ...


class RoundState:
    """What a server knows during one round."""

    def __init__(self, peers: Peers, restore: Restore) -> None:
        self.peers, self.restore = peers, restore
        self.files_are_current = threading.Event()
        self.progress = threading.Condition()
        self.complete: Step | None = None
        """The newest step that all this node's ranks have saved."""
        self.savers: dict[Step, set[int]] = defaultdict(set)
        self.neighbour_is_lost = False

    def has_reached(self, step: Step) -> bool:
        return self.complete is not None and self.complete.version >= step.version

    def await_step(self, step: Step, timeout: float) -> bool:
        with self.progress:
            return self.progress.wait_for(lambda: self.has_reached(step), timeout)


class CheckpointServer:
    def __init__(self, listener: SaveListener | None = None, blob: BlobLocation | None = None) -> None:
        self.buffers, self.files = BufferPool(), Files()
        self.round: RoundState | None = None
        self.round_began = threading.Condition()
        self._listener, self._token = listener, secrets.token_hex(16)
        self._store = BlobStore(blob) if blob else None
        self.uploader = self._store and Uploader(
            self._store, self.buffers, lambda: self.round.peers if self.round else None
        )
        self._servers: list[Server] = []
        self._port = 0

    def open(self, bind_host: str | None) -> Mapping[str, str]:
        """Without a host it serves no peers."""
        name = f"flyte-elastic-{secrets.token_hex(8)}"
        address = f"@{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
        local = socket.create_server(address.replace("@", "\0"), family=socket.AF_UNIX, backlog=1024)
        self._servers.append(Server(local, self._token, WorkerRequest, partial(WorkerConnection, self)))
        if bind_host is not None:
            self._port = (remote := listen(bind_host)).getsockname()[1]
            self._servers.append(Server(remote, self._token, PeerRequest, partial(PeerConnection, self)))
        return {ADDRESS_VARIABLE: f"{self._token}:{address}"}

    def offer(self) -> Any:
        self._await_last_commits()
        return msgspec.to_builtins(Inventory(self._port, self._token, self.buffers.holdings(), self.files.digest()))

    def begin_round(self, number: int, node_rank: int, nodes: Sequence[tuple[str, int, Any]]) -> None:
        peers = Peers(number, node_rank, [Peer(host, n, msgspec.convert(offer, Inventory)) for host, n, offer in nodes])
        with self.round_began:
            self.round = RoundState(peers, Restore(peers, self.buffers, self._store))
            self.round_began.notify_all()
        start_thread("catch-up", self._catch_up, self.round)

    def flush(self) -> None:
        """The first node that is still there uploads, and the others keep their parts at hand until it has."""
        if not self.uploader:
            return
        self._await_last_commits()
        earlier = self.round.peers.nodes[: self.round.peers.own] if self.round and self.buffers.parts() else ()
        for peer in earlier:
            with contextlib.suppress(OSError, CheckpointError), contextlib.closing(peer.connect(2)) as channel:
                channel.ask(Flush())  # Answered at once, which a frozen node would not.
                channel.socket.settimeout(FLUSH_TIMEOUT)
                return channel.await_answer()  # type: ignore[no-any-return]
        self.uploader.flush()

    def close(self) -> None:
        if self.uploader:
            self.uploader.close()
        for server in self._servers:
            server.close()
        self.buffers.clear()
        self.files.clear()

    def note_saved(self, current: RoundState, step: Step, rank: int) -> None:
        with current.progress:
            current.savers[step].add(rank)
            if len(current.savers[step]) == len(current.peers.own_ranks) and not current.has_reached(step):
                current.complete = step
                self.buffers.protect(step)
                current.progress.notify_all()
            # A program that saves on one rank alone would grow this forever.
            for stale in list(current.savers)[: None if current.complete == step else -1000]:
                if stale.version <= step.version:
                    del current.savers[stale]
        if self._listener and rank == current.peers.own_ranks[0]:
            self._listener.saved(step.version.step)

    def replicate(self, current: RoundState, key: Key, channel: Channel | None) -> Channel | None:
        """Gives the connection to use next time."""
        neighbour = current.peers.neighbour
        with self.buffers.holding(key) as buffer:
            if not neighbour or current.neighbour_is_lost or not buffer or buffer.size > MAX_REPLICA:
                return channel
            try:
                channel = channel or neighbour.connect(REPLICA_TIMEOUT)
                channel.send(Keep(key, buffer.size))
                channel.send_contents(buffer.fd, buffer.size)
                channel.await_answer()
            except TimeoutError:
                current.neighbour_is_lost = True  # Or every save would wait as long.
            except (OSError, CheckpointError):
                if channel:
                    channel.close()
                return None
        return channel

    def share_files(self, current: RoundState) -> None:
        def tell(neighbour: Peer) -> None:
            with contextlib.suppress(OSError, CheckpointError), contextlib.closing(neighbour.connect()) as channel:
                channel.ask(PullFiles(self._token))

        if current.peers.neighbour:
            start_thread("share", tell, current.peers.neighbour)

    def _await_last_commits(self) -> None:
        """Workers that have ended may have left some in their sockets."""
        self._servers[0].wait_until_idle(LAST_COMMIT_TIMEOUT)

    def _catch_up(self, current: RoundState) -> None:
        """While the workers start, and before the holders move on."""
        peers, resume = current.peers, current.restore.in_memory
        try:
            for digest, peer in {peer.offer.files_digest: peer for peer in peers.others}.items():
                if digest and digest != self.files.digest():
                    self.files.pull(peer)
        except (OSError, CheckpointError) as error:
            logger.warning("cannot get elastic-agent:// files from a peer: %s", error)
        current.files_are_current.set()
        if resume is None:
            return
        ranks = peers.own_ranks if resume.has_per_rank and "rank" in resume.step.kinds else ()
        channel = None
        with contextlib.suppress(CheckpointError):  # A worker that needs the part will meet the error itself.
            for key in (*(Key(resume.step, "rank", rank) for rank in ranks), Key(resume.step, "state")):
                with current.restore.part(key):
                    channel = self.replicate(current, key, channel) if key.kind == "rank" else channel
        if channel:
            channel.close()
