"""An etcd of a local run's own, on loopback. It runs under a supervisor, so it ends with its caller."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from functools import partial

from ...log import logger
from ...system import LOOPBACK, free_port
from ..worker import transport
from ..worker.wire import WorkerEvent
from .group import KILL_TIMEOUT
from .process import Process, ProcessSpec
from .start_methods import StartMethod


def find_etcd() -> str | None:
    return shutil.which("etcd")


class LocalEtcd:
    def __init__(self, url: str, starter: StartMethod, env: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="flyte-elastic-etcd-")
        self._is_closing = False
        peer = f"http://{LOOPBACK}:{free_port()}"
        command = [
            *(str(find_etcd()), f"--data-dir={self._folder.name}", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            *("--heartbeat-interval=10", "--election-timeout=100"),  # It starts with an election.
        ]
        env = {name: value for name, value in env.items() if not name.startswith("ETCD_")}
        self._spec = ProcessSpec(transport.dump_work(partial(os.execv, command[0], command)), env, shown=False)
        self._process = Process(starter, self._spec, self._on_note)

    def close(self) -> None:
        self._is_closing = True
        self._process.close()
        self._process.gone.wait(KILL_TIMEOUT)
        os.close(self._spec.work)
        self._folder.cleanup()

    def _on_note(self, process: Process, note: WorkerEvent) -> None:
        if note.kind == "exit" and not self._is_closing:
            logger.error("the local etcd ended with status %d:\n%s", note.number, process.last_output)
