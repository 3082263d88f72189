"""Clients of the rendezvous store, and the end of the threads that are left behind in their calls."""

from __future__ import annotations

import atexit
import contextlib
import socket
import threading
import time
from datetime import timedelta
from typing import Any

import psutil
from torch.distributed import TCPStore

from ...config import Endpoint
from . import native_log

EXIT_PATIENCE = 2.0
_FOREVER = timedelta(days=20)  # About the longest that fits the store's milliseconds. Waits are repeated.
_ports: set[int] = set()


def open_client(address: Endpoint, connect_timeout: float) -> Any:
    """Use it only on a thread whose name begins with `c10d-`."""
    _ports.add(address.port)
    store = TCPStore(address.host, address.port, timeout=timedelta(seconds=connect_timeout))
    store.set_timeout(_FOREVER)
    return store


@atexit.register
def _end_threads() -> None:
    """One that came back from torch while Python shuts down would abort the process, even after a success."""
    if not (threads := [thread for thread in threading.enumerate() if thread.name.startswith("elastic-c10d-")]):
        return
    native_log.hide_warnings(__name__)
    with contextlib.suppress(OSError, psutil.Error):
        for found in psutil.Process().net_connections("tcp"):
            if found.raddr and found.raddr.port in _ports:
                with contextlib.suppress(OSError), socket.fromfd(found.fd, found.family, found.type) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + EXIT_PATIENCE
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
