"""Real vaults and their sockets, with this process playing every worker and the membership protocol."""

import contextlib

from flytekitplugins_elastic.checkpoint.client import Client
from flytekitplugins_elastic.checkpoint.session import Session
from flytekitplugins_elastic.checkpoint.vault import ADDRESS_VARIABLE, Vault


class Cluster(contextlib.ExitStack):
    def __init__(self, blob=None, workers=1):
        super().__init__()
        self._blob, self._workers, self._addresses, self._round = blob, workers, {}, 0

    def new_node(self):
        vault = Vault(blob=self._blob)
        self._addresses[vault] = vault.open("127.0.0.1")[ADDRESS_VARIABLE]
        self.callback(vault.close)
        return vault

    def start_round(self, *nodes):
        """Gives each rank's session."""
        self._round += 1
        offers = [("127.0.0.1", self._workers, node.offer()) for node in nodes]
        for index, node in enumerate(nodes):
            node.begin_round(self._round, index, offers)
        size = len(nodes) * self._workers
        places = (divmod(rank, self._workers) for rank in range(size))
        return [Session(Client(self._addresses[nodes[n]], n * self._workers + i, i, size)) for n, i in places]


def save(ranks, step, per_rank=False, state=None):
    for session in ranks:
        own = f"{step} of rank {session.client.rank}" if per_rank else None
        session.save({"step": step} if state is None else state, step, own)


def loaded_steps(ranks):
    return [(session.load(None) or {}).get("step") for session in ranks]
