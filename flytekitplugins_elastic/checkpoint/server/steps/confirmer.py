"""Finds out which step all nodes have saved. Until a node knows that, it keeps the step before."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from functools import partial

from ...format.messages import CheckpointError, Key, Step, Version
from ..memory.retention_io import SavedByAll
from ..memory.room import answer_report
from ..node import NodeCheckpoints, RoundState
from ..peers.messages import Discard, NoteSaved
from ..peers.team import RETRY_PAUSE, SHORT_TIMEOUT, Team


class Confirmer:
    def __init__(self, node: NodeCheckpoints, current: RoundState) -> None:
        self._node, self._round = node, current
        self._reports: dict[int, tuple[Version, ...]] = {}
        self._uncommitted: dict[str, Step] = {}

    def note_reserved(self, key: Key) -> None:
        """A step that a rank has left unfinished will never be complete, and later saves need its room."""
        last, self._uncommitted[key.name] = self._uncommitted.get(key.name), key.step
        if last and last.version < key.step.version and last.has_ranked_parts:
            self._round.start(("discard", last), partial(self._discard, last))

    def note_committed(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._uncommitted.pop(key.name, None)

    async def report_saves(self) -> None:
        """On every node."""
        node, peers = self._node, self._round.peers
        answered: tuple[Version, ...] = ()

        def has_news() -> bool:
            state = node.buffers.state
            return state.saved[-1:] not in ((), (state.confirmed,), answered[-1:])

        while True:
            with contextlib.suppress(CheckpointError), Team(peers, SHORT_TIMEOUT) as team:
                while await node.changes.until(has_news):
                    request = NoteSaved(peers.own, node.buffers.state.saved)
                    if version := await (team.ask(0, request, Version | None) if peers.own else self.confirm(request)):
                        node.buffers.tell(SavedByAll(version))
                    answered = request.saved
            await asyncio.sleep(RETRY_PAUSE)

    async def confirm(self, request: NoteSaved) -> Version | None:
        """On the first node."""
        node = self._node
        self._reports[request.node] = request.saved
        node.changes.announce()
        await node.changes.until(lambda: answer_report(node.buffers.state, self._reports, request.node) is not None)
        return max(answer_report(node.buffers.state, self._reports, request.node) or (), default=None)

    async def _discard(self, step: Step) -> None:
        with Team(self._round.peers, SHORT_TIMEOUT) as team:
            await team.ask_the_living(Discard(step))
