"""A server's side of one connection, from a worker or from a peer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..format import layout
from ..format import messages as m
from ..format.channel import Channel

if TYPE_CHECKING:
    from .server import CheckpointServer, RoundState

SIBLING_TIMEOUT = 600.0
HOLD_TIMEOUT = 2.0


class _Connection(contextlib.ExitStack):
    """What is entered on it is held until the connection ends."""

    def __init__(self, server: CheckpointServer, channel: Channel) -> None:
        super().__init__()
        self._server, self._channel = server, channel

    def __enter__(self) -> Callable[[Any], None]:  # type: ignore[override]
        return self.handle

    def handle(self, request: Any) -> None:
        raise NotImplementedError


class WorkerConnection(_Connection):
    def __init__(self, server: CheckpointServer, channel: Channel) -> None:
        super().__init__(server, channel)
        assert server.round is not None, "workers start after their round"
        self._round = server.round
        self._writes, self._loan = (self.enter_context(contextlib.ExitStack()) for _ in range(2))
        self._neighbour: Channel | None = None
        self.callback(lambda: self._neighbour.close() if self._neighbour else None)

    def handle(self, request: m.WorkerRequest) -> None:
        server, current, answer = self._server, self._round, self._channel.answer
        self._loan.close()
        match request:
            case m.Reserve(key, size):
                buffer = self._writes.enter_context(server.buffers.writing(key, size, allocate=True))
                answer(m.Reserved(buffer.id, server.buffers.living()), [buffer.fd])
            case m.Commit(step, rank, small_parts):
                for kind, contents in small_parts.items():
                    buffer = self._writes.enter_context(server.buffers.writing(step.key(kind, rank), len(contents)))
                    os.pwrite(buffer.fd, contents, 0)
                self._writes.close()
                if "rank" in step.kinds:
                    self._neighbour = server.replicate(current, m.Key(step, "rank", rank), self._neighbour)
                server.note_saved(current, step, rank)
                if step.has_ranked_parts:
                    answer()
            case m.Greet():
                answer(current.peers.round)
            case m.FindResume(None):
                answer(current.restore.decide())
            case m.FindResume(step) if step:
                if not current.await_step(step, SIBLING_TIMEOUT):
                    raise m.CheckpointError(f"Not every rank has saved step {step.version.step}: call save() on all.")
                answer(m.Resume(step))
            case m.Borrow(key):
                answer(fds=[self._loan.enter_context(current.restore.part(key)).fd])
            case m.Outline(key):
                answer(current.restore.outline(key))
            case m.Preview(key):
                answer(current.restore.preview(key))
            case m.Release():
                answer()
            case _:
                self._handle_file(request)

    def _handle_file(self, request: m.WorkerRequest) -> None:
        server, current, answer = self._server, self._round, self._channel.answer
        if not current.files_are_current.wait(SIBLING_TIMEOUT):
            raise m.CheckpointError("This node is still fetching elastic-agent:// files from its peers.")
        match request:
            case m.PutFile(path):
                server.files.put(path, self._channel.fds.pop() if self._channel.fds else None, current.peers.round)
                server.share_files(current)
                answer()
            case m.OpenFile(path):
                _, contents = server.files.get(path)
                answer(fds=[contents.fd] if contents else [])
            case m.ListFiles(prefix):
                answer(server.files.listing(prefix))


class PeerConnection(_Connection):
    def handle(self, request: m.PeerRequest) -> None:
        server, channel = self._server, self._channel
        match request:
            case m.Fetch(key) | m.Outline(key) | m.Preview(key):
                with server.buffers.holding(key) as buffer:
                    if buffer is None:
                        raise m.CheckpointError("it has been written over")
                    if isinstance(request, m.Outline):
                        return channel.answer(layout.read_outline(buffer.fd))
                    if isinstance(request, m.Preview):
                        return channel.answer(layout.read_header(buffer.fd))
                    channel.answer(buffer.size)
                    channel.send_contents(buffer.fd, buffer.size)
            case m.Keep(key, size):
                with server.buffers.writing(key, size) as buffer:
                    channel.receive_contents(buffer.fd, size)
                channel.answer()
            case m.Hold(step):
                if server.round and server.round.peers.round == step.version.round:
                    server.round.await_step(step, HOLD_TIMEOUT)
                keys = [key for key in server.buffers.parts() if key.step == step]
                channel.answer([key for key in keys if self.enter_context(server.buffers.holding(key))])
            case m.AskResume(number):
                channel.answer(self._await_round(number).restore.decide())
            case m.Flush():
                channel.answer()
                if server.uploader:
                    server.uploader.flush()
                channel.answer()
            case m.ListFiles(prefix):
                channel.answer(server.files.listing(prefix))
            case m.FetchFile(path):
                info, contents = server.files.get(path)
                channel.answer(info)
                if info and contents:
                    channel.send_contents(contents.fd, info.size or 0)
            case m.PullFiles(token):
                for peer in server.round.peers.others if server.round else ():
                    if peer.offer.token == token:
                        server.files.pull(peer)
                channel.answer()

    def _await_round(self, number: int) -> RoundState:
        server = self._server
        with server.round_began:
            server.round_began.wait_for(lambda: server.round and server.round.peers.round >= number, SIBLING_TIMEOUT)
        if server.round is None or server.round.peers.round != number:
            raise m.CheckpointError("The round is over.")
        return server.round
