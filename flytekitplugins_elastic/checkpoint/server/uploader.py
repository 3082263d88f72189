"""Sends the newest complete step to the blob store, in the background and at a bounded rate."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from ...log import logger
from ...system import start_thread
from ..format.channel import Channel
from ..format.messages import CheckpointError, Fetch, Hold, Key, Step
from .blob import BlobStore
from .buffers import Buffer, BufferPool
from .peers import Peers

FLUSH_TIMEOUT = 300.0
ATTEMPTS = 5
"""At holding one step on every node at once, while training moves on."""


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{name}={text!r} is not valid: use a positive number.")


class Uploader:
    def __init__(self, store: BlobStore, buffers: BufferPool, peers: Callable[[], Peers | None]) -> None:
        self._store, self._buffers, self._peers = store, buffers, peers
        self._interval = _setting("FLYTE_ELASTIC_UPLOAD_INTERVAL", 30)
        self._bytes_per_second = _setting("FLYTE_ELASTIC_UPLOAD_MIB_PER_SECOND", 200) * 2**20
        self._lock = threading.Lock()
        self._uploaded: Step | None = None
        self._hurry, self._closed = threading.Event(), threading.Event()
        self._is_failing = False
        self._thread = start_thread("uploader", self._run)

    def flush(self) -> None:
        self._hurry.set()
        thread = start_thread("flush", self._upload)
        thread.join(2)
        if thread.is_alive():
            logger.info("waiting for the last checkpoint to reach the blob store")
            thread.join(FLUSH_TIMEOUT)
        self._hurry.clear()

    def close(self) -> None:
        self._closed.set()
        self._hurry.set()
        self._thread.join(1)  # Python aborts if it exits while a thread returns from torch's native code.

    def _run(self) -> None:
        self._upload()  # Nothing is saved yet, but even an attempt that never trains must point to the one before.
        while not self._closed.wait(self._interval):
            if (peers := self._peers()) and peers.own == 0:
                self._upload()

    def _upload(self) -> None:
        with self._lock:
            try:
                self._store.link_previous_attempt()
                self._upload_newest()
                self._is_failing = False
            except Exception as error:
                if not self._is_failing and not self._closed.is_set():
                    logger.warning("cannot upload checkpoints, and will keep trying: %r", error.__context__ or error)
                self._is_failing = True

    def _upload_newest(self) -> None:
        tried: set[Step] = set()
        for _ in range(ATTEMPTS):
            steps = {key.step for key in self._buffers.parts() if key.kind == "state"} - tried
            step = max(steps, key=lambda step: step.version, default=None)
            # RoundState 0 marks a step that came from the blob store.
            if step is None or step == self._uploaded or step.version.round == 0:
                return
            tried.add(step)
            with contextlib.ExitStack() as holds:
                sources = self._hold_everywhere(step, holds)
                if all(key in sources for key in step.parts()):
                    if not self._store.has(step):
                        self._store.write(step, partial(_part, sources), self._pacer())
                        logger.debug("uploaded step %d", step.version.step)
                    self._uploaded = step
                    return

    def _hold_everywhere(self, step: Step, holds: contextlib.ExitStack) -> dict[Key, Buffer | Channel]:
        sources: dict[Key, Buffer | Channel] = {}
        peers = self._peers()
        channels = []
        for peer in peers.others if peers and step.has_ranked_parts else ():
            with contextlib.suppress(OSError):
                channels.append(channel := holds.enter_context(contextlib.closing(peer.connect())))
                channel.send(Hold(step))
        for key in step.parts():
            if buffer := holds.enter_context(self._buffers.holding(key)):
                sources[key] = buffer
        for channel in channels:
            with contextlib.suppress(OSError):
                sources = dict.fromkeys(channel.await_answer(list[Key]), channel) | sources
        return sources

    def _pacer(self) -> Callable[[int], None]:
        due = time.monotonic()

        def pace(size: int) -> None:
            nonlocal due
            due = max(due, time.monotonic() - 0.1) + size / self._bytes_per_second
            self._hurry.wait(due - time.monotonic())
            if self._closed.is_set():
                raise CheckpointError("the task has ended")

        return pace


@contextlib.contextmanager
def _part(sources: dict[Key, Buffer | Channel], key: Key) -> Iterator[Buffer]:
    source = sources[key]
    if isinstance(source, Buffer):
        yield source
    else:
        buffer = Buffer().resize(source.ask(Fetch(key), int))
        source.receive_contents(buffer.fd, buffer.size)
        yield buffer
