"""Answers the leader's probes: which other nodes this one cannot reach."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from ...config import Timeouts
from ...system.threads import start_task
from ..protocol.links import probed_by
from ..protocol.messages import Links, Node, View
from .heartbeats import answers

MAX_CONNECTIONS = 128


class Prober:
    def __init__(self, node_id: str, timeouts: Timeouts, on_change: Callable[[], None]) -> None:
        self.links = Links()
        self._node_id, self._timeouts, self._on_change = node_id, timeouts, on_change
        self._view = View()
        self._task: asyncio.Task[None] | None = None
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._is_closed = False

    def saw(self, view: View) -> None:
        before, self._view = self._view, view
        if view.probe.id != before.probe.id and not self._is_closed:
            if self._task:
                self._task.cancel()
            if (nodes := probed_by(view.probe, self._node_id)) is not None:
                self._task = start_task("probe", self._keep_trying(view.probe.id, nodes))

    def close(self) -> None:
        self._is_closed = True
        if self._task:
            self._task.cancel()

    async def _keep_trying(self, probe_id: str, nodes: list[Node]) -> None:
        while True:
            verdicts = await asyncio.gather(*map(self._is_cut_off, nodes))
            nodes = [node for node, is_cut_off in zip(nodes, verdicts, strict=True) if is_cut_off]
            if (links := Links(probe_id, tuple(node.id for node in nodes))) != self.links:
                self.links = links
                self._on_change()
            if not nodes:
                return
            await asyncio.sleep(self._timeouts.keep_alive_interval)

    async def _is_cut_off(self, node: Node) -> bool:
        async with self._connections:
            return node.id not in self._view.dropped and not await answers(node, self._timeouts)
