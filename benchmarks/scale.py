"""What a round costs with many agents. They have no workers. The leader has a process, and the rest share a few."""

import multiprocessing
import queue
import resource
import statistics
import time
from multiprocessing.connection import Connection

import msgspec

from flytekitplugins_elastic.config import NodeRange
from flytekitplugins_elastic.engine import JoinSpec
from flytekitplugins_elastic.engine.protocol.messages import JobCounters, NodeStatus, Outage, Stage, View
from flytekitplugins_elastic.engine.protocol.seat import Seat
from flytekitplugins_elastic.engine.rendezvous.backends import open_membership
from flytekitplugins_elastic.engine.rendezvous.stores import RoundStore
from flytekitplugins_elastic.system.threads import LoopThread
from tests.support.servers import unused_port

from .etcd import etcd_endpoints

IDLE_SECONDS = 4
AGENTS_PER_PROCESS = 8  # Many more gRPC channels in one process spend their time on its locks.
# So many starting at once on two cores need more patience than each on a machine of its own.
PATIENT = {"heartbeat_timeout": 20, "read_timeout": 60, "keep_alive_max_attempt": 30}


class Node:
    """It offers, enters each round that it is invited to, and offers again when that is over."""

    def __init__(self, spec: JoinSpec, entered: queue.SimpleQueue) -> None:
        self.membership, self._entered, self._store = open_membership(spec, self._on_update), entered, None
        self.offer()

    def offer(self) -> None:
        if self._store:
            self._store.close()
        self._store = RoundStore(self.membership.bind_host)
        self._seat = Seat(self._store.offer())
        self.membership.post(NodeStatus(Stage.READY, self._seat.offer), JobCounters())

    def _on_update(self, view: View | Outage) -> None:
        if isinstance(view, View) and self._seat.is_invited(view):
            self._store.enter_round(view.rank_of(self._seat.offer))
            self._seat = Seat(self._seat.offer, view.round_id)
            self.membership.post(NodeStatus(Stage.RUNNING, self._seat.offer), JobCounters())
            self._entered.put((time.monotonic(), view))
        elif isinstance(view, View) and self._seat.is_spent(view):
            self.offer()


def run_agents(orders: Connection, numbers: range, size: int, backend: str, endpoint: str) -> None:
    async def join(n: int) -> Node:
        spec = JoinSpec(f"job-{size}", NodeRange(size, size), f"worker-{n}", n, backend, endpoint, hosts_store=n == 0)
        return Node(spec.configured(PATIENT, {}), entered)

    loop, entered = LoopThread("agents"), queue.SimpleQueue()
    nodes = [loop.submit(join(n)).result() for n in numbers]
    while order := orders.recv():
        if order == "count":
            orders.send(sum(node.membership.operations for node in nodes))
        elif order == "restart":
            orders.send(loop.call(nodes[0].offer))
        else:
            entries = [entered.get(timeout=120) for _ in nodes]
            orders.send((max(when for when, _ in entries), len(msgspec.json.encode(entries[0][1]))))


class Host:
    def __init__(self, *arguments: object) -> None:
        self.orders, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=run_agents, args=(theirs, *arguments), daemon=True
        )
        self.process.start()

    def ask(self, order: str):
        self.orders.send(order)
        return self.orders.recv()


def measure(size: int, backend: str, endpoint: str, repeats: int) -> None:
    hosts = [Host(range(1), size, backend, endpoint)]
    while not hosts[0].ask("count"):  # The first to reach the store leads.
        time.sleep(0.1)
    hosts += [
        Host(range(1, size)[first : first + AGENTS_PER_PROCESS], size, backend, endpoint)
        for first in range(0, size - 1, AGENTS_PER_PROCESS)
    ]

    def operations() -> float:
        time.sleep(0.5)
        return sum(host.ask("count") for host in hosts) / size

    _, view_size = max(host.ask("await round") for host in hosts)
    times, counts = [], []
    for _ in range(repeats):
        before, began = operations(), time.monotonic()
        hosts[-1].ask("restart")
        times.append(max(host.ask("await round") for host in hosts)[0] - began)
        counts.append(operations() - before)
    before = operations()
    time.sleep(IDLE_SECONDS - 0.5)
    print(
        f"{backend:<8}{size:>4} agents: a round {1000 * statistics.median(times):6.0f} ms, "
        f"{statistics.median(counts):.1f} operations a node; "
        f"idle {(operations() - before) / IDLE_SECONDS:.2f} a second; view {view_size / 1024:.1f} KiB",
        flush=True,
    )
    for host in reversed(hosts):
        host.process.kill()
        host.process.join()


def main(repeats: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for size in (16, 64, 256):
        measure(size, "c10d", f"127.0.0.1:{unused_port()}", repeats)
    with etcd_endpoints() as endpoints:
        for size in (16, 64, 256):
            measure(size, "etcd-v3", endpoints, repeats)
