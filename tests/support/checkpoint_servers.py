"""Real servers and their sockets, with this process playing every worker and the membership protocol."""

import contextlib
import os

from flytekitplugins_elastic.checkpoint.client.connection import Client
from flytekitplugins_elastic.checkpoint.client.session import Session
from flytekitplugins_elastic.checkpoint.format.location import UploadPolicy
from flytekitplugins_elastic.checkpoint.format.messages import Greet
from flytekitplugins_elastic.checkpoint.server.server import CheckpointServer


class Cluster(contextlib.ExitStack):
    def __init__(self, blob=None, workers=1):
        super().__init__()
        self._blob, self._workers, self._round = blob, workers, 0
        self._clients = []

    def new_node(self, on_saved=lambda _: None):
        server = CheckpointServer("127.0.0.1", self._blob, UploadPolicy.parse(os.environ), on_saved)
        self.callback(server.close)
        return server

    def start_round(self, *nodes):
        """Gives each rank's session."""
        self._round += 1
        self.end_workers()
        offers = [("127.0.0.1", self._workers, node.inventory().result()) for node in nodes]
        for index, node in enumerate(nodes):
            node.begin_round(self._round, index, offers)
        size = len(nodes) * self._workers
        places = (divmod(rank, self._workers) for rank in range(size))
        self._clients = [Client(nodes[n].address, n * self._workers + i, i, size) for n, i in places]
        return [Session(client) for client in self._clients]

    def end_workers(self):
        while self._clients:
            with self._clients.pop().conversation() as channel:
                channel.close()


def save(ranks, step, per_rank=False, state=None):
    """Returns once the servers have seen it."""
    for session in ranks:
        own = f"{step} of rank {session.client.rank}" if per_rank else None
        session.save({"step": step} if state is None else state, step, own)
        with session.client.conversation() as channel:
            channel.ask(Greet(), int)


def loaded_steps(ranks):
    return [(session.load(None) or {}).get("step") for session in ranks]
