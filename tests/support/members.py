"""Nodes that meet through a real store."""

import os

from servers import wait_for

from flytekitplugins_elastic.engine.protocol.messages import JobCounters, NodeStatus, Offer, Phase, Stage, View
from flytekitplugins_elastic.engine.rendezvous.backends import open_membership

TOKEN = "the token of a checkpoint server"


class Member:
    """A node's link to its job, with no agent around it."""

    def __init__(self, spec, loop):
        async def join():
            return open_membership(spec, self.news.append)

        self.news, self._loop = [], loop
        self.membership = loop.submit(join()).result()
        self.offer = Offer(os.urandom(6).hex(), checkpoints=TOKEN)
        self.post(Stage.READY)

    def post(self, stage, failure=None):
        self._loop.call(self.membership.post, NodeStatus(stage, self.offer, failure), JobCounters())

    @property
    def views(self):
        return [each for each in self.news if isinstance(each, View)]

    def wait_for(self, kind, condition=lambda _: True):
        def found():
            return next((each for each in self.news if isinstance(each, kind) and condition(each)), None)

        return wait_for(found, lambda: f"another {kind.__name__} than {self.news}")

    def wait_for_a_round(self):
        return self.wait_for(View, lambda view: view.phase is Phase.RUNNING)
