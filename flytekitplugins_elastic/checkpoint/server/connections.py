"""A server's side of one connection, from a worker or from a peer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any

from ..format import layout
from ..format import messages as m
from .link import Link
from .node import NodeCheckpoints, RoundState

SIBLING_TIMEOUT = 600.0
HOLD_TIMEOUT = 2.0


class _Connection(contextlib.AsyncExitStack):
    """What is entered on it is held until the connection ends."""

    def __init__(self, node: NodeCheckpoints, link: Link) -> None:
        super().__init__()
        self._node, self._link = node, link

    async def __aenter__(self) -> Callable[[Any], Awaitable[None]]:  # type: ignore[override]
        return self.handle

    async def handle(self, request: Any) -> None:
        raise NotImplementedError


class WorkerConnection(_Connection):
    def __init__(self, node: NodeCheckpoints, link: Link) -> None:
        super().__init__(node, link)
        assert node.round is not None, "workers start after their round"
        self._round = node.round
        self._writes, self._loan = self.enter_context(contextlib.ExitStack()), contextlib.AsyncExitStack()
        self.push_async_exit(self._loan)
        self._neighbour: Link | None = None
        self.callback(lambda: self._neighbour.close() if self._neighbour else None)

    async def handle(self, request: m.WorkerRequest) -> None:
        node, current, answer = self._node, self._round, self._link.answer
        await self._loan.aclose()
        match request:
            case m.Reserve(key, size):
                buffer = self._writes.enter_context(node.buffers.writing(key, size, allocate=True))
                await answer(m.Reserved(buffer.id, node.buffers.living()), [buffer.fd])
            case m.Commit(step, rank, small_parts):
                for kind, contents in small_parts.items():
                    buffer = self._writes.enter_context(node.buffers.writing(step.key(kind, rank), len(contents)))
                    os.pwrite(buffer.fd, contents, 0)
                self._writes.close()
                if "rank" in step.kinds:
                    self._neighbour = await node.replicate(current, m.Key(step, "rank", rank), self._neighbour)
                node.note_saved(current, step, rank)
                if step.has_ranked_parts:
                    await answer()
            case m.Greet():
                await answer(current.peers.round)
            case m.FindResume(None):
                await answer(await current.restore.decide())
            case m.FindResume(step) if step:
                if not await node.changes.until(lambda: current.has_reached(step), SIBLING_TIMEOUT):
                    raise m.CheckpointError(f"Not every rank has saved step {step.version.step}: call save() on all.")
                await answer(m.Resume(step))
            case m.Borrow(key):
                await answer(fds=[(await self._loan.enter_async_context(current.restore.part(key))).fd])
            case m.Outline(key):
                await answer(await current.restore.outline(key))
            case m.Preview(key):
                await answer(await current.restore.preview(key))
            case m.Release():
                await answer()
            case _:
                await self._handle_file(request)

    async def _handle_file(self, request: m.WorkerRequest) -> None:
        node, current, link = self._node, self._round, self._link
        if not await node.changes.until(lambda: current.files_are_current, SIBLING_TIMEOUT):
            raise m.CheckpointError("This node is still fetching elastic-agent:// files from its peers.")
        match request:
            case m.PutFile(path):
                node.files.put(path, link.fds.pop() if link.fds else None, current.peers.round)
                current.has_new_files.set()
                await link.answer()
            case m.OpenFile(path):
                _, contents = node.files.get(path)
                await link.answer(fds=[contents.fd] if contents else [])
            case m.ListFiles(prefix):
                await link.answer(node.files.listing(prefix))


class PeerConnection(_Connection):
    async def handle(self, request: m.PeerRequest) -> None:
        node, link = self._node, self._link
        match request:
            case m.Fetch(key) | m.Outline(key) | m.Preview(key):
                with node.buffers.holding(key) as buffer:
                    if buffer is None:
                        raise m.CheckpointError("it has been written over")
                    if isinstance(request, m.Outline):
                        return await link.answer(layout.read_outline(buffer.fd))
                    if isinstance(request, m.Preview):
                        return await link.answer(layout.read_header(buffer.fd))
                    await link.answer(buffer.size)
                    await link.send_contents(buffer.fd, buffer.size)
            case m.Keep(key, size):
                with node.buffers.writing(key, size) as buffer:
                    await link.receive_contents(buffer.fd, size)
                await link.answer()
            case m.Hold(step):
                if (current := node.round) and current.peers.round == step.version.round:
                    await node.changes.until(lambda: current.has_reached(step), HOLD_TIMEOUT)
                keys = [key for key in node.buffers.parts() if key.step == step]
                await link.answer([key for key in keys if self.enter_context(node.buffers.holding(key))])
            case m.AskResume(number):
                await link.answer(await (await self._await_round(number)).restore.decide())
            case m.Flush():
                await link.answer()
                if node.uploader:
                    await node.uploader.flush()
                await link.answer()
            case m.ListFiles(prefix):
                await link.answer(node.files.listing(prefix))
            case m.FetchFile(path):
                info, contents = node.files.get(path)
                await link.answer(info)
                if info and contents:
                    await link.send_contents(contents.fd, info.size or 0)
            case m.PullFiles(token):
                for peer in node.round.peers.others if node.round else ():
                    if peer.inventory.token == token:
                        await node.files.pull(peer)
                await link.answer()

    async def _await_round(self, number: int) -> RoundState:
        node = self._node
        await node.changes.until(lambda: node.round and node.round.peers.round >= number, SIBLING_TIMEOUT)
        if node.round is None or node.round.peers.round != number:
            raise m.CheckpointError("The round is over.")
        return node.round
