"""Runs a node's agent on a loop of its own, while the calling thread waits and takes the signals."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import signal
from collections.abc import Callable
from functools import partial

from ...system.log import log_writer, logger
from ...system.threads import LoopThread, on_crash
from ..protocol.node_io import Crashed, Interrupted, NodeEvent
from ..protocol.texts import MAX_MESSAGE, shorten
from ..spec import Outcome, Sink, Spec
from ..worker import main as worker
from ..worker.failures import SetupError
from .agent import Agent, Locate
from .console import Console
from .local_etcd import local_etcd
from .process import Launcher
from .signals import signals_as_events
from .simulated_nodes import enter_own_folder, simulated_nodes
from .start_methods import StartMethod, start_method_from


def run_node(spec: Spec, dump_work: Callable[[], int], locate: Locate, sink: Sink, method: StartMethod) -> Outcome:
    return contextvars.copy_context().run(_run_node, spec, dump_work, locate, sink, method)


def _run_node(spec: Spec, dump_work: Callable[[], int], locate: Locate, sink: Sink, method: StartMethod) -> Outcome:
    inbox: asyncio.Queue[NodeEvent] = asyncio.Queue()
    crashes: list[BaseException] = []

    def post(event: NodeEvent) -> None:
        loop.call(inbox.put_nowait, event)

    def crashed(what: str, error: BaseException) -> None:
        crashes.append(error)
        if not isinstance(error, SetupError):
            logger.error("this node leaves the job, since %s died: %s", what, shorten(repr(error), MAX_MESSAGE))
        post(Crashed())

    async def serve() -> Outcome:
        launcher = Launcher(method, console)
        async with contextlib.AsyncExitStack() as stack:
            if spec.starts_etcd:
                await stack.enter_async_context(local_etcd(spec, launcher))
            agent = await stack.enter_async_context(Agent(spec, dump_work, locate, sink, launcher, inbox))
            await stack.enter_async_context(simulated_nodes(spec.simulated, _run_simulated_node, agent, launcher))
            return await agent.run()

    on_crash.set(crashed)
    loop = LoopThread("agent")
    # The signals are ours until the logs are stored: the operator may delete this pod as soon as another has exited.
    with signals_as_events(post), contextlib.closing(Console(spec.output, spec.join.name)) as console:
        log_writer.set(console.log)
        with contextlib.closing(loop):
            running = loop.submit(serve())
            try:
                while not concurrent.futures.wait([running], 1).done:  # Handlers run only when this thread does.
                    pass
            finally:
                if not running.done():  # A handler of another signal has raised.
                    post(Interrupted())
                    concurrent.futures.wait([running])
    outcome = running.result()
    if crashes and outcome.kind == "left":
        raise crashes[0]
    return outcome


def _run_simulated_node(spec: Spec) -> None:
    logger.setLevel(logging.WARNING)  # The caller's agent tells the job's story.
    work, *shared_fds = worker.extra_fds
    method = start_method_from(spec.start_method, shared_fds)
    try:
        outcome = run_node(enter_own_folder(spec), partial(os.dup, work), lambda: None, Sink(), method)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # It is ending already.
    if outcome.kind in ("evicted", "left"):
        raise SystemExit(1)
