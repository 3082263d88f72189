"""A node's link to its job: reports go out, views come in. Each backend is one subclass."""

from __future__ import annotations

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

from msgspec.structs import replace

from ...config import LONGEST_WAIT
from ...system.log import logger
from ...system.sockets import LOOPBACK
from ...system.threads import is_set_within, loop_caller
from ..cipher import Cipher
from ..protocol.leader_io import Confirm, Publish, Resign
from ..protocol.messages import JobCounters, Node, NodeStatus, Outage, Phase, Report, Stage, View
from ..protocol.texts import list_names
from ..secret import SECRET
from ..spec import JoinSpec
from .leadership import Leadership, Mandate
from .prober import Prober

ViewCallback = Callable[[View | Outage], None]


class Membership(ABC):
    """It is made and used on one event loop, where it also calls its listener. Its threads only talk to the store."""

    bind_host = LOOPBACK
    """Where this node's listeners bind."""
    outage_spares_workers = False
    """Whether the store is apart from the job, so that workers can train on without it."""

    def __init__(self, spec: JoinSpec, listener: ViewCallback, node_id: str | None = None) -> None:
        self.spec, self.timeouts = spec, spec.timeouts
        self.node = Node(node_id or uuid.uuid4().hex[:12], spec.name, spec.number, LOOPBACK, device=spec.device)
        self.secret = spec.secret if isinstance(spec.secret, str) else None
        """None until the backend has read it from its file, which is before the first view."""
        self._operations = 0
        self._listener, self._on_loop = listener, loop_caller()
        self._posted = NodeStatus(Stage.PREPARING), JobCounters()
        self._newest_view: View | None = None
        self._adrift_since: float | None = time.monotonic()
        self._locked_out_since: float | None = None
        self._prober = Prober(self.node.id, self.timeouts, self._send)
        self._is_dropped = asyncio.Event()
        self.is_hurried = asyncio.Event()
        """A signal has come, so it waits for no latecomer."""

    def post(self, status: NodeStatus, counters: JobCounters) -> None:
        """The newest is delivered whenever the store can be reached."""
        self._posted = status, counters
        self._send()

    @cached_property
    def cipher(self) -> Cipher:
        """A job with no secret has one too, whose key anyone can make. It still keeps different commands apart."""
        assert self.secret is not None, "nothing is sealed or opened before the secret is known"
        return Cipher(Cipher(self.secret).derive(f"{self.spec.job_id} {self.spec.command}"))

    @property
    def store_port(self) -> int | None:
        """Of a store that this node hosts."""
        return None

    @property
    def operations(self) -> int:
        """How many requests this node has made of the store."""
        return self._operations

    def is_current(self) -> bool:
        """Asked on a thread before a write to the blob store: whether this node's side still has the job."""
        return True

    async def announce_eviction(self) -> None:
        """Waits for the leader to pass it on, which a closed connection would otherwise overtake."""
        self.post(NodeStatus(Stage.EVICTED), self._posted[1])
        if self._newest_view and not self._job_is_over:
            await is_set_within(self._is_dropped, self.timeouts.heartbeat)

    async def leave(self) -> None:
        """Tells the others if it can, and frees everything."""
        self._prober.close()

    async def _await_latecomers(self) -> None:
        view, leadership = self._newest_view, self._leading()
        if not (self.spec.awaits_every_number and leadership and self._job_is_over and view and not view.cause):
            return
        waits = [asyncio.ensure_future(each) for each in (self._tell_everyone(leadership), self.is_hurried.wait())]
        wait = partial(asyncio.wait, waits, return_when=asyncio.FIRST_COMPLETED)
        if not (await wait(timeout=self.timeouts.close))[0]:
            names = list_names(map(str, sorted(leadership.uninformed)))
            logger.info("the job has finished: waiting up to join_timeout to tell node rank %s so", names)
            await wait(timeout=min(self.timeouts.join, LONGEST_WAIT))
        for each in waits:
            each.cancel()

    async def _tell_everyone(self, leadership: Leadership) -> None:
        await leadership.all_are_informed.wait()

    def _leading(self) -> Leadership | None:
        return None

    @abstractmethod
    def _send(self) -> None: ...

    @property
    def _job_is_over(self) -> bool:
        return self._newest_view is not None and self._newest_view.phase is Phase.CLOSED

    @property
    def _may_resign(self) -> bool:
        """Each new leader waits for `join_timeout` afresh, so in the end one has to stay and time out."""
        return self._adrift_since is None or time.monotonic() - self._adrift_since < self.timeouts.join

    def _locked_out(self, store: object) -> Outage:
        """The job there has this one's name and another key. It may be an earlier run that is about to end."""
        since = self._locked_out_since = self._locked_out_since or time.monotonic()
        why = f"has another secret. All nodes need the same {SECRET}, or else the same shared folder"
        if self.spec.command:
            why = (
                "runs another command, or has another secret. Give another job a port of its own. If these are nodes "
                f"of one job, give them one --rdzv-id or PET_RDZV_ID, and the same {SECRET} or shared folder, if any"
            )
        is_lasting = time.monotonic() - since > self.timeouts.silence + self.timeouts.close
        return Outage(f"the job at {store} {why}", hopeless=is_lasting and self._newest_view is None)

    def _report(self) -> Report:
        return Report(self.node, *self._posted, self._prober.links)

    def _deliver(self, view: View) -> None:
        status, counters = self._posted
        is_news = self.spec.awaits_every_number and view.phase is Phase.CLOSED and not self._job_is_over
        self._posted = status, counters.after(view)  # A store that is wiped is restored from these.
        self._newest_view = view
        self._adrift_since = None if view.phase is Phase.RUNNING else self._adrift_since or time.monotonic()
        (self._is_dropped.set if self.node.id in view.dropped else self._is_dropped.clear)()
        self._prober.saw(view)
        if is_news and self.node.number is not None:
            self.post(replace(status, informed=(*status.informed, self.node.number)), self._posted[1])
        self._listener(view)


class SoloMembership(Membership):
    """A job of one node needs the rules but no store."""

    def __init__(self, spec: JoinSpec, listener: ViewCallback) -> None:
        super().__init__(spec, listener)
        self._leadership = Leadership(spec, self.node.id, self._perform, Mandate())
        self._send()

    async def leave(self) -> None:
        await super().leave()
        self._leadership.close()

    def _perform(self, action: Publish | Confirm | Resign) -> None:
        assert isinstance(action, Publish), "there is no other node to lose the job to"
        self._deliver(action.view)

    def _send(self) -> None:
        self._leadership.tell(self._report())
