"""torch's `TCPStore`, served from a listener of ours: for the rendezvous, and for each round's workers."""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
import uuid
from collections.abc import Collection
from typing import Any

import psutil
from torch.distributed import TCPStore

from ...system.sockets import LOOPBACK, MAX_STRANGERS, STRANGER_TIMEOUT, is_loopback, listen
from ..protocol.messages import Offer

_TCP_INFO = struct.Struct("44xI72xQ")
"""Of Linux's `tcp_info`: milliseconds since data was last sent, and the bytes that were sent and acknowledged."""


def serve_store(listener: socket.socket) -> TCPStore:
    """Hands a listening socket to a new store, which would otherwise bind every address."""
    host, port = listener.getsockname()[:2]
    host = host if is_loopback(host) else LOOPBACK
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class RoundStore:
    """The workers' store, which is new in every round. Every node has a port ready, in case it gets rank 0."""

    def __init__(self, bind_host: str) -> None:
        self._listener = listen(bind_host)
        self._server: TCPStore | None = None
        self.port: int = self._listener.getsockname()[1]

    def offer(self, nproc: int = 1, checkpoints: Any = None, step: int = -1) -> Offer:
        return Offer(uuid.uuid4().hex[:12], nproc, self.port, checkpoints, step)

    def enter_round(self, node_rank: int) -> None:
        if node_rank == 0:
            self._server = serve_store(self._listener)
        self._listener.close()

    def close(self) -> None:
        self._listener.close()
        self._server = None


def cut_off_strangers(ports: Collection[int]) -> None:
    """A store keeps every connection for ever. Its clients get an answer as they connect, and strangers never do."""
    strangers = []
    with contextlib.suppress(OSError, psutil.Error):
        for found in psutil.Process().net_connections("tcp") if ports and sys.platform == "linux" else ():
            if found.raddr and found.laddr.port in ports:
                with contextlib.suppress(OSError), socket.fromfd(found.fd, found.family, found.type) as connection:
                    age, sent = _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128))
                    strangers += [] if sent else [(age / 1000, found)]
    for place, (age, found) in enumerate(sorted(strangers, key=lambda stranger: stranger[0])):
        if age > (STRANGER_TIMEOUT if place < MAX_STRANGERS else 1):
            with contextlib.suppress(OSError), socket.fromfd(found.fd, found.family, found.type) as connection:
                if connection.getpeername()[:2] == tuple(found.raddr):  # The descriptor may have been used again.
                    connection.shutdown(socket.SHUT_RDWR)
