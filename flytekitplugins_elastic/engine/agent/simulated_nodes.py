"""The other nodes of a local run: each is an agent in a process of its own, restarted as a pod would be."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from dataclasses import dataclass

from ...log import logger
from ..worker import main as worker
from ..worker import transport
from ..worker.wire import WorkerEvent
from .agent import Agent
from .group import KILL_TIMEOUT
from .journal import Journal
from .plan import NodePlan
from .process import Process, ProcessSpec
from .signals import Terminated, raising_signals
from .start_methods import StartMethod, start_method_from

MAX_NODE_RESTARTS = 10
"""For each node, as the default backoff limit on a cluster."""


@dataclass(frozen=True)
class _AgentMain:
    plan: NodePlan

    def __call__(self) -> None:
        logger.setLevel(logging.WARNING)  # The caller's agent tells the job's story.
        work, *shared_fds = worker.extra_fds
        starter = start_method_from(self.plan.start_method, shared_fds)
        with raising_signals(), contextlib.closing(Agent(self.plan, starter, Journal())) as agent:
            agent.work = work
            try:
                agent.run()
                if agent.is_writer and agent.may_store():  # It leads, so the job's error is its to announce.
                    agent.announce_stored()
            except Terminated:
                agent.evict()
                raise
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # It is ending already.


class SimulatedNode:
    def __init__(self, plan: NodePlan, starter: StartMethod, work: int) -> None:
        self._plan, self._starter, self._work = plan, starter, work
        self._name, self._main = plan.join.name, transport.dump_work(_AgentMain(plan))
        self._lock = threading.Lock()
        self._restarts = 0
        self._is_over = False
        with self._lock:
            self._process = self._start()

    def send_signal(self, number: int) -> None:
        with self._lock:
            self._is_over = True
            self._process.send_signal(number)

    def wait(self, timeout: float) -> None:
        self._process.gone.wait(timeout)

    def close(self) -> None:
        """Asks first, since a node that ends by itself has seen its workers go."""
        self.send_signal(signal.SIGINT)
        try:
            self.wait(1)
        finally:
            self._process.close()
            self.wait(KILL_TIMEOUT)
            os.close(self._main)

    def _start(self) -> Process:
        self._starter.wait_until_ready()
        spec = ProcessSpec(self._main, self._plan.env, prefix="", extra_fds=(self._work, *self._starter.shared_fds))
        return Process(self._starter, spec, self._on_note)

    def _on_note(self, process: Process, note: WorkerEvent) -> None:
        with self._lock:
            if note.kind == "returned":
                self._is_over = True
                process.kill()
            elif note.failure and note.failure.kind != "exit" and not self._is_over:
                logger.warning("%s failed: %s\n%s", self._name, note.failure.headline, note.failure.trace)
            elif note.kind == "exit" and not self._is_over and self._restarts < MAX_NODE_RESTARTS:
                logger.info("%s ended: starting it again, as Kubernetes would", self._name)
                self._restarts += 1
                process.close()
                self._process = self._start()
