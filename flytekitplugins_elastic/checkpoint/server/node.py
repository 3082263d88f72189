"""What a checkpoint server holds and knows. Only the server's loop touches it."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections import defaultdict
from collections.abc import Callable

from ...log import logger
from ...threads import start_task
from ..format.location import BlobLocation, UploadPolicy
from ..format.messages import CheckpointError, Keep, Key, PullFiles, Step
from .blob import BlobStore
from .buffers import BufferPool
from .files import Files
from .link import Link
from .peers import Peer, Peers
from .restore import Restore
from .uploader import Uploader

MAX_REPLICA = 16 << 20
"""A `per_rank` up to this size is copied to the next node before `save` returns, so that it outlives its pod."""
REPLICA_TIMEOUT = 5.0


class Changes:
    """Lets tasks wait for a condition on state that only their own loop changes."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object], timeout: float) -> bool:
        async def wait() -> None:
            while not condition():
                await self._changed.wait()

        if not condition():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(wait(), timeout)
        return bool(condition())


class RoundState:
    """What a server knows during one round."""

    def __init__(self, peers: Peers, restore: Restore) -> None:
        self.peers, self.restore = peers, restore
        self.files_are_current = False
        self.complete: Step | None = None
        """The newest step that all this node's ranks have saved."""
        self.savers: dict[Step, set[int]] = defaultdict(set)
        self.neighbour_is_lost = False
        self.has_new_files = asyncio.Event()

    def has_reached(self, step: Step) -> bool:
        return self.complete is not None and self.complete.version >= step.version


class NodeCheckpoints:
    def __init__(
        self,
        on_saved: Callable[[int], None],
        blob: BlobLocation | None,
        uploads: UploadPolicy,
        may_upload: Callable[[], bool],
    ) -> None:
        self.buffers, self.files, self.changes = BufferPool(), Files(), Changes()
        self.token = secrets.token_hex(16)
        self.round: RoundState | None = None
        self._on_saved = on_saved
        self._store = BlobStore(blob) if blob else None
        self.uploader = self._store and Uploader(
            self._store, self.buffers, lambda: self.round.peers if self.round else None, uploads, may_upload
        )
        self._round_tasks: list[asyncio.Task[None]] = []

    def begin_round(self, peers: Peers) -> None:
        for task in self._round_tasks:
            task.cancel()
        if self.round:
            self.round.restore.abandon()
        self.round = RoundState(peers, Restore(peers, self.buffers, self._store))
        self._round_tasks = [start_task("catch-up", self._catch_up(self.round))]
        if peers.neighbour:
            self._round_tasks.append(start_task("file sharing", self._share_files(self.round, peers.neighbour)))
        self.changes.announce()

    def note_saved(self, current: RoundState, step: Step, rank: int) -> None:
        current.savers[step].add(rank)
        if len(current.savers[step]) == len(current.peers.own_ranks) and not current.has_reached(step):
            current.complete = step
            self.buffers.protect(step)
            self.changes.announce()
        # A program that saves on one rank alone would grow this forever.
        for stale in list(current.savers)[: None if current.complete == step else -1000]:
            if stale.version <= step.version:
                del current.savers[stale]
        if rank == current.peers.own_ranks[0]:
            self._on_saved(step.version.step)

    async def replicate(self, current: RoundState, key: Key, link: Link | None) -> Link | None:
        """Gives the connection to use next time."""
        neighbour = current.peers.neighbour
        with self.buffers.holding(key) as buffer, contextlib.ExitStack() as on_failure:
            if not neighbour or current.neighbour_is_lost or not buffer or buffer.size > MAX_REPLICA:
                return link
            try:
                link = on_failure.enter_context(link or await neighbour.connect(REPLICA_TIMEOUT))
                await link.send(Keep(key, buffer.size))
                await link.send_contents(buffer.fd, buffer.size)
                await link.await_answer()
            except TimeoutError:
                current.neighbour_is_lost = True  # Or every save would wait as long.
                logger.warning("the next node does not answer, so per_rank is not copied to it in this round")
                return None
            except (OSError, CheckpointError):
                return None
            on_failure.pop_all()
        return link

    async def hand_over(self) -> None:
        """Finishes the copies that are made in the background."""
        if self.round and (neighbour := self.round.peers.neighbour) and self.files.digest():
            try:
                await self._have_files_pulled(neighbour)
            except (OSError, CheckpointError) as error:
                logger.warning("cannot hand elastic-agent:// files over to the next node: %s", error)

    async def _share_files(self, current: RoundState, neighbour: Peer) -> None:
        """One pull at a time, which takes all that is new by then."""
        while await current.has_new_files.wait():
            current.has_new_files.clear()
            with contextlib.suppress(OSError, CheckpointError):
                await self._have_files_pulled(neighbour)

    async def _have_files_pulled(self, neighbour: Peer) -> None:
        with await neighbour.connect() as link:
            await link.ask(PullFiles(self.token))

    async def _catch_up(self, current: RoundState) -> None:
        """While the workers start, and before the holders move on."""
        peers, resume = current.peers, current.restore.in_memory
        try:
            for digest, peer in {peer.inventory.files_digest: peer for peer in peers.others}.items():
                if digest and digest != self.files.digest():
                    await self.files.pull(peer)
        except (OSError, CheckpointError) as error:
            logger.warning("cannot get elastic-agent:// files from a peer: %s", error)
        current.files_are_current = True
        self.changes.announce()
        if resume is None:
            return
        ranks = peers.own_ranks if resume.has_per_rank and "rank" in resume.step.kinds else ()
        with contextlib.suppress(CheckpointError):  # A worker that needs the part will meet the error itself.
            for key in (*(Key(resume.step, "rank", rank) for rank in ranks), Key(resume.step, "state")):
                async with current.restore.part(key):
                    if key.kind == "rank" and (link := await self.replicate(current, key, None)):
                        link.close()
