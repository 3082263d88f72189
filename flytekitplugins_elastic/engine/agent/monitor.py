"""Samples this node's workers and memory once a second, and on rank 0's node gathers the samples of all.

They travel as datagrams, so no node ever waits for another, and one that is lost costs a point of a curve.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ...progress.counter import RING_SLOTS, Cell, ProgressCounter
from ...system.limits import memory_use
from ...system.log import logger
from ...system.sockets import listen_for_datagrams
from ...system.threads import in_thread, start_task
from ..protocol.events import Readings
from ..protocol.messages import Message, View
from ..protocol.stragglers import UNSEEN, Counts, StragglerFinder
from ..protocol.texts import list_names
from .journal import Journal

SAMPLE_INTERVAL = 1.0
MAX_METRICS = 64
SILENCE = 30.0
_VALUES_IN_A_DATAGRAM = 8


class _Sample(Message, frozen=True):
    round_id: str
    node: str
    memory: tuple[int, int]
    counts: dict[int, Counts] = {}
    values: tuple[tuple[int, str, int, float], ...] = ()
    """Each with its rank, name and step."""


class _Gathering:
    """One round's samples, on rank 0's node."""

    def __init__(self, view: View) -> None:
        self._began, self.finder = time.monotonic(), StragglerFinder()
        self.hosts = [member.node.name for member in view.members for _ in range(member.offer.nproc)]
        self._names, self._unheard = set(self.hosts), set(self.hosts)
        self._loggers: dict[str, int] = {}
        """A curve shows the values of the lowest rank that logs it."""
        self._has_too_many = False
        self.counts: dict[int, Counts] = {}
        self.values: list[tuple[str, int, float]] = []
        self.memory: dict[str, tuple[int, int]] = {}

    def add(self, sample: _Sample) -> None:
        if sample.node not in self._names:
            return
        self._unheard.discard(sample.node)
        self.memory[sample.node] = sample.memory
        self.counts |= {rank: counts for rank, counts in sample.counts.items() if 0 <= rank < len(self.hosts)}
        for rank, name, step, value in sample.values:
            if name not in self._loggers and len(self._loggers) >= MAX_METRICS:
                if not self._has_too_many:
                    logger.warning("the report draws %d metrics, and leaves out %r and any more", MAX_METRICS, name)
                self._has_too_many = True
            elif rank <= self._loggers.setdefault(name, rank):
                self._loggers[name] = rank
                self.values.append((name, step, value))

    def warn_of_silence(self) -> None:
        if self._unheard and time.monotonic() - self._began > SILENCE:
            names, self._unheard = list_names(sorted(self._unheard)), set()
            logger.warning("no samples come from %s, so no straggler is found there: let UDP pass between nodes", names)


class Monitor:
    def __init__(self, name: str, bind_host: str | None, journal: Journal) -> None:
        """A job of one node has no host to bind."""
        self._name, self._journal, self._view = name, journal, View()
        self._counters: Callable[[], Mapping[int, ProgressCounter]] | None = None
        self._gathering: _Gathering | None = None
        self._has_said_unseen = False
        self._address: tuple[Any, ...] | None = None
        """Of rank 0's node, as `getaddrinfo` gives it."""
        self._socket = None if bind_host is None else listen_for_datagrams(bind_host)
        self.port: int = self._socket.getsockname()[1] if self._socket else 0
        if self._socket:
            asyncio.get_running_loop().add_reader(self._socket, self._receive, self._socket)
        self._task = start_task("monitor", self._keep_sampling())

    def begin_round(self, view: View, node_rank: int, counters: Callable[[], Mapping[int, ProgressCounter]]) -> None:
        self._view, self._counters, self._address = view, counters, None
        self._gathering = _Gathering(view) if node_rank == 0 else None

    def end_round(self) -> None:
        """Takes what the workers logged last."""
        self._sample()
        self._counters = self._gathering = None

    def close(self) -> None:
        self._task.cancel()
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_INTERVAL)
            if self._counters and not (self._gathering or self._address):
                await self._find_first_node()
            self._sample()
            if gathering := self._gathering:
                gathering.warn_of_silence()
                if not self._has_said_unseen and any(each.polls == UNSEEN for each in gathering.counts.values()):
                    self._has_said_unseen = True
                    logger.info(
                        "stragglers are not looked for: under NCCL that needs TORCH_NCCL_ENABLE_TIMING=1, "
                        "and no group that has both collectives and send or recv"
                    )
                for straggler in gathering.finder.find(time.monotonic(), gathering.counts)[:3]:
                    self._journal.straggler(straggler, gathering.hosts[straggler.rank])

    def _sample(self) -> None:
        if self._counters is None:
            return
        counters, gathering = self._counters(), self._gathering
        cells = Cell.POLLS, Cell.WAITS, Cell.COLLECTIVES
        counts = {rank: Counts(*(int(each.cells[cell]) for cell in cells)) for rank, each in counters.items()}
        sample = _Sample(self._view.round_id, self._name, memory_use(), counts, self._read_values(counters))
        if gathering is None:
            return self._send(sample)
        gathering.add(sample)
        first = counters.get(0)
        step = (first.cells[Cell.STEP_TIME], first.step) if first and first.step is not None else None
        self._journal.measured(Readings(self._view.round, time.time(), step, tuple(gathering.values), gathering.memory))
        gathering.values, gathering.memory = [], {}

    def _read_values(self, counters: Mapping[int, ProgressCounter]) -> tuple[tuple[int, str, int, float], ...]:
        """All of rank 0's, and of other ranks only the newest for each name."""
        newest = {
            value[0]: (rank, *value)
            for rank in sorted(counters, reverse=True)
            for value in (counters[rank].read(MAX_METRICS) if rank else ())
        }
        first = counters[0].read(RING_SLOTS) if 0 in counters else ()
        return *((0, *value) for value in first), *newest.values()

    async def _find_first_node(self) -> None:
        view, first = self._view, self._view.members[0]
        with contextlib.suppress(OSError):
            found = await in_thread("resolve", socket.getaddrinfo, first.node.host, first.offer.sample_port)
            self._address = found[0] if view is self._view else None

    def _send(self, sample: _Sample) -> None:
        if self._address is None:
            return
        # Rank 0's node says so, if none arrives.
        with contextlib.suppress(OSError), socket.socket(self._address[0], socket.SOCK_DGRAM) as sender:
            for start in range(0, len(sample.values) or 1, _VALUES_IN_A_DATAGRAM):
                part = msgspec.structs.replace(sample, values=sample.values[start : start + _VALUES_IN_A_DATAGRAM])
                sender.sendto(msgspec.msgpack.encode(part), socket.MSG_DONTWAIT, self._address[-1])

    def _receive(self, receiver: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):
            sample = msgspec.msgpack.decode(receiver.recv(65536), type=_Sample)
            if self._gathering and sample.round_id == self._view.round_id:
                self._gathering.add(sample)
