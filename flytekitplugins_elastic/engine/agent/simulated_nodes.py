"""The other nodes of a local run: each is an agent in a process of its own, restarted as a pod would be."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial

from ...system.log import logger
from ...system.threads import in_thread, start_task
from ..protocol.leader import KILL_TIMEOUT
from ..protocol.node_io import ExitKind
from ..spec import OWN_FOLDER, Spec
from ..worker import transport
from ..worker.wire import WorkerEvent
from .agent import Agent
from .process import Launcher, Process, ProcessSpec, until_gone

MAX_NODE_RESTARTS = 10
"""For each node, as the default backoff limit on a cluster."""
EXIT_TIMEOUT = 5.0


def enter_own_folder(spec: Spec) -> Spec:
    """In the node's own process."""
    if spec.own_folder is None:
        return spec
    sys.path[:] = map(os.path.abspath, sys.path)
    os.makedirs(current := os.path.join(spec.own_folder, "current"))
    os.chdir(current)
    return replace(spec, env={**spec.env, OWN_FOLDER: spec.own_folder})


class _SimulatedNode:
    def __init__(self, spec: Spec, main: Callable[[Spec], None], launcher: Launcher) -> None:
        self._spec, self._main, self._launcher = spec, main, launcher
        self._process: Process | None = None
        self._is_over = False

    async def run(self, agent: Agent) -> None:
        work = await asyncio.shield(agent.work)
        spec, launcher = replace(self._spec, blob=agent.blob), self._launcher
        for start in range(1 + MAX_NODE_RESTARTS):
            await launcher.until_ready()
            if self._is_over:
                return
            if self._process:
                logger.info("%s ended: starting it again, as Kubernetes would", spec.join.name)
                self._process.close()
                self._process = None
            shared = work, *launcher.start_method.shared_fds
            with open(transport.dump_work(partial(self._main, spec)), "rb") as main:
                process = ProcessSpec(main.fileno(), spec.env, extra_fds=shared)
                self._process = Process(launcher, process, self._on_event)
            await asyncio.shield(self._process.gone)
            await self._wipe()
            if start == MAX_NODE_RESTARTS and not self._is_over:
                logger.warning("%s has ended %d times, and is not started again", spec.join.name, start + 1)

    def send_signal(self, number: int) -> None:
        self._is_over = True
        if self._process:
            self._process.send_signal(number)

    async def close(self, ending: ExitKind | None, hurried: asyncio.Task[None]) -> None:
        """Asks first, since a node that ends by itself has seen its workers go."""
        if process := self._process:
            if ending != "evicted":  # Or it has had SIGTERM.
                self.send_signal(signal.SIGINT)
            if ending in ("evicted", "interrupted"):
                timeout = self._spec.join.shutdown_timeout
                await asyncio.wait([process.gone, hurried], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                self.send_signal(signal.SIGINT)
            await until_gone([process], EXIT_TIMEOUT)
            process.close()
            await until_gone([process], KILL_TIMEOUT)
            await self._wipe()

    async def _wipe(self) -> None:
        if self._spec.own_folder:
            await in_thread("wipe", partial(shutil.rmtree, self._spec.own_folder, ignore_errors=True))

    def _on_event(self, process: Process, event: WorkerEvent) -> None:
        if event.kind == "returned":
            self._is_over = True
            process.kill()
        elif event.failure and event.failure.kind != "exit" and not self._is_over:
            logger.warning("%s failed: %s\n%s", self._spec.join.name, event.failure.headline, event.failure.trace)


@contextlib.asynccontextmanager
async def simulated_nodes(
    specs: Sequence[Spec], main: Callable[[Spec], None], agent: Agent, launcher: Launcher
) -> AsyncIterator[None]:
    nodes = [_SimulatedNode(spec, main, launcher) for spec in specs]

    async def pass_sigterm_on() -> None:
        await agent.evicted.wait()
        for node in nodes:
            node.send_signal(signal.SIGTERM)

    tasks = [start_task("simulated node", node.run(agent)) for node in nodes]
    tasks.append(start_task("simulated nodes", pass_sigterm_on()))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        hurried = start_task("signals", agent.until_hurried())
        await asyncio.gather(*(node.close(agent.ending, hurried) for node in nodes))
        hurried.cancel()
