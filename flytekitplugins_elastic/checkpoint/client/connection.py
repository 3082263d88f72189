"""A process's connection to its node's server. Outside an Elastic task, the process is given one of its own."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from ...system import pause
from ..format.channel import Channel
from ..format.location import BlobLocation, any_filesystem
from ..format.messages import CheckpointError, Greet, Request
from ..server.server import ADDRESS_VARIABLE, CheckpointServer


class Client:
    def __init__(self, address: str, rank: int, local_rank: int, world_size: int, is_in_job: bool = True) -> None:
        self.is_in_job = is_in_job
        self.rank, self.local_rank, self.world_size = rank, local_rank, world_size
        self._token, _, self._address = address.replace("@", "\0").partition(":")
        self._lock = threading.RLock()
        self._channel: Channel | None = None
        self.round: int = self.ask(Greet(), int)

    def another(self) -> Client:
        """With a connection of its own."""
        other = copy.copy(self)
        other._lock, other._channel = threading.RLock(), None
        return other

    def ask(self, request: Request, answer_type: Any = None) -> Any:
        with self.conversation() as channel:
            return channel.ask(request, answer_type)

    @contextlib.contextmanager
    def conversation(self) -> Iterator[Channel]:
        """One that is cut short ends the connection, and the server then drops what was half written."""
        with self._lock:
            channel, self._channel = self._channel or Channel(self._address, self._token), None
            try:
                yield channel
            except BaseException:
                channel.close()
                raise
            if self._channel:  # A signal handler has had a conversation inside this one.
                self._channel.close()
            self._channel = channel


_client: Client | None = None
_standalone: CheckpointServer | None = None
_lock = threading.Lock()


def current_client() -> Client:
    global _client, _standalone
    pause.until_promoted("at its first use of checkpoint")
    with _lock:
        if _client is None and ADDRESS_VARIABLE in os.environ:
            rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
            _client = Client(os.environ[ADDRESS_VARIABLE], rank, local_rank, world_size)
        elif _client is None:
            if _standalone is None:
                _standalone = CheckpointServer()
                _standalone.begin_round(1, 0, [("", 1, _standalone.inventory().result())])
            _client = Client(_standalone.address, rank=0, local_rank=0, world_size=1, is_in_job=False)
        return _client


def give_standalone_server_a_folder() -> None:
    """It is not removed, since what `persist` gives must outlive the process."""
    with _lock:
        if _standalone and not _standalone.node.catalog:
            _standalone.use(BlobLocation(any_filesystem, tempfile.mkdtemp(prefix="flyte-elastic-"))).result()


def close_standalone_server() -> None:
    global _client, _standalone
    if ADDRESS_VARIABLE in os.environ:
        raise CheckpointError("reset() is for unit tests: inside an Elastic task, checkpoints end with the task.")
    with _lock:
        if _standalone:
            _standalone.close()
        _client = _standalone = None


def _forget_after_fork() -> None:
    global _client, _lock
    _client, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
