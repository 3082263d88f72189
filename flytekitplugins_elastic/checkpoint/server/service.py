"""Starts and ends a server's work for each round, and the work that outlasts rounds."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from ...system.log import logger
from ...system.threads import start_task
from ..format.location import BlobLocation, UploadPolicy
from ..format.messages import CheckpointError
from .blob.claim import RENEWAL_INTERVAL, Claim
from .file_sharing import FileSharing
from .node import NodeCheckpoints, RoundState
from .peers.messages import AskOpening, Opening
from .peers.team import PEER_TIMEOUT, Peers
from .steps import allocation, copier, divergence, opening
from .steps.comparer import Comparer
from .steps.confirmer import Confirmer
from .steps.copy_director import CopyDirector
from .steps.restore import Restore
from .steps.uploader import Uploader

RENEWERS = 3
"""So many nodes renew the job's claim, so that it outlives any one of them."""


class RoundService:
    """It opens when a worker first asks for anything, so a job without checkpoints never waits for the blob store."""

    def __init__(self, node: NodeCheckpoints, state: RoundState, uploader: Uploader | None) -> None:
        self._node, self.state, self._uploader = node, state, uploader
        self.comparer, self.files = Comparer(node, state), FileSharing(node, state)
        self.confirmer = Confirmer(node, state)
        self.restore: Restore | None = None

    def begin_opening(self) -> None:
        self.state.start("open", self._open)

    async def open(self) -> Restore:
        return await self.state.once("open", self._open)

    async def decide(self) -> Opening:
        return await self.state.once("decide", partial(opening.decide, self._node, self.state))

    async def _open(self) -> Restore:
        node, state, peers = self._node, self.state, self.state.peers
        where = node.catalog.folder if node.catalog else "memory"
        notice = "waiting for the job's nodes to read the newest checkpoint in %s", where
        reminder = asyncio.get_running_loop().call_later(PEER_TIMEOUT, logger.info, *notice)
        try:
            decision = await peers.ask(0, AskOpening(state.serial), Opening)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot tell which step to resume from: {error}") from None
        finally:
            reminder.cancel()
        opening.adopt(node, state, decision)
        restore = self.restore = Restore(node, state, decision)
        state.start("prefetch", restore.prefetch)
        state.start("digests", self.comparer.send_digests)
        state.start("files", partial(self.files.gather, decision.file_holders))
        if peers.own == 0 and peers.successors:
            state.start("copies", CopyDirector(node, state).run)
        if peers.successors:
            state.start("saves", self.confirmer.report_saves)
        if peers.own == 0 and not node.finite:
            state.start("first step", partial(divergence.judge_first_step, node, state))
        if peers.own == 0 and self._uploader:
            state.start("link", self._uploader.link)
        return restore


class Service:
    def __init__(self, node: NodeCheckpoints, uploads: UploadPolicy, may_upload: Callable[[], bool]) -> None:
        self.node, self._uploads, self._may_upload = node, uploads, may_upload
        self.uploader: Uploader | None = None
        self.round: RoundService | None = None
        self._allocation: asyncio.Task[None] | None = None

    async def use(self, location: BlobLocation) -> None:
        node = self.node
        node.use(location)
        assert node.catalog is not None
        if node.claim:
            await node.claim.acquire()
            start_task("claim", self._keep_renewing(node.claim))
        self.uploader = Uploader(node, node.catalog, self._uploads, self._may_upload)
        start_task("uploader", self.uploader.run())

    async def allocate_ahead(self, peers: Peers) -> None:
        if not self.node.spares.buffers:
            if self._allocation:
                self._allocation.cancel()  # It asks the members of an earlier round.
            self._allocation = start_task("allocation", allocation.allocate_ahead(self.node, peers))
            await asyncio.wait([self._allocation])

    def begin_round(self, serial: int, peers: Peers, follows_failure: bool) -> None:
        node = self.node
        if self._allocation:
            self._allocation.cancel()
        self.end_round()
        if node.current_at == serial - 1:
            node.current_at = serial
        node.round = RoundState(serial, peers, follows_failure)
        self.round = RoundService(node, node.round, self.uploader)
        if any(peer.inventory.is_in_use for peer in peers.nodes):
            self.round.begin_opening()
        node.changes.announce()

    def end_round(self) -> None:
        if self.round:
            self.round.comparer.warn_of_idle_ranks(least_saves=2)
            self.round.state.end()
            self.node.changes.announce()

    async def await_round(self, serial: int) -> RoundService:
        await self.node.changes.until(lambda: self.round and self.round.state.serial >= serial, PEER_TIMEOUT)
        if self.round is None or self.round.state.serial != serial or self.round.state.is_over:
            raise CheckpointError("The round is over.")
        return self.round

    async def hand_over(self) -> None:
        node = self.node
        node.is_leaving = node.holds_saves_back = True
        if self.round and node.generation and not await copier.hand_over(node, self.round.state, self.round.files):
            await self.flush()  # Before the job goes on, or it would look in the blob store too soon.

    def let_saves_return(self) -> None:
        self.node.holds_saves_back = False
        self.node.changes.announce()

    async def flush(self, has_succeeded: bool = False) -> str | None:
        return await self.uploader.flush(self.node.round, has_succeeded) if self.uploader and self.node.round else None

    async def release(self) -> None:
        if self.node.claim and self.uploader:
            with contextlib.suppress(CheckpointError):  # It lapses by itself.
                await self.node.claim.release()

    async def _keep_renewing(self, claim: Claim) -> None:
        while True:
            await asyncio.sleep(RENEWAL_INTERVAL)
            if claim.is_creator or (self.round and self.round.state.peers.own < RENEWERS):
                with contextlib.suppress(CheckpointError):  # The next upload meets the same trouble, and says so.
                    await claim.renew()
