"""Tells other nodes that this one is alive. It runs as a program, with the standard library alone.

It has a process of its own because the agent's GIL can be held for seconds, as by the conversion of a large result.
It ends with the agent, and is silent while the agent is stopped or its loop is stuck.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import time

MAX_STRANGERS, STRANGER_TIMEOUT = 64, 10.0
"""A watcher starts by sending the node's id. Until then, it is a stranger."""
AGENT_TIMEOUT = 600.0


class _Server:
    def __init__(self, listener: int, agent: int, node_id: bytes, interval: float) -> None:
        self._listener, self._agent, self._agent_pid = socket.socket(fileno=listener), agent, os.getppid()
        self._id, self._interval = node_id, interval
        self._strangers: dict[int, tuple[socket.socket, float]] = {}
        self._watchers: dict[int, socket.socket] = {}
        self._poller, self._heard_agent = select.poll(), time.monotonic()
        self._listener.setblocking(False)
        for fd in (listener, agent):
            self._poller.register(fd, select.POLLIN)

    def serve(self) -> None:
        next_beat = 0.0
        while os.getppid() == self._agent_pid:  # A fork of the agent may be holding its socket open.
            for fd, _ in self._poller.poll(1000 * min(1, max(0, next_beat - time.monotonic()))):
                if fd == self._agent:
                    if not os.read(fd, 1024):
                        return
                    self._heard_agent = time.monotonic()
                elif fd == self._listener.fileno():
                    self._accept()
                elif fd in self._strangers:
                    self._greet(fd)
                else:
                    self._drop(fd)  # A watcher says nothing more, until it hangs up.
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self._interval
                self._send(list(self._watchers), b".")
            for fd in [fd for fd, (_, deadline) in self._strangers.items() if time.monotonic() > deadline]:
                self._drop(fd)

    def _accept(self) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            self._drop(next(iter(self._strangers)))
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return time.sleep(0.01)  # It may be out of descriptors for a moment.
        connection.setblocking(False)
        self._strangers[connection.fileno()] = connection, time.monotonic() + STRANGER_TIMEOUT
        self._poller.register(connection, select.POLLIN)
        self._greet(connection.fileno())

    def _greet(self, fd: int) -> None:
        connection, _ = self._strangers[fd]
        try:
            is_watcher = connection.recv(len(self._id)) == self._id
        except BlockingIOError:
            return
        except OSError:
            is_watcher = False
        if not is_watcher:
            return self._drop(fd)
        self._watchers[fd] = self._strangers.pop(fd)[0]
        self._send([fd], self._id)

    def _send(self, watchers: list[int], data: bytes) -> None:
        for fd in watchers if self._is_agent_well() else ():
            with contextlib.suppress(OSError):
                self._watchers[fd].send(data)

    def _is_agent_well(self) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{self._agent_pid}/stat", "rb") as stat:
            if stat.read().rpartition(b") ")[2].startswith(b"T"):
                return False
        return time.monotonic() - self._heard_agent < AGENT_TIMEOUT

    def _drop(self, fd: int) -> None:
        if connection := self._strangers.pop(fd, (None,))[0] or self._watchers.pop(fd, None):
            self._poller.unregister(fd)
            connection.close()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _Server(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].encode(), float(sys.argv[4])).serve()
    os._exit(0)
