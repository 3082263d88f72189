"""A server's side of a worker's connection. What is entered on it is held until the connection ends."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from ...system.threads import in_thread
from ..format import messages as m
from .memory.buffer import Buffer, FrozenBuffer
from .memory.digests import digest_of
from .memory.retention_io import ValuesDiffer
from .peers.link import Link
from .peers.transfer import IncomingPart
from .service import Service
from .steps.restore import Restore, await_bytes
from .stored_files import open_file

SIBLING_TIMEOUT = 600.0


class WorkerConnection(contextlib.AsyncExitStack):
    def __init__(self, service: Service, link: Link) -> None:
        super().__init__()
        assert service.round is not None, "workers start after their round"
        self._node, self._link, self._round, self._state = service.node, link, service.round, service.round.state
        self._writes, self._loan = self.enter_context(contextlib.ExitStack()), contextlib.AsyncExitStack()
        self.push_async_exit(self._loan)
        self._incoming: IncomingPart | None = None
        self._reserved: list[m.Key] = []
        self._count_workers(1)
        self.callback(self._count_workers, -1)

    async def __aenter__(self) -> Callable[[Any], Awaitable[None]]:  # type: ignore[override]
        return self.handle

    async def handle(self, request: m.WorkerRequest) -> None:
        link, peers = self._link, self._state.peers
        if not isinstance(request, m.AwaitBytes):
            await self._loan.aclose()
            self._incoming = None
        if self._state.is_over:
            raise m.CheckpointError("The round is over.")
        restore = self._round.restore or await link.keep_waiting(self._round.open())
        match request:
            case m.Reserve(key, size, frozen):
                await self._reserve(key, size, self._take_frozen(frozen) if frozen else None)
            case m.Commit():
                await self._commit(request, restore)
            case m.Greet():
                await link.answer(self._node.generation)
            case m.Release():
                await link.answer()
            case m.Compare():
                await link.answer(await link.keep_waiting(peers.ask(0, request, Any)))
            case m.Persist(step, name):
                await link.answer(await link.keep_waiting(peers.ask(0, m.Persist(self._node.named(step), name), Any)))
            case m.NoteDrafts(pid, last_opened):
                self._state.last_opened[pid] = last_opened
            case m.PutFile() | m.DeleteFile() | m.OpenFile() | m.ListFiles():
                await self._handle_file(request)
            case _:
                await self._load(request, restore)

    def _take_frozen(self, frozen: m.Frozen) -> FrozenBuffer:
        self._require_descriptor()
        contents = Buffer(self._link.fds.pop())
        contents.size = frozen.size
        return self._node.frozen.add(frozen.name, contents)

    def _require_descriptor(self) -> None:
        if not self._link.fds:
            raise m.CheckpointError("The agent has no descriptor left: raise `ulimit -n`.")

    async def _reserve(self, key: m.Key, size: int, frozen: FrozenBuffer | None) -> None:
        node, pool = self._node, self._node.buffers
        self._round.confirmer.note_reserved(key)
        self._reserved.append(key)
        while node.is_allocating or not node.backpressure.admits(key, size):
            await self._link.keep_waiting(self._await_room(key, size))
        buffer = self._writes.enter_context(pool.writing(key, size))
        buffer.frozen = frozen
        if not buffer.is_allocated:
            await self._allocate(buffer)
        await self._link.answer(m.Reserved(buffer.id, pool.living()), buffer.fds)

    async def _await_room(self, key: m.Key, size: int) -> None:
        node = self._node
        await node.backpressure.wait(key, size)
        await node.changes.until(lambda: not node.is_allocating)  # Or the check of free memory would miss a buffer.

    async def _allocate(self, buffer: Buffer) -> None:
        self._node.is_allocating = True
        try:
            await self._link.keep_waiting(in_thread("allocate", buffer.allocate))
        finally:
            self._node.is_allocating = False
            self._node.changes.announce()

    async def _commit(self, request: m.Commit, restore: Restore) -> None:
        node, step, rank = self._node, request.step, request.rank
        for kind, contents in request.small_parts.items():
            buffer = self._writes.enter_context(node.buffers.writing(step.key(kind, rank), len(contents)))
            os.pwrite(buffer.fd, contents, 0)
        self._writes.close()
        self._round.confirmer.note_committed(self._reserved)
        self._reserved.clear()
        if (named := node.named(step)) != step:
            node.buffers.tell(ValuesDiffer(step.version))
        elif "values" in request.small_parts:
            self._state.new_digests.add(digest_of(step, request.small_parts["values"]))
        node.note_saved(self._state, named, rank)
        restore.end_visits()
        if request.wants_answer:
            if node.holds_saves_back:
                await self._link.keep_waiting(node.changes.until(lambda: not node.holds_saves_back))
            await self._link.answer()

    async def _load(self, request: m.LoadRequest, restore: Restore) -> None:
        link, state = self._link, self._state
        if isinstance(request, m.FindResume | m.FindStep) and request.saved:
            await link.keep_waiting(self._await_siblings(request.saved))
        if isinstance(request, m.Borrow | m.Outline) and not request.folder:
            request = replace(request, key=request.key.of(self._node.named(request.key.step)))
        match request:
            case m.FindResume(saved):
                await link.answer(restore.in_memory(saved))
            case m.FindStep():
                await link.answer(await link.keep_waiting(state.peers.ask(0, request, m.Resume)))
            case m.FindLastSteps():
                await link.answer(await link.keep_waiting(state.peers.ask(0, request, Any)))
            case m.ListSteps(saved, source):
                await link.answer(await link.keep_waiting(restore.steps(saved, source)))
            case m.Borrow(key, folder):
                part = await link.keep_waiting(self._loan.enter_async_context(restore.part(key, folder)))
                buffer, self._incoming = (part.buffer, part) if isinstance(part, IncomingPart) else (part, None)
                missing = self._incoming.fetcher.missing() if self._incoming else []
                await link.answer(m.Lent(buffer.frozen.name if buffer.frozen else None, missing), buffer.fds)
            case m.AwaitBytes(spans) if self._incoming:
                await link.answer(await link.keep_waiting(await_bytes(self._incoming, spans)))
            case m.Outline(key, folder):
                await link.answer(await link.keep_waiting(restore.outline(key, folder)))

    async def _await_siblings(self, step: m.Step) -> None:
        if not await self._node.changes.until(lambda: self._state.has_reached(step), SIBLING_TIMEOUT):
            raise m.CheckpointError(f"Not every rank has saved step {step.version.step}: call save() on all.")

    async def _handle_file(self, request: m.FileRequest) -> None:
        node, files, link = self._node, self._round.files, self._link
        await link.keep_waiting(files.until_gathered())
        match request:
            case m.PutFile(path) | m.DeleteFile(path):
                if isinstance(request, m.PutFile):
                    self._require_descriptor()
                replaced = await link.keep_waiting(files.prepare_write(path))
                info = node.files.put(path, link.fds.pop() if link.fds else None, replaced)
                await link.keep_waiting(files.copy(path, info))
                await link.answer()
            case m.OpenFile(path):
                await link.keep_waiting(files.fetch(path))
                contents = await link.keep_waiting(open_file(node, path))
                await link.answer(fds=[contents.fd] if contents else [])
            case m.ListFiles(prefix):
                await link.answer(await link.keep_waiting(files.listing(prefix)))

    def _count_workers(self, change: int) -> None:
        self._node.connected_workers += change
        self._node.changes.announce()
