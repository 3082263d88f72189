"""An etcd of a local run's own, on loopback. It runs under a supervisor, so it ends with its caller."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from functools import partial

from ...system.log import logger
from ...system.sockets import LOOPBACK, free_port
from ..output import HIDDEN
from ..protocol.leader import KILL_TIMEOUT
from ..spec import Spec
from ..worker import transport
from ..worker.wire import WorkerEvent
from .process import Launcher, Process, ProcessSpec, until_gone


def find_etcd() -> str | None:
    return shutil.which("etcd")


@contextlib.asynccontextmanager
async def local_etcd(spec: Spec, launcher: Launcher) -> AsyncIterator[None]:
    is_wanted = True

    def on_event(process: Process, event: WorkerEvent) -> None:
        if event.kind == "exit" and is_wanted:
            logger.error("the local etcd ended with status %d:\n%s", event.number, process.last_output)

    await launcher.until_ready()
    with tempfile.TemporaryDirectory(prefix="flyte-elastic-etcd-") as folder:
        url, peer = spec.join.endpoint, f"http://{LOOPBACK}:{free_port()}"
        command = [
            *(str(find_etcd()), f"--data-dir={folder}", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            *("--heartbeat-interval=10", "--election-timeout=100"),  # It starts with an election.
        ]
        env = {name: value for name, value in spec.env.items() if not name.startswith("ETCD_")}
        with open(transport.dump_work(partial(os.execv, command[0], command)), "rb") as work:
            process = Process(launcher, ProcessSpec(work.fileno(), env, routes=HIDDEN), on_event)
        try:
            yield
        finally:
            is_wanted = False
            process.close()
            await until_gone([process], KILL_TIMEOUT)
