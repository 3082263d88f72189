"""Sends steps and files to the blob store: while the job trains, in a flush, and for `persist`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ....config import LONGEST_WAIT
from ....system.log import logger
from ....system.threads import in_thread
from ...format.location import UploadPolicy
from ...format.messages import CheckpointError, Step, Version
from ..blob.catalog import Catalog
from ..blob.store import patiently
from ..files import Index
from ..node import NodeCheckpoints, RoundState
from ..peers.messages import FlushSteps
from ..peers.team import SHORT_TIMEOUT, PeerError, Team
from ..stored_files import store_files
from .holds import HeldStep, hold_newest, hold_step
from .step_upload import StepUpload
from .upload_schedule import UploadSchedule, is_unstored

FLUSH_ATTEMPTS = 3
UPLOAD_PATIENCE = 600.0


class Uploader:
    def __init__(
        self, node: NodeCheckpoints, catalog: Catalog, policy: UploadPolicy, may_upload: Callable[[], bool]
    ) -> None:
        self._node, self._catalog, self._policy, self._may_upload = node, catalog, policy, may_upload
        self._lock, self._hurry, self._hurriers = asyncio.Lock(), asyncio.Event(), 0
        self._last_size = 0
        self._files: Index = {}
        self._persisted: dict[tuple[Version, str | None], str] = {}
        self._announced: tuple[Version, str] | None = None
        self._unfinished: Version | None = None
        self._schedule, self._is_news = UploadSchedule(node), partial(is_unstored, node)
        self._is_failing = self._has_missed_a_node = self._cannot_prune = False

    async def run(self) -> None:
        with contextlib.suppress(CheckpointError):  # Even an attempt that never trains must point to the last.
            await patiently(lambda: self._catalog.link(only_if_used=True), quietly=True)
        while True:
            interval = min(self._policy.interval_after(self._last_size), LONGEST_WAIT)
            if current := await self._schedule.await_turn(interval):
                await self._upload_in_passing(current)

    async def link(self) -> None:
        try:
            await self._catalog.link()
        except CheckpointError as error:
            self._warn(error)

    async def flush(self, current: RoundState, has_succeeded: bool) -> str | None:
        """The first node that is still there directs it, and the others keep their parts at hand until it has."""
        steps, stored, trouble = list({key.step for key in self._node.buffers.parts()}), None, None
        if not self._node.generation:
            return None
        for earlier in range(current.peers.own):
            with contextlib.suppress(CheckpointError):
                stored = await current.peers.ask(earlier, FlushSteps(steps), tuple[Version, str] | None, SHORT_TIMEOUT)
                break
        self._note_stored(stored)
        waiting = "waiting for the last checkpoint to reach %s", self._catalog.folder
        reminder = asyncio.get_running_loop().call_later(2, logger.info, *waiting)
        try:
            # That node may have moved on to a round without this one, and so know nothing of its parts.
            if any(map(self._is_news, steps)) or self._node.files.digest() or not current.peers.own:
                await self.store_newest(current)
            if has_succeeded and not current.peers.own:
                await self._conclude(steps)
        except CheckpointError as error:
            trouble = str(error)
            logger.warning("the last checkpoint has not reached the blob store: %s", error)
        finally:
            reminder.cancel()
        if (stored := self._node.stored) and stored != self._announced:
            logger.info("the newest stored step is %d, at %s", stored[0].step, stored[1])
            self._announced = stored
        elif steps and not stored:
            logger.warning("no step has been stored in %s", self._catalog.folder)
        return trouble

    async def store_newest(self, current: RoundState, others: Sequence[Step] = ()) -> None:
        """A folder that outlives the job is worth waiting out an outage for."""
        upload = partial(self._upload_newest, current, others)
        with self._hurrying():
            for _ in range(FLUSH_ATTEMPTS - 1):  # A node may go in the middle of it.
                with contextlib.suppress(PeerError):
                    return await (patiently(upload) if self._node.claim else upload())
            await upload()

    async def persist(self, current: RoundState, step: Step, name: str | None) -> str:
        """On the first node, where all ranks' calls meet."""
        with self._hurrying():
            if (step.version, name) not in self._persisted:
                await patiently(lambda: self._persist(current, step, name))
        return self._persisted[step.version, name]

    async def _persist(self, current: RoundState, step: Step, name: str | None) -> None:
        node, version = self._node, step.version
        async with self._lock:
            if (version, name) in self._persisted:
                return
            if node.stored and node.stored[0] == version:
                uri = node.stored[1]
            elif folder := await self._catalog.find(version):
                uri = folder
            else:
                with Team(current.peers) as team:
                    if not (held := await hold_step(team, step, UPLOAD_PATIENCE if step.has_ranked_parts else None)):
                        raise CheckpointError(f"Step {version.step} is not complete: call save() on every rank.")
                    uri = await self._upload(team, held)
            await self._fence()
            if name is None or not any(other == name and later > version for later, other in self._persisted):
                await self._catalog.persist(version, name)
            self._persisted[version, name] = uri
            logger.info("step %d is kept%s at %s", version.step, f" as {name!r}" if name else "", uri)
            await self._prune([])

    async def _conclude(self, steps: Sequence[Step]) -> None:
        """After a failure, the last step is often half saved. After a success, it must be there."""
        if unstored := [step.version for step in steps if self._is_news(step)]:
            raise CheckpointError(
                f"step {max(unstored).step} is not complete: not every rank has saved it, or a node has gone since"
            )
        if self._node.stored:
            await self._catalog.note_success(self._node.stored[0])

    async def _upload_in_passing(self, current: RoundState) -> None:
        try:
            with contextlib.ExitStack() as holds:
                only = await self._schedule.hold_copied(current, holds)
                if not current.is_over and await in_thread("upload", self._may_upload):
                    await self._upload_newest(current, only=only)
            self._is_failing = self._has_missed_a_node = False
        except PeerError as error:  # A node that is lost, or has finished, is reported as that.
            if self._has_missed_a_node:
                self._warn(error)
            self._has_missed_a_node = True
        except Exception as error:
            self._warn(error)

    async def _upload_newest(
        self, current: RoundState, others: Sequence[Step] = (), only: set[Step] | None = None
    ) -> None:
        node = self._node
        async with self._lock:
            stored = node.stored
            with Team(current.peers) as team:
                steps = {*others, *(key.step for key in node.buffers.parts())}
                if only is not None:
                    held = await hold_step(team, only.pop()) if only else None
                else:
                    held = await hold_newest(node, team, others) if any(map(self._is_news, steps)) else None
                if held and self._is_news(held.step):
                    await self._upload(team, held)
                outdated = await store_files(node, self._catalog, team, self._files)
            if outdated or node.stored != stored:
                await self._prune(outdated)

    async def _upload(self, team: Team, held: HeldStep) -> str:
        version, catalog = held.step.version, self._catalog
        folder = catalog.folder_of(version)
        upload = StepUpload(team, held, folder, self._policy.mib_per_second, self._hurry)
        await upload.announce()
        if not await catalog.has(version):
            await self._fence()
            await catalog.link()
            if self._unfinished and self._unfinished < version:  # On a disk that is nearly full, its room is needed.
                with contextlib.suppress(CheckpointError):
                    await catalog.prune(self._unfinished)
            self._unfinished = version
            manifest = await upload.run(self._node)
            await self._fence()
            await catalog.publish(version, manifest)
            self._unfinished = None
            self._last_size = sum(part.size for part in manifest.parts.values())
        if self._node.stored is None:
            logger.info("step %d is stored at %s", version.step, folder)
        self._note_stored((version, folder))
        return folder

    async def _prune(self, outdated: Sequence[str]) -> None:
        try:
            for uri in outdated:
                await self._node.blob.remove(uri)
            if stored := self._node.stored:
                await self._catalog.prune(stored[0])
        except CheckpointError as error:
            if not self._cannot_prune:
                logger.warning("old checkpoints cannot be removed, and will pile up: %s", error)
            self._cannot_prune = True

    async def _fence(self) -> None:
        if self._node.claim:
            await self._node.claim.renew()

    def _note_stored(self, stored: tuple[Version, str] | None) -> None:
        if stored and (self._node.stored is None or stored > self._node.stored):
            self._node.stored = stored
            self._node.report("stored", stored[0].step, stored[1], None)

    def _warn(self, error: Exception) -> None:
        if not self._is_failing:
            logger.warning("cannot upload checkpoints, and will keep trying: %s", error)
        self._is_failing = True

    @contextlib.contextmanager
    def _hurrying(self) -> Iterator[None]:
        self._hurriers += 1
        self._hurry.set()
        try:
            yield
        finally:
            self._hurriers -= 1
            if not self._hurriers:
                self._hurry.clear()
