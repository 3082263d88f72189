"""Copies a worker's parts of a step into the server's buffers, and commits them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping

import torch

from ..format import layout
from ..format import messages as m
from ..format.channel import Channel
from ..format.messages import SMALL_PART, Key, Kind, Step
from .background import BackgroundCopy
from .connection import Client
from .frozen import FrozenTensors


class Writer:
    def __init__(self, client: Client) -> None:
        self.frozen: dict[Kind, FrozenTensors] = defaultdict(FrozenTensors)
        self.background = BackgroundCopy()
        self._client = client
        self._for_the_background: Client | None = None
        """The program, or its signal handler, may talk to the server while the thread does."""
        self._layouts: dict[Kind, layout.Layout] = {}
        self._targets: dict[int, layout.Target] = {}
        self._scratch: dict[Kind, layout.Scratch] = {}

    def write(self, step: Step, parts: Mapping[Kind, layout.Value], waits: bool, in_background: bool) -> None:
        """`waits` is for the server's answer."""
        for kind in self.frozen.keys() - parts.keys():
            del self.frozen[kind]
        self.background.is_lost = False
        small_parts: dict[Kind, bytes] = {}
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        client = self._client
        if in_background:
            client = self._for_the_background = self._for_the_background or client.another()
        with client.conversation() as server:
            for kind, flat in parts.items():
                packed = self._pack(kind, flat, step)
                if kind == "values" or (packed.size <= SMALL_PART and not packed.frozen):
                    small_parts[kind] = self._as_bytes(kind, packed)
                else:
                    later = self.background.choose(flat.tensors, packed.layout.own) if in_background else ()
                    copies += self._reserve(server, step.key(kind, client.rank), packed).write(packed, later)
            commit = m.Commit(step, client.rank, small_parts, waits or bool(copies))
            if not copies:
                return _commit(server, commit)
        self.background.start(copies, lambda is_whole: self._end(client, commit if is_whole else None))

    def _pack(self, kind: Kind, flat: layout.Value, step: Step) -> layout.Packed:
        offsets = {} if kind == "values" else self.frozen[kind].offsets(flat.tensors, step.version.step)
        packed = layout.Packed(flat, self._layouts.get(kind), self.frozen[kind].file if offsets else None, offsets)
        self._layouts[kind] = packed.layout
        return packed

    def _reserve(self, server: Channel, key: Key, packed: layout.Packed) -> layout.Target:
        file = packed.frozen
        # One that was loaded has room to spare after its header.
        request = m.Reserve(key, packed.size, m.Frozen(file.name, sum(layout.read_preamble(file.fd))) if file else None)
        reserved: m.Reserved = server.ask(request, m.Reserved, [file.fd] if file else [])
        if file and not os.path.sameopenfile(file.fd, server.fds[1]):  # The node had the same already.
            self.frozen[key.kind].file = layout.FrozenFile(file.name, server.fds[1])
        self._targets = {buffer: target for buffer, target in self._targets.items() if buffer in reserved.living}
        if reserved.buffer not in self._targets or self._targets[reserved.buffer].capacity < packed.layout.end:
            self._targets[reserved.buffer] = layout.Target(server.fds[0])
        return self._targets[reserved.buffer]

    def _end(self, client: Client, commit: m.Commit | None) -> None:
        with client.conversation() as server:
            if commit:
                _commit(server, commit)
            else:  # The server drops what a connection has reserved when that ends.
                self._for_the_background = None
                server.close()

    def _as_bytes(self, kind: Kind, packed: layout.Packed) -> bytes:
        # Taken out while in use, since a signal handler may save in the middle of a save.
        scratch = self._scratch.pop(kind, None)
        if scratch is None or scratch.capacity < packed.layout.end:
            scratch = layout.Scratch(max(SMALL_PART, 2 * packed.layout.end))
        contents = scratch.to_bytes(packed)
        self._scratch[kind] = scratch
        return contents


def _commit(server: Channel, commit: m.Commit) -> None:
    server.send(commit)
    if commit.wants_answer:
        server.await_answer()
