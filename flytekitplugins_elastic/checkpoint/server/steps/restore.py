"""Gets a worker the steps and parts that it asks for: from this node's memory, a peer's, or the blob store."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property, partial
from typing import Any, TypeVar

from ....system.log import logger
from ....system.threads import together
from ...format import layout
from ...format.manifest import CorruptError, FirstManifest, Manifest
from ...format.messages import ByteSpan, CheckpointError, FindStep, Key, Outline, Resume, Step
from ..blob.catalog import StoredStep, read_manifest, steps_at
from ..blob.store import patiently
from ..memory.buffer import Buffer
from ..memory.placement import Census
from ..node import NodeCheckpoints, RoundState
from ..peers.link import Link
from ..peers.messages import Fetch, Opening, PartInfo, keys_in
from ..peers.team import Peer
from ..peers.transfer import IncomingPart
from .last_steps import last_steps

T = TypeVar("T")

VISIT = 30.0
"""How long a part that is not this node's stays for its other workers, unless they save sooner."""


class Restore:
    def __init__(self, node: NodeCheckpoints, current: RoundState, opening: Opening) -> None:
        self._node, self._round, self._peers, self._opening = node, current, current.peers, opening
        self._incoming: dict[Key, IncomingPart] = {}
        """Those of the node's own parts whose headers have come, until the rest has."""
        self._visitors: set[tuple[Key, str | None]] = set()

    async def prefetch(self) -> None:
        """While the workers start, and before the holders move on."""
        resume, current = self._opening.resume, self._round
        if resume:
            keys = self._peers.placement.own_parts(self._peers.own, resume.step)
            with contextlib.suppress(CheckpointError):  # A worker that needs the part will meet the error itself.
                await together(self._fetch_own(key) for key in keys if key.kind != "rank" or resume.has_per_rank)
                if not current.has_reached(resume.step) and resume.has_per_rank:
                    current.complete = resume.step
        self._node.spares.buffers.clear()
        current.has_own_parts = True
        self._node.changes.announce()

    @contextlib.asynccontextmanager
    async def part(self, key: Key, folder: str | None) -> AsyncIterator[Buffer | IncomingPart]:
        is_own = key.kind == "state" or self._peers.placement.owner_of(key) == self._peers.own
        if folder is None and is_own and (incoming := await self._await_header(key)):
            with self._node.buffers.pinning(incoming.buffer):
                yield incoming
        else:
            with contextlib.nullcontext() if folder else self._node.buffers.holding(key) as buffer:
                yield buffer or await self._visit(key, folder)

    def end_visits(self) -> None:
        while self._visitors:
            self._round.forget(self._visitors.pop())

    async def outline(self, key: Key, folder: str | None) -> Any:
        if folder:
            part = (await self._manifest(folder)).parts.get(key.name)
            return part and part.outline
        if buffer := self._node.buffers.find(key):
            return layout.read_outline(buffer.fd)
        trouble: object = "no node has it"
        for holder in self._holders_of(key):
            try:
                return await self._peers.ask(holder, Outline(key), Any)
            except CheckpointError as error:
                trouble = error
        raise _lost(key, trouble)

    async def steps(self, saved: Step | None, source: str | None) -> list[int]:
        steps = [stored.step for stored in await self._stored_steps(source)]
        in_memory = [resume.step] if source is None and (resume := self.in_memory(saved)) else []
        return sorted({step.version.step for step in steps + in_memory if source or not step.run})

    async def find(self, request: FindStep) -> Resume:
        """On the first node, since an upload may come between the questions of two ranks."""
        source, number = request.source, request.step
        resume = None if source else self.in_memory(request.saved)
        if resume and resume.step.version.step == number and not resume.step.run:
            return resume
        steps = await self._round.once(("steps", source, number, request.turn), partial(self._stored_steps, source))
        for stored in steps:
            if number in (None, stored.step.version.step) and (source or not stored.step.run):
                if source:
                    logger.info("loading step %d from %s", stored.step.version.step, stored.folder)
                return Resume(stored.step, stored.step.world_size == self._peers.placement.world_size, stored.folder)
        if number is None:
            raise CheckpointError(f"{source} holds no checkpoint.")
        there = await self.steps(request.saved, source)
        raise CheckpointError(f"{source or 'This job'} has no step {number}. Its steps are {there[-20:]}.")

    async def last_steps(self, turn: int) -> dict[str, Resume] | None:
        """On the first node, since a rank that is ahead may persist the next."""
        if (catalog := self._node.catalog) is None:
            return None
        find = partial(last_steps, catalog, self._peers.placement.world_size)
        return await self._round.once(("last steps", turn), partial(patiently, find))

    def in_memory(self, saved: Step | None) -> Resume | None:
        return Resume(saved) if saved else self._opening.resume

    async def _stored_steps(self, source: str | None) -> list[StoredStep]:
        if source:
            try:
                return await patiently(partial(steps_at, self._node.blob, source))
            except CorruptError as error:
                raise _damaged(source, error) from None
        catalog = self._node.catalog
        return await patiently(partial(catalog.steps, await patiently(catalog.attempts))) if catalog else []

    async def _manifest(self, folder: str) -> Manifest | FirstManifest:
        read = partial(read_manifest, self._node.blob, folder)
        return await self._round.once(("manifest", folder), partial(patiently, read))

    async def _fetch_own(self, key: Key) -> None:
        if not self._node.buffers.find(key):
            try:
                await self._round.once(key, partial(self._ask_holders, key, self._receive))
            finally:
                self._round.forget(key)

    async def _await_header(self, key: Key) -> IncomingPart | None:
        """Of one of the node's own parts. Gives None once all of it is here."""
        if not (self._node.buffers.find(key) or key in self._incoming):
            whole = asyncio.ensure_future(self._fetch_own(key))
            whole.add_done_callback(lambda _: self._node.changes.announce())
            try:
                await self._node.changes.until(lambda: whole.done() or key in self._incoming)
                if whole.done():
                    whole.result()
            finally:
                whole.cancel()  # That ends only this wait for the transfer.
        return self._incoming.get(key)

    async def _visit(self, key: Key, folder: str | None) -> Buffer | IncomingPart:
        """Such a part stays out of the pool, since resharding reads more of them than a node has room for."""

        async def bring() -> Buffer | IncomingPart:
            return await (self._download(key, folder) if folder else self._ask_holders(key, self._receive_header))

        if any(folder != other for _, other in self._visitors):  # As when a restart reads one run after another.
            self.end_visits()
        try:
            return await self._round.once((key, folder), bring)
        finally:
            self._visitors.add((key, folder))
            # A resumable run reads its state a few keys at a time.
            stay = VISIT if len(self._peers.own_ranks) > 1 or (key.step.run and key.kind == "state") else 0
            asyncio.get_running_loop().call_later(stay, self._round.forget, (key, folder))

    async def _download(self, key: Key, folder: str) -> Buffer:
        try:
            return await self._node.pieces.download_part(folder, await self._manifest(folder), key)
        except CorruptError as error:
            raise _damaged(folder, error) from None

    async def _ask_holders(self, key: Key, receive: Callable[[Key, PartInfo, Peer, Link], Awaitable[T]]) -> T:
        trouble: object = "later saves have taken its place"
        for holder in self._holders_of(key):
            try:
                async with self._peers.link(holder) as link:
                    return await receive(key, await link.ask(Fetch(key), PartInfo), self._peers.nodes[holder], link)
            except CheckpointError as error:
                trouble = error
        raise _lost(key, trouble)

    async def _receive(self, key: Key, info: PartInfo, holder: Peer, link: Link) -> None:
        node = self._node
        with node.buffers.writing(key, info.size) as buffer:
            part = IncomingPart(key, info, holder, buffer, node.frozen, node.spares.take)
            await part.fetch_header(link)
            self._incoming[key] = part
            node.changes.announce()
            try:
                await part.fetch_all(link)
            finally:
                del self._incoming[key]

    async def _receive_header(self, key: Key, info: PartInfo, holder: Peer, link: Link) -> IncomingPart:
        """Of the rest, only the bytes that workers await are fetched, and only those take memory."""
        part = IncomingPart(key, info, holder, Buffer().resize(info.size), self._node.frozen)
        await part.fetch_header(link)
        return part

    def _holders_of(self, key: Key) -> list[int]:
        """In another order on each node, so that newcomers do not all ask the same one."""
        holders = [*self._census.holders_of(key)] or (self._peers.placement.owner_of(key),)
        others = [holder for holder in holders if holder is not None and holder != self._peers.own]
        turn = self._peers.own % len(others) if others else 0
        return others[turn:] + others[:turn]

    @cached_property
    def _census(self) -> Census:
        return Census(self._peers.placement, dict(enumerate(map(keys_in, self._opening.holdings))))


async def await_bytes(part: IncomingPart, spans: list[ByteSpan]) -> list[ByteSpan]:
    """Gives what is still missing."""
    try:
        await part.fetcher.fetch(spans)
    except OSError as error:
        raise _lost(part.key, error) from None
    return part.fetcher.missing()


def _lost(key: Key, why: object) -> CheckpointError:
    return CheckpointError(f"Cannot get the {key.kind} of step {key.step.version.step} from a peer: {why}")


def _damaged(folder: str, error: CorruptError) -> CheckpointError:
    return CheckpointError(f"The checkpoint {folder} is damaged: {error}.")
