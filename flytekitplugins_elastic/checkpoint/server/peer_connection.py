"""A server's side of a peer's connection. What is entered on it is held until the connection ends."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ...system.threads import in_thread, together
from ..format import layout
from ..format import messages as m
from ..format.manifest import frozen_part
from .files import Files
from .memory.buffer import Buffer
from .memory.retention_io import Discarded, TakenOver
from .peers import messages as p
from .peers import transfer
from .peers.link import Link
from .peers.team import SHORT_TIMEOUT, Team
from .service import RoundService, Service
from .steps import allocation, copier, divergence, opening
from .steps.holds import hold_parts
from .steps.step_upload import inspect
from .steps.uploader import Uploader
from .stored_files import hold_files, upload_file


class PeerConnection(contextlib.AsyncExitStack):
    def __init__(self, service: Service, link: Link) -> None:
        super().__init__()
        self._service, self._node, self._link = service, service.node, link
        self._holds = self.enter_context(contextlib.ExitStack())
        self._copying = self.enter_context(contextlib.ExitStack())
        self._keepers: Team | None = None
        self._held_files = Files()
        self._first_round = service.round

    async def __aenter__(self) -> Callable[[Any], Awaitable[None]]:  # type: ignore[override]
        return self.handle

    async def handle(self, request: p.PeerRequest) -> None:
        node, link = self._node, self._link
        match request:
            case p.Fetch(key):
                with self._held(key) as buffer:
                    await transfer.answer_fetch(link, buffer)
            case p.FetchFile(path):
                info, contents = node.files.get(path)
                await link.answer(info)
                if contents:
                    await link.send_contents(contents.fd, contents.size)
            case p.Keep():
                await copier.keep_part(node, request, link)
            case _:
                await link.answer(await link.keep_waiting(self._answer(request)))

    async def _answer(self, request: p.PeerRequest) -> object:
        node = self._node
        match request:
            case p.AskOpening(serial):
                return await (await self._service.await_round(serial)).decide()
            case p.Survey(serial):
                self._first_round = surveyed = await self._service.await_round(serial)
                surveyed.begin_opening()
                return opening.take_stock(node, surveyed.state)
            case p.Download(step, folder):
                return await opening.download(node, self._round.state, step, folder)
            case p.ScanParts():
                return await divergence.scan_parts(node, request)
            case m.Outline(key):
                with self._held(key) as buffer:
                    return layout.read_outline(buffer.fd)
            case p.ListSizes():
                return allocation.list_sizes(node)
            case m.FindStep():
                return await (await self._round.open()).find(request)
            case m.FindLastSteps(turn):
                return await (await self._round.open()).last_steps(turn)
            case m.Compare():
                return await self._round.comparer.compare(request)
            case p.CompareDigests(digests):
                await self._round.comparer.compare_digests(digests)
            case p.RequireValues(since):
                node.require_values(since)
            case p.Discard(step):
                self._discard(step)
            case p.AwaitOwnParts():
                state = self._round.state
                await node.changes.until(lambda: state.has_own_parts or state.is_over)
            case p.NoteSaved():
                return await self._round.confirmer.confirm(request)
            case p.PlanCopy():
                self._copying.close()
                return await copier.follow_plan(node, self._round.state, request)
            case p.CopyParts(step):
                await self._copy(step)
            case p.TakeOver(version):
                node.buffers.tell(TakenOver(version))
            case p.Hold():
                return await hold_parts(node, request, self._holds)
            case m.ListFiles() | p.PullFiles() | p.NoteKeepers() | p.HoldFiles() | p.ForgetFiles():
                return await self._share_files(request)
            case _:
                return await self._upload(request)
        return None

    async def _upload(self, request: p.PeerRequest) -> object:
        node = self._node
        if node.round is None or node.catalog is None or self._service.uploader is None:
            raise m.CheckpointError("This task has no blob store for checkpoints: set Elastic(checkpoint_path=).")
        uploader: Uploader = self._service.uploader
        match request:
            case p.ExpectUpload(step, keys):
                node.expect_upload(step.version)
                self._holds.close()
                for key in keys:
                    self._holds.enter_context(self._held(key))
            case p.Upload(folder, pieces, is_frozen):
                return await together(self._upload_piece(folder, *piece, is_frozen) for piece in pieces)
            case p.Inspect(key):
                with self._held(key) as buffer:
                    return await in_thread("inspect", inspect, key, buffer)
            case p.UploadFile(path):
                return await upload_file(node, node.catalog, self._held_files, path)
            case p.FlushSteps(steps):
                await uploader.store_newest(node.round, steps)
                return node.stored
            case m.Persist(step, name):
                return await uploader.persist(node.round, step, name)
        return None

    async def _upload_piece(self, folder: str, key: m.Key, index: int, is_frozen: bool) -> str:
        with self._held(key) as buffer:
            frozen = buffer.frozen if is_frozen else None
            name, contents = (frozen_part(frozen.name), frozen.contents) if frozen else (key.name, buffer)
            return await self._node.pieces.upload(f"{folder}/{name}", contents, index)

    async def _copy(self, step: m.Step) -> None:
        state = self._round.state
        if self._node.is_leaving:
            raise m.CheckpointError("a node is leaving")
        self._copying.enter_context(self._node.backpressure.copying())
        self._keepers = self._keepers or self.enter_context(Team(state.peers, SHORT_TIMEOUT))
        await copier.send_own_parts(self._node, state, step, self._keepers)

    async def _share_files(self, request: p.PeerFileRequest) -> object:
        node, sharing = self._node, self._first_round and self._first_round.files
        match request:
            case m.ListFiles(prefix):
                return node.files.listing(prefix)
            case p.PullFiles() if sharing:
                return await sharing.keep(request)
            case p.NoteKeepers() if sharing:
                await sharing.note_keepers(request)
            case p.HoldFiles():
                self._held_files, held = hold_files(node)
                return held
            case p.ForgetFiles(deletions, is_known_to_all):
                await self._round.files.until_gathered()
                node.files.adopt(deletions)
                if is_known_to_all:
                    node.files.forget(deletions)
        return None

    def _discard(self, step: m.Step) -> None:
        self._round.state.refused.add(step.version)
        self._node.buffers.tell(Discarded(step.version))

    @property
    def _round(self) -> RoundService:
        """For requests that must not reach into a later round."""
        if self._first_round is None or self._first_round.state.is_over:
            raise m.CheckpointError("The round is over.")
        return self._first_round

    @contextlib.contextmanager
    def _held(self, key: m.Key) -> Iterator[Buffer]:
        with self._node.buffers.holding(key) as buffer:
            if buffer is None:
                raise m.CheckpointError("it has been written over")
            yield buffer
