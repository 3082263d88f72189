"""Finds the step that a round starts from, and its parts: in this node's memory, a peer's, or the blob store."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ...log import logger
from ...threads import in_thread, start_task
from ..format import layout
from ..format.messages import AskResume, CheckpointError, Fetch, Key, Outline, Preview, Resume
from .blob import BlobStore, CorruptError
from .buffers import Buffer, BufferPool
from .peers import Peers

T = TypeVar("T")

BLOB_READERS = 4
BLOB_PATIENCE = 300.0
"""How long an outage is waited out, when the blob store has the only copy."""
DECISION_TIMEOUT = 3600.0
"""The first node reads a whole checkpoint before it tells the others."""


class Restore:
    def __init__(self, peers: Peers, buffers: BufferPool, store: BlobStore | None) -> None:
        self.peers, self._buffers, self._store = peers, buffers, store
        self._deciding: asyncio.Task[Resume | CheckpointError | None] | None = None
        self._fetching, self._readers = asyncio.Lock(), asyncio.Semaphore(BLOB_READERS)
        self._is_abandoned = False
        self.in_memory = self._decision = peers.newest_complete()
        if self.in_memory:
            buffers.protect(self.in_memory.step)

    def abandon(self) -> None:
        """The round is over. What is still being read must not be written over a later round's steps."""
        self._is_abandoned = True
        if self._deciding:
            self._deciding.cancel()

    async def decide(self) -> Resume | None:
        """The blob store is asked only if a worker loads, and memory has no complete step."""
        if self.in_memory:
            return self.in_memory
        self._deciding = self._deciding or start_task("restore", self._decide())
        decision = await asyncio.shield(self._deciding)
        if isinstance(decision, CheckpointError):
            raise decision
        return decision

    @contextlib.asynccontextmanager
    async def part(self, key: Key) -> AsyncIterator[Buffer]:
        """A shard from elsewhere is not kept: resharding reads more of them than a node has room for."""
        with contextlib.ExitStack() as holds:
            buffer = holds.enter_context(self._buffers.holding(key))
            if buffer is None and key.kind == "shard":
                buffer = await self._bring(key)
            elif buffer is None:
                async with self._fetching:
                    if not (buffer := holds.enter_context(self._buffers.holding(key))):
                        await self._bring(key)
                        buffer = holds.enter_context(self._buffers.holding(key))
            if buffer is None:
                raise CheckpointError(_lost(key, "later saves have taken its place"))
            yield buffer

    async def outline(self, key: Key) -> Any:
        with self._buffers.holding(key) as buffer:
            if buffer:
                return layout.read_outline(buffer.fd)
        if self._store and (folder := self._blob_folder(key)):
            return await self._read_blob(self._store.outline, folder, key)
        for peer in self.peers.holders_of(key):
            with contextlib.suppress(OSError), await peer.connect() as link:
                return await link.ask(Outline(key), Any)
        raise CheckpointError(_lost(key, "no peer answers"))

    async def preview(self, key: Key) -> str | None:
        """Only a hint: there is none unless the part is to come from a peer, and that peer answers at once."""
        for peer in () if key in self._buffers.parts() else self.peers.holders_of(key)[:1]:
            with contextlib.suppress(OSError, CheckpointError), await peer.connect(1) as link:
                header: str = await link.ask(Preview(key), str)
                return header
        return None

    async def _decide(self) -> Resume | CheckpointError | None:
        try:
            self._decision = await (self._ask_first_node() if self.peers.own else self._search())
        except Exception as error:
            return _as_checkpoint_error(error)
        return self._decision

    def _blob_folder(self, key: Key) -> str | None:
        resume = self._decision
        return resume.blob_folder if resume and resume.step == key.step else None

    async def _bring(self, key: Key) -> Buffer:
        if self._store and (folder := self._blob_folder(key)):
            return await self._read_blob(self._download, self._store, folder, key)
        trouble: object = "no node has it"
        for peer in self.peers.holders_of(key):
            try:
                with await peer.connect() as link, self._writing(key, await link.ask(Fetch(key), int)) as buffer:
                    await link.receive_contents(buffer.fd, buffer.size)
                return buffer
            except (OSError, CheckpointError) as error:
                trouble = error
        raise CheckpointError(_lost(key, trouble))

    def _writing(self, key: Key, size: int) -> AbstractContextManager[Buffer]:
        if self._is_abandoned:
            raise CheckpointError("The round is over.")
        if key.kind == "shard":
            return contextlib.nullcontext(Buffer().resize(size))
        return self._buffers.writing(key, size)

    async def _read_blob(self, read: Callable[..., T], *args: Any) -> T:
        async with self._readers:
            try:
                return await in_thread("download", read, *args)
            except Exception as error:
                raise _as_checkpoint_error(error) from None

    async def _ask_first_node(self) -> Resume | None:
        with await self.peers.nodes[0].connect(DECISION_TIMEOUT) as link:
            resume: Resume | None = await link.ask(AskResume(self.peers.round), Resume | None)
        return resume

    async def _search(self) -> Resume | None:
        resume = await self._search_blob_store(self._store) if self._store else None
        if resume is None and (resume := self.peers.newest_complete(need_per_rank=False)):
            logger.warning("resuming from step %d without per_rank, part of which is lost", resume.step.version.step)
        elif resume is None and self.peers.has_parts:
            logger.warning("no step is complete in memory or in the blob store, so load() gives None")
        return resume

    async def _search_blob_store(self, store: BlobStore) -> Resume | None:
        deadline = time.monotonic() + BLOB_PATIENCE
        while True:
            try:
                return await in_thread("download", self._newest_sound, store)
            except CheckpointError:
                raise
            except Exception as error:
                if not store.is_retry and not self.peers.has_parts:
                    logger.warning("starting afresh without having checked the blob store: %r", error)
                    return None
                if time.monotonic() > deadline:
                    raise CheckpointError(f"The blob store has the only checkpoint, and fails: {error!r}") from None
                logger.info("waiting for the blob store, which has the only checkpoint: %r", error)
                await asyncio.sleep(5)

    # On a thread.

    def _download(self, store: BlobStore, folder: str, key: Key) -> Buffer:
        packed = store.read(folder, key)
        with self._writing(key, packed.size) as buffer:
            layout.Target(buffer.fd).write(packed)
        return buffer

    def _newest_sound(self, store: BlobStore) -> Resume | None:
        for step, folder in store.steps():
            state, *others = step.parts()
            try:
                for key in others:
                    store.verify(folder, key)
                self._download(store, folder, state)
            except CorruptError as error:
                logger.warning("skipping the checkpoint %s: %s", folder, error)
                continue
            logger.info("resuming from step %d in the blob store", step.version.step)
            return Resume(step, folder, has_per_rank=step.world_size == self.peers.world_size)
        return None


def _as_checkpoint_error(error: Exception) -> CheckpointError:
    return error if isinstance(error, CheckpointError) else CheckpointError(f"Cannot load: {error!r}")


def _lost(key: Key, why: object) -> str:
    return f"Cannot get the {key.kind} of step {key.step.version.step} from a peer: {why}"
