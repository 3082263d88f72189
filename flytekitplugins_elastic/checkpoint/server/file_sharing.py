"""`elastic-agent://` files between the nodes of a round.

Every node starts with all files. A write returns once a second node, the writer's keeper, has it too. So nothing that
a program did after a write can outlive that write, and the nodes that are left have the files of one moment.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterable

from ...system.threads import together
from ..format.messages import CheckpointError, FileInfo, ListFiles
from .files import Index
from .node import NodeCheckpoints, RoundState
from .peers.messages import NoteKeepers, PullFiles
from .peers.team import RETRY_PAUSE, SHORT_TIMEOUT, PeerError, Team

COPY_PATIENCE = 60.0
"""For a keeper that does not answer. A lost node ends the round sooner."""


class FileSharing:
    def __init__(self, node: NodeCheckpoints, current: RoundState) -> None:
        self._node, self._files, self._round, self._peers = node, node.files, current, current.peers
        self._is_gathered = False
        self._trouble: CheckpointError | None = None
        self._keeper: int | None = None
        self._uncopied: Index = {}
        self._copying = asyncio.Lock()

    async def gather(self, holders: dict[str, int]) -> None:
        """Takes a node for each digest."""
        try:
            for digest, holder in holders.items():
                if digest != self._files.digest() and holder != self._peers.own:
                    async with self._peers.link(holder) as link:
                        await self._files.pull(link, await link.ask(ListFiles(), Index))
            self._files.begin_round(self._node.generation, self._peers.own)
        except CheckpointError as error:
            self._trouble = error
        self._is_gathered = True
        self._node.changes.announce()

    async def until_gathered(self) -> None:
        await self._node.changes.until(lambda: self._is_gathered or self._round.is_over)
        if self._trouble or not self._is_gathered:
            raise CheckpointError(f"Cannot get the elastic-agent:// files: {self._trouble or 'the round is over'}")

    async def prepare_write(self, path: str) -> FileInfo | None:
        """Gives the file that the write is to replace."""
        if self._keeper is None and self._peers.successors:
            async with self._copying:  # All answer once they have the last round's files, with none of this one's.
                await self._appoint(self._peers.successors[0] if self._keeper is None else self._keeper)
        return (await self._newest(path)).get(path, (None, None))[0]

    async def copy(self, path: str, info: FileInfo) -> None:
        self._uncopied[path] = info
        deadline = time.monotonic() + COPY_PATIENCE
        async with self._copying:
            while path in self._uncopied:
                news = dict(self._uncopied)
                try:
                    await self._appoint(await self._find_keeper(news))
                except CheckpointError as error:
                    if not isinstance(error, PeerError) or self._round.is_over or time.monotonic() > deadline:
                        raise CheckpointError(f"It cannot be copied to a second node: {error}") from None
                    await asyncio.sleep(RETRY_PAUSE)
                else:
                    self._uncopied = {name: each for name, each in self._uncopied.items() if news.get(name) != each}

    async def hand_over(self) -> None:
        """Gives the first node that stays what this one has written, and what it keeps for others."""
        async with self._copying:
            if (keeper := await self._find_keeper(self._files.listing())) == self._peers.own:
                raise CheckpointError("no node that stays can take its elastic-agent:// files")
            writers = [w for w, kept_by in self._files.keepers.items() if self._peers.own in (w, kept_by)]
            await self._announce(writers, keeper)

    async def listing(self, prefix: str) -> Index:
        return {path: info for path, (info, _) in (await self._newest(prefix)).items() if info.size is not None}

    async def fetch(self, path: str) -> None:
        """If another node has a newer version."""
        info, holder = (await self._newest(path)).get(path, (None, self._peers.own))
        if info and holder != self._peers.own:
            async with self._peers.link(holder) as link:
                await self._files.pull(link, {path: info})

    async def _newest(self, prefix: str) -> dict[str, tuple[FileInfo, int]]:
        """With a node that has it. Only those that have written in this round are asked."""

        async def ask(writer: int, keeper: int) -> tuple[Index, int]:
            with contextlib.suppress(PeerError):
                return await self._peers.ask(writer, ListFiles(prefix), Index, SHORT_TIMEOUT), writer
            return await self._peers.ask(keeper, ListFiles(prefix), Index), keeper

        answers = await together(ask(*pair) for pair in self._files.keepers.items() if self._peers.own not in pair)
        newest: dict[str, tuple[FileInfo, int]] = {}
        for listing, holder in [(self._files.listing(prefix), self._peers.own), *answers]:
            newest |= {p: (i, holder) for p, i in listing.items() if p not in newest or i.stamp > newest[p][0].stamp}
        return newest

    async def _find_keeper(self, news: Index) -> int:
        """The next node that is neither dead nor leaving, once it has the files. This one, if there is none."""
        for member in self._peers.successors:
            with self._peers.naming(member):
                try:
                    link = await self._peers.connect(member, SHORT_TIMEOUT)
                except ConnectionError:
                    continue
                with link:
                    listing = news if member == self._keeper else self._files.listing()
                    if await link.ask(PullFiles(self._peers.own, self._node.generation, listing), bool):
                        return member
        return self._peers.own

    async def _appoint(self, keeper: int) -> None:
        if keeper != self._keeper and self._peers.successors:
            await self._announce([self._peers.own], keeper)
            self._keeper = keeper

    async def _announce(self, writers: Iterable[int], keeper: int) -> None:
        with Team(self._peers, SHORT_TIMEOUT) as team:
            await team.ask_the_living(NoteKeepers(self._node.generation, dict.fromkeys(writers, keeper)))

    async def keep(self, request: PullFiles) -> bool:
        await self._join(request.generation)
        if not self._node.is_leaving:
            async with self._peers.link(request.holder, SHORT_TIMEOUT) as link:
                await self._files.pull(link, request.listing)
        return not self._node.is_leaving  # Its hand-over may have begun meanwhile.

    async def note_keepers(self, request: NoteKeepers) -> None:
        await self._join(request.generation)
        self._files.keepers |= request.keepers

    async def _join(self, generation: int) -> None:
        await self.until_gathered()
        if self._files.generation != generation:
            raise CheckpointError("The round is over.")
