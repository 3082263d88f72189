"""Sends the newest complete step to the blob store, in the background and at a bounded rate."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from ...config import LONGEST_WAIT
from ...log import logger
from ...threads import in_thread, start_task
from ..format.location import UploadPolicy
from ..format.messages import CheckpointError, Fetch, Hold, Key, Step
from .blob import BlobStore
from .buffers import Buffer, BufferPool
from .link import Link
from .peers import Peers

FLUSH_TIMEOUT = 300.0
ATTEMPTS = 5
"""At holding one step on every node at once, while training moves on."""

_Sources = dict[Key, Buffer | Link]


class Uploader:
    def __init__(
        self,
        store: BlobStore,
        buffers: BufferPool,
        peers: Callable[[], Peers | None],
        policy: UploadPolicy,
        may_upload: Callable[[], bool],
    ) -> None:
        self._may_upload = may_upload
        self._store, self._buffers, self._peers, self._policy = store, buffers, peers, policy
        self._loop, self._lock = asyncio.get_running_loop(), asyncio.Lock()
        self._uploaded: Step | None = None
        self._hurry, self._closed, self._writing = threading.Event(), threading.Event(), threading.Lock()
        self._is_failing = False
        start_task("uploader", self._run())

    async def flush(self) -> None:
        self._hurry.set()
        uploading = start_task("flush", self._upload())
        if not (await asyncio.wait([uploading], timeout=2))[0]:
            logger.info("waiting for the last checkpoint to reach the blob store")
            if not (await asyncio.wait([uploading], timeout=FLUSH_TIMEOUT))[0]:
                logger.warning("gave up on the last checkpoint's upload after %g s", FLUSH_TIMEOUT)
        self._hurry.clear()

    def close(self) -> None:
        """From any thread, once the loop has ended."""
        self._closed.set()
        self._hurry.set()
        # Python aborts if it exits while a thread returns from torch's native code.
        if self._writing.acquire(timeout=1):
            self._writing.release()

    async def _run(self) -> None:
        await self._upload()  # Nothing is saved yet, but even an attempt that never trains must point to the last.
        while True:
            await asyncio.sleep(self._policy.interval)
            if (peers := self._peers()) and peers.own == 0:
                await self._upload(is_periodic=True)

    async def _upload(self, is_periodic: bool = False) -> None:
        async with self._lock:
            try:
                await in_thread("upload", self._store.link_previous_attempt)
                if not is_periodic or await in_thread("upload", self._may_upload):
                    await self._upload_newest()
                self._is_failing = False
            except Exception as error:
                if not self._is_failing:
                    logger.warning("cannot upload checkpoints, and will keep trying: %r", error.__context__ or error)
                self._is_failing = True

    async def _upload_newest(self) -> None:
        tried: set[Step] = set()
        for _ in range(ATTEMPTS):
            steps = {key.step for key in self._buffers.parts() if key.kind == "state"} - tried
            step = max(steps, key=lambda step: step.version, default=None)
            # Round 0 marks a step that came from the blob store.
            if step is None or step == self._uploaded or step.version.round == 0:
                return
            tried.add(step)
            with contextlib.ExitStack() as holds:
                sources = await self._hold_everywhere(step, holds)
                if all(key in sources for key in step.parts()):
                    await in_thread("upload", self._write, step, sources)
                    self._uploaded = step
                    return

    async def _hold_everywhere(self, step: Step, holds: contextlib.ExitStack) -> _Sources:
        sources: _Sources = {}
        peers = self._peers()
        links = []
        for peer in peers.others if peers and step.has_ranked_parts else ():
            with contextlib.suppress(OSError):
                links.append(link := holds.enter_context(await peer.connect()))
                await link.send(Hold(step))
        for key in step.parts():
            if buffer := holds.enter_context(self._buffers.holding(key)):
                sources[key] = buffer
        for link in links:
            with contextlib.suppress(OSError):
                sources = dict.fromkeys(await link.await_answer(list[Key]), link) | sources
        return sources

    # On a thread.

    def _write(self, step: Step, sources: _Sources) -> None:
        with self._writing:
            if not self._store.has(step):
                self._store.write(step, partial(self._part, sources), self._pacer())
                logger.debug("uploaded step %d", step.version.step)

    def _part(self, sources: _Sources, key: Key) -> Buffer:
        source = sources[key]
        if isinstance(source, Link):
            return asyncio.run_coroutine_threadsafe(_fetch(source, key), self._loop).result()
        return source

    def _pacer(self) -> Callable[[int], None]:
        due = time.monotonic()

        def pace(size: int) -> None:
            nonlocal due
            due = max(due, time.monotonic() - 0.1) + size / 2**20 / self._policy.mib_per_second
            self._hurry.wait(min(due - time.monotonic(), LONGEST_WAIT))
            if self._closed.is_set():
                raise CheckpointError("the task has ended")

        return pace


async def _fetch(link: Link, key: Key) -> Buffer:
    buffer = Buffer().resize(await link.ask(Fetch(key), int))
    await link.receive_contents(buffer.fd, buffer.size)
    return buffer
