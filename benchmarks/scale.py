"""What a round costs with many agents. They have no workers, and share this one process."""

import contextlib
import resource
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec

from flytekitplugins_elastic.config import NodeRange
from flytekitplugins_elastic.rendezvous.backends import open_membership
from flytekitplugins_elastic.rendezvous.handler import Rendezvous
from flytekitplugins_elastic.rendezvous.membership import JoinSpec, Outage
from flytekitplugins_elastic.rendezvous.messages import View
from tests.servers import unused_port

from .etcd import etcd_endpoints

IDLE_SECONDS = 4


class Crowd:
    def __init__(self, size: int, backend: str, endpoint: str) -> None:
        self.size, self.view = size, View()
        self._entered: Counter[int] = Counter()
        self._changed = threading.Condition()
        self.nodes: dict[int, Rendezvous] = {}
        for number in range(size):
            # All of them starting at once on two cores needs more patience than one on its own machine.
            configs = {"heartbeat_timeout": 20, "read_timeout": 60, "keep_alive_max_attempt": 30}
            spec = JoinSpec(
                f"job-{size}",
                NodeRange(size, size),
                f"worker-{number}",
                number,
                backend,
                endpoint,
                configs,
                hosts_store=number == 0,
            )
            self.nodes[number] = Rendezvous(open_membership(spec), lambda update, n=number: self._follow(n, update))
            self.nodes[number].offer()

    def _follow(self, number: int, update: View | Outage) -> None:
        if isinstance(update, Outage) or (node := self.nodes.get(number)) is None:
            return
        if node.is_invited(update):
            node.enter(update)
            with self._changed:
                self.view = update
                self._entered[update.round] += 1
                self._changed.notify_all()
        elif node.is_spent(update):
            node.offer()

    def await_round(self, after: int) -> None:
        with self._changed:
            assert self._changed.wait_for(
                lambda: any(n > after and c == self.size for n, c in self._entered.items()), 300
            )

    def operations(self) -> float:
        return sum(node.membership.operations for node in self.nodes.values()) / self.size

    def close(self) -> None:
        first, *others = self.nodes.values()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(Rendezvous.close, others))
        first.close()


def measure(size: int, backend: str, endpoint: str, repeats: int) -> None:
    times, operations = [], []
    with contextlib.closing(Crowd(size, backend, endpoint)) as crowd:
        crowd.await_round(0)
        for _ in range(repeats):
            time.sleep(1)
            before, last_round, began = crowd.operations(), crowd.view.round, time.perf_counter()
            crowd.nodes[size - 1].offer()
            crowd.await_round(last_round)
            times.append(time.perf_counter() - began)
            time.sleep(0.5)
            operations.append(crowd.operations() - before)
        before = crowd.operations()
        time.sleep(IDLE_SECONDS)
        print(
            f"{backend:<8}{size:>4} agents: a round {1000 * statistics.median(times):6.0f} ms, "
            f"{statistics.median(operations):.1f} operations a node; "
            f"idle {(crowd.operations() - before) / IDLE_SECONDS:.2f} "
            f"a second; view {len(msgspec.json.encode(crowd.view)) / 1024:.1f} KiB",
            flush=True,
        )


def main(repeats: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for size in (16, 64, 256):
        measure(size, "c10d", f"127.0.0.1:{unused_port()}", repeats)
    with etcd_endpoints() as endpoints:
        for size in (16, 64, 256):
            measure(size, "etcd-v3", endpoints, repeats)
