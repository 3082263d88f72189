"""Finds the step that a round starts from, and its parts: in this node's memory, a peer's, or the blob store."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from ...log import logger
from ..format import layout
from ..format.messages import AskResume, CheckpointError, Fetch, Key, Outline, Preview, Resume
from .blob import BlobStore, CorruptError
from .buffers import Buffer, BufferPool
from .peers import Peers

BLOB_PATIENCE = 300.0
"""How long an outage is waited out, when the blob store has the only copy."""
DECISION_TIMEOUT = 3600.0
"""The first node reads a whole checkpoint before it tells the others."""


class Restore:
    def __init__(self, peers: Peers, buffers: BufferPool, store: BlobStore | None) -> None:
        self.peers, self._buffers, self._store = peers, buffers, store
        self._decision: Future[Resume | None] = Future()
        self._deciding, self._fetching = threading.Lock(), threading.Lock()
        self.in_memory = peers.newest_complete()
        if self.in_memory:
            self._decision.set_result(self.in_memory)
            buffers.protect(self.in_memory.step)

    def decide(self) -> Resume | None:
        """The blob store is asked only if a worker loads, and memory has no complete step."""
        with self._deciding:
            if not self._decision.done():
                try:
                    self._decision.set_result(self._ask_first_node() if self.peers.own else self._search())
                except Exception as error:
                    known = isinstance(error, CheckpointError)
                    self._decision.set_exception(error if known else CheckpointError(f"Cannot load: {error!r}"))
        return self._decision.result()

    @contextlib.contextmanager
    def part(self, key: Key) -> Iterator[Buffer]:
        """A shard from elsewhere is not kept: resharding reads more of them than a node has room for."""
        with contextlib.ExitStack() as holds:
            buffer = holds.enter_context(self._buffers.holding(key))
            if buffer is None and key.kind == "shard":
                buffer = self._bring(key, self._blob_folder(key))
            elif buffer is None:
                with self._fetching:
                    if not (buffer := holds.enter_context(self._buffers.holding(key))):
                        self._bring(key, self._blob_folder(key))
                        buffer = holds.enter_context(self._buffers.holding(key))
            assert buffer is not None, "the newest part of a slot is never written over"
            yield buffer

    def outline(self, key: Key) -> Any:
        with self._buffers.holding(key) as buffer:
            if buffer:
                return layout.read_outline(buffer.fd)
        if self._store and (folder := self._blob_folder(key)):
            return self._store.outline(folder, key)
        for peer in self.peers.holders_of(key):
            with contextlib.suppress(OSError), contextlib.closing(peer.connect()) as channel:
                return channel.ask(Outline(key), Any)
        raise CheckpointError(_lost(key, "no peer answers"))

    def preview(self, key: Key) -> str | None:
        """Only a hint: there is none unless the part is to come from a peer, and that peer answers at once."""
        for peer in () if key in self._buffers.parts() else self.peers.holders_of(key)[:1]:
            with contextlib.suppress(OSError, CheckpointError), contextlib.closing(peer.connect(1)) as channel:
                header: str = channel.ask(Preview(key), str)
                return header
        return None

    def _blob_folder(self, key: Key) -> str | None:
        resume = self._decision.result() if self._decision.done() else None
        return resume.blob_folder if resume and resume.step == key.step else None

    def _bring(self, key: Key, blob_folder: str | None) -> Buffer:
        def writing(size: int) -> AbstractContextManager[Buffer]:
            return (
                contextlib.nullcontext(Buffer().resize(size))
                if key.kind == "shard"
                else self._buffers.writing(key, size)
            )

        if self._store and blob_folder:
            packed = self._store.read(blob_folder, key)
            with writing(packed.size) as buffer:
                layout.Target(buffer.fd).write(packed)
            return buffer
        trouble: object = "no node has it"
        for peer in self.peers.holders_of(key):
            try:
                with contextlib.closing(peer.connect()) as channel, writing(channel.ask(Fetch(key), int)) as buffer:
                    channel.receive_contents(buffer.fd, buffer.size)
                return buffer
            except (OSError, CheckpointError) as error:
                trouble = error
        raise CheckpointError(_lost(key, trouble))

    def _ask_first_node(self) -> Resume | None:
        with contextlib.closing(self.peers.nodes[0].connect(DECISION_TIMEOUT)) as channel:
            resume: Resume | None = channel.ask(AskResume(self.peers.round), Resume | None)
        return resume

    def _search(self) -> Resume | None:
        resume = self._search_blob_store(self._store) if self._store else None
        if resume is None and (resume := self.peers.newest_complete(need_per_rank=False)):
            logger.warning("resuming from step %d without per_rank, part of which is lost", resume.step.version.step)
        elif resume is None and self.peers.has_parts:
            logger.warning("no step is complete in memory or in the blob store, so load() gives None")
        return resume

    def _search_blob_store(self, store: BlobStore) -> Resume | None:
        deadline = time.monotonic() + BLOB_PATIENCE
        while True:
            try:
                return self._newest_sound(store)
            except CheckpointError:
                raise
            except Exception as error:
                if not store.is_retry and not self.peers.has_parts:
                    logger.warning("starting afresh without having checked the blob store: %r", error)
                    return None
                if time.monotonic() > deadline:
                    raise CheckpointError(f"The blob store has the only checkpoint, and fails: {error!r}") from None
                logger.info("waiting for the blob store, which has the only checkpoint: %r", error)
                time.sleep(5)

    def _newest_sound(self, store: BlobStore) -> Resume | None:
        for step, folder in store.steps():
            state, *others = step.parts()
            try:
                for key in others:
                    store.verify(folder, key)
                self._bring(state, folder)
            except CorruptError as error:
                logger.warning("skipping the checkpoint %s: %s", folder, error)
                continue
            logger.info("resuming from step %d in the blob store", step.version.step)
            return Resume(step, folder, has_per_rank=step.world_size == self.peers.world_size)
        return None


def _lost(key: Key, why: object) -> str:
    return f"Cannot get the {key.kind} of step {key.step.version.step} from a peer: {why}"
