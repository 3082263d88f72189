"""Moves a part from one node to another. Its frozen file comes along only if the receiver lacks that.

A load asks the holder (`Fetch`), and a copy is offered by the holder (`Keep`). Either way the receiver then pulls the
bytes, on that connection and on as many more as their size is worth.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable

from ...format import layout
from ...format.messages import ByteSpan, CheckpointError, Frozen, Key
from ..memory.buffer import Buffer, FrozenBuffer, FrozenBuffers
from . import streams
from .link import Link
from .messages import Fetch, Keep, PartInfo
from .team import PEER_TIMEOUT, Peer

LOAD_RETRIES = 2
"""With the same holder. Two nodes' states may differ, and a worker may have read some of this one's already."""
WORTH_A_CHOICE = 1 << 20
"""A smaller part comes whole, along with its header."""


async def answer_fetch(link: Link, buffer: Buffer) -> None:
    """The caller holds the buffer."""
    await link.answer(_describe(buffer))
    await streams.serve(link, _files_of(buffer), lambda: True)


async def send_copy(link: Link, sender: Peer, key: Key, buffer: Buffer, is_wanted: Callable[[], bool]) -> None:
    """It does not hold the buffer, and fails if a save takes that."""
    files = _files_of(buffer)
    if await link.ask(Keep(key, _describe(buffer), sender.host, sender.inventory), bool):
        await streams.serve(link, files, lambda: buffer.key == key and is_wanted())
        await link.await_answer()


async def receive_copy(link: Link, request: Keep, buffer: Buffer, frozen: FrozenBuffers) -> None:
    """The caller answers once more, when the part is in its place."""
    sender = Peer(request.host, 0, request.inventory)
    part = IncomingPart(request.key, request.part, sender, buffer, frozen, retries=0)  # The copy itself is retried.
    await link.answer(True)
    await part.fetch_all(link)
    await link.write(streams.END)


class IncomingPart:
    def __init__(
        self,
        key: Key,
        info: PartInfo,
        holder: Peer,
        buffer: Buffer,
        frozen: FrozenBuffers,
        new_buffer: Callable[[int], Buffer] = lambda size: Buffer().resize(size),
        retries: int = LOAD_RETRIES,
    ) -> None:
        """`info` is what the holder has said of it, and `frozen` has this node's frozen files."""
        self.key, self.buffer, self._info, self._frozen = key, buffer, info, frozen
        at_hand = buffer.frozen = frozen.get(info.frozen.name) if info.frozen else None
        if info.frozen and not at_hand:
            buffer.frozen = FrozenBuffer(info.frozen.name, new_buffer(info.frozen.size))
        complete = [at_hand.contents] if at_hand else []
        self.fetcher = streams.BlockFetcher(_files_of(buffer), lambda: _dial(holder, key, info), complete, retries)

    async def fetch_header(self, link: Link) -> None:
        """With it, a worker can tell which bytes it needs."""
        size = self._info.size
        start = self._info.header_offset if size > WORTH_A_CHOICE else 0
        await self.fetcher.fetch([ByteSpan(0, 0, 1), ByteSpan(0, start, size - start)], link)

    async def fetch_all(self, link: Link) -> None:
        buffer, files = self.buffer, _files_of(self.buffer)
        await self.fetcher.fetch([ByteSpan(number, 0, file.size) for number, file in enumerate(files)], link)
        buffer.is_allocated = True
        # Only now, or another part could point into a file that is not whole.
        buffer.frozen = buffer.frozen and self._frozen.add(buffer.frozen.name, buffer.frozen.contents)


@contextlib.asynccontextmanager
async def _dial(holder: Peer, key: Key, expected: PartInfo) -> AsyncIterator[Link]:
    with await Link.open(holder.host, holder.inventory.port, holder.inventory.token, PEER_TIMEOUT) as link:
        try:
            info = await link.ask(Fetch(key), PartInfo)
        except CheckpointError as error:  # It would go out as an answer, on a connection that expects spans.
            raise ConnectionAbortedError(str(error)) from None
        if info != expected:
            raise ConnectionAbortedError("the part has changed while it was being sent")
        yield link


def _describe(buffer: Buffer) -> PartInfo:
    frozen = Frozen(buffer.frozen.name, buffer.frozen.size) if buffer.frozen else None
    return PartInfo(buffer.size, layout.read_preamble(buffer.fd)[0], frozen)


def _files_of(buffer: Buffer) -> list[Buffer]:
    return [buffer, buffer.frozen.contents] if buffer.frozen else [buffer]
