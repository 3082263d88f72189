"""Real servers and their sockets, with this process playing every worker and the membership protocol."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import psutil
from servers import wait_for

from flytekitplugins_elastic.checkpoint.client.connection import Client
from flytekitplugins_elastic.checkpoint.client.session import Session
from flytekitplugins_elastic.checkpoint.format.location import BlobLocation, UploadPolicy
from flytekitplugins_elastic.checkpoint.format.messages import Greet
from flytekitplugins_elastic.checkpoint.server.server import CheckpointServer
from flytekitplugins_elastic.checkpoint.server.steps import comparer


def in_folder(folder, previous=None, claimant=None):
    return BlobLocation(lambda _: fsspec.filesystem("file"), str(folder), previous and str(previous), claimant)


class Cluster(contextlib.ExitStack):
    def __init__(self, blob=None, workers=1, extra_buffers=0):
        """Unless it sets an interval for uploads, a test has steps stored only when it asks for that."""
        super().__init__()
        self._uploads, self._extra_buffers = "FLYTE_ELASTIC_UPLOAD_INTERVAL" in os.environ, extra_buffers
        self._blob, self._workers, self._round = blob, workers, 0
        self._clients = []
        self.callback(self.end_workers)
        self.enter_context(mock.patch.object(comparer, "FIRST_PATIENCE", 0))  # The ranks here take turns.

    def new_node(self, report=lambda *_: None, blob=None):
        policy = UploadPolicy.parse(os.environ)
        server = CheckpointServer("127.0.0.1", policy, report, lambda: self._uploads, self._extra_buffers)
        self.callback(server.close)
        if blob or self._blob:
            server.use(blob or self._blob).result()
        return server

    def new_nodes(self, count):
        return [self.new_node() for _ in range(count)]

    def start_round(self, *nodes, follows_failure=False):
        """Gives each rank's session."""
        self._round += 1
        self.end_workers()
        offers = [("127.0.0.1", self._workers, node.inventory().result()) for node in nodes]
        for index, node in enumerate(nodes):
            node.begin_round(self._round, index, offers, follows_failure)
        size = len(nodes) * self._workers
        places = (divmod(rank, self._workers) for rank in range(size))
        self._clients = [Client(nodes[n].address, n * self._workers + i, i, size) for n, i in places]
        return [Session(client) for client in self._clients]

    def end_workers(self):
        while self._clients:
            with contextlib.suppress(OSError), self._clients.pop().conversation() as channel:
                channel.close()


def save(ranks, step, per_rank=False, state=None):
    """Returns once the servers have seen it. A number for `per_rank` pads each rank's to that many bytes."""
    for session in ranks:
        own = f"{step} of rank {session.client.rank}" if per_rank else None
        if own and per_rank is not True:
            own = own.encode().ljust(per_rank)
        session.save({"step": step} if state is None else state, step, own)
        with session.client.conversation() as channel:
            channel.ask(Greet(), int)


def loaded_steps(ranks):
    return [(session.load(None) or {}).get("step") for session in ranks]


def loaded_per_rank(ranks):
    parts = (session.load_per_rank() for session in ranks)
    return [part.decode().strip() if isinstance(part, bytes) else part for part in parts]


def wait_until_copied(nodes, step):
    def is_copied(node):
        copied = node.buffers.state.last_copy
        return copied and copied.step == step and node.round.opening and not node.round.is_over

    wait_for(lambda: all(on_loop(node, is_copied) for node in nodes), f"the copy of step {step}")


def on_loop(server, look):
    async def call():
        return look(server.node)

    return server._loop.submit(call()).result()


def together(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


@contextlib.contextmanager
def frozen(node):
    """Its sockets stay open, and it answers nothing."""
    has_stopped, may_go_on = threading.Event(), threading.Event()
    node._loop.call(lambda: (has_stopped.set(), may_go_on.wait(120)))
    assert has_stopped.wait(60)
    try:
        yield
    finally:
        may_go_on.set()


def checkpoint_memory():
    """The bytes in all of this process's checkpoint buffers and files, whoever holds them."""
    sizes = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "memfd:flyte-elastic" in os.readlink(path := f"/proc/self/fd/{fd}"):
                stat = os.stat(path)
                sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())


def thread_count():
    return psutil.Process().num_threads()
