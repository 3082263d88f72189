"""What a checkpoint server holds and knows. Only the server's loop touches it."""

from __future__ import annotations

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Literal, TypeVar

from ...system.threads import start_task
from ..format.location import BlobLocation, any_filesystem
from ..format.messages import CheckpointError, Step, Version
from .backpressure import Backpressure
from .blob.catalog import Catalog
from .blob.claim import Claim
from .blob.pieces import Pieces
from .blob.store import BlobStore
from .changes import Changes
from .files import Files
from .memory.buffer import FrozenBuffers
from .memory.digests import Digest
from .memory.pool import BufferPool
from .memory.retention_io import Discarded, Saved, ValuesDiffer
from .memory.spares import Spares
from .peers.messages import Opening
from .peers.team import Peers

T = TypeVar("T")

NewsKind = Literal["checkpoint", "resumed", "stored", "diverged"]
Tier = Literal["memory", "peers", "blob"]
NewsCallback = Callable[[NewsKind, int, str | None, Tier | None], None]
"""Takes what happened to a step, and its URI if it has one."""


class RoundState:
    """What a server knows during one round, and the tasks that end with it."""

    def __init__(self, serial: int, peers: Peers, follows_failure: bool) -> None:
        self.serial, self.peers, self.follows_failure = serial, peers, follows_failure
        self.opening: Opening | None = None
        self.has_own_parts = self.is_over = False
        self.sending = asyncio.Lock()
        self.complete: Step | None = None
        """The newest step that this node has all its own parts of."""
        self.savers: dict[Step, set[int]] = defaultdict(set)
        self.saving_ranks: set[int] = set()
        """Those of this node that have saved any step."""
        self.refused: set[Version] = set()
        self.copies_fail_since: float | None = None
        self.new_digests: set[Digest] = set()
        self.last_opened: dict[int, float | None] = {}
        """By process, of the files that it is writing."""
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}

    def has_reached(self, step: Step) -> bool:
        return self.complete is not None and self.complete.version >= step.version

    def start(self, name: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T | CheckpointError]:
        """Unless it has been started already."""

        async def run() -> T | CheckpointError:
            try:
                return await work()
            except CheckpointError as error:
                return error

        if self.is_over:
            raise CheckpointError("The round is over.")
        if name not in self._tasks:
            self._tasks[name] = start_task("checkpoint", run())
        return self._tasks[name]

    async def once(self, name: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """All who ask get the outcome of one run."""
        await asyncio.wait([task := self.start(name, work)])
        if task.cancelled():
            raise CheckpointError("The round is over.")
        if isinstance(outcome := task.result(), CheckpointError):
            raise outcome
        return outcome

    def forget(self, name: Hashable) -> None:
        if name in self._tasks and self._tasks[name].done():
            del self._tasks[name]

    def end(self) -> None:
        self.is_over = True
        while self._tasks:
            self._tasks.popitem()[1].cancel()


class NodeCheckpoints:
    def __init__(self, report: NewsCallback, extra_buffers: int) -> None:
        self.files, self.changes, self.spares = Files(), Changes(), Spares()
        self.buffers = BufferPool(extra_buffers, self.changes.announce, self.spares.take)
        self.backpressure = Backpressure(self.buffers, self.changes)
        self.token, self.report = secrets.token_hex(16), report
        self.round: RoundState | None = None
        self.blob = BlobStore(any_filesystem)
        self.frozen = FrozenBuffers()
        self.pieces = Pieces(self.blob, self.frozen)
        self.catalog: Catalog | None = None
        self.claim: Claim | None = None
        self.generation = 0
        """Numbers the open round among all that have saved here, across attempts. It is stored as `Version.round`."""
        self.base = 0
        self.current_at: int | None = None
        """The serial of the last round up to which this node has missed none."""
        self.maybe_stored: Version | None = None
        self.stored: tuple[Version, str] | None = None
        """The newest step that is known to be in the blob store, and its URI."""
        self._values_since: Version | None = None
        self.finite: set[str] | None = None
        """As `Health.finite`, of the last step that this node has judged. None if only the blob store can tell."""
        self.connected_workers = 0
        self.is_allocating = self.is_leaving = self.holds_saves_back = False

    def use(self, location: BlobLocation) -> None:
        self.blob = BlobStore(location.filesystem)
        self.pieces = Pieces(self.blob, self.frozen)
        self.catalog = Catalog(self.blob, location.folder, location.previous, location.output_prefix)
        self.claim = Claim(self.blob, location.folder, location.claimant) if location.claimant else None

    def named(self, step: Step) -> Step:
        """A worker's step, as the servers know it. Only they know whether its small values differ between ranks."""
        since = self._values_since
        differs = since is not None and since.round == step.version.round == self.generation and step.version >= since
        return step.with_values() if differs else step

    def require_values(self, since: Version) -> None:
        """From this save to the end of its round, a step is complete only with each rank's small values."""

        def name(step: Step) -> Step:
            return step.with_values() if step.version.round == since.round and step.version >= since else step

        self._values_since = max(since, last := self._values_since or since)
        if last.round == since.round:
            self._values_since = min(since, last)
        self.buffers.tell(ValuesDiffer(since))
        if current := self.round:
            current.complete = current.complete and name(current.complete)
            current.savers = defaultdict(set, {name(step): ranks for step, ranks in current.savers.items()})
        self.changes.announce()

    def note_saved(self, current: RoundState, step: Step, rank: int) -> None:
        peers = current.peers
        if step.version in current.refused:
            return self.buffers.tell(Discarded(step.version))
        current.savers[step].add(rank)
        current.saving_ranks.add(rank)
        if len(current.savers[step]) == len(peers.own_ranks) and not current.has_reached(step):
            current.complete = step
            self.buffers.tell(Saved(step))
        self.changes.announce()
        # A program that saves on one rank alone would grow this forever.
        for stale in list(current.savers)[: None if current.complete == step else -1000]:
            if stale.version <= step.version:
                del current.savers[stale]
        if rank == peers.own_ranks[0]:
            self.report("checkpoint", step.version.step, None, None)

    def expect_upload(self, version: Version | None) -> None:
        self.maybe_stored = max(filter(None, (self.maybe_stored, version)), default=None)
