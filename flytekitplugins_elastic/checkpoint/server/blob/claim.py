"""Keeps two jobs out of one `checkpoint_path`. The claim with the highest number counts, and each is created once."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time

import msgspec

from ....system.log import logger
from ...format.location import Claimant
from ...format.messages import CheckpointError
from .run_record import RunRecord
from .store import BlobStore, patiently

RENEWAL_INTERVAL, LAPSE = 5.0, 20.0
_NAME = re.compile(r"claim-(\d+)\.json")


class _ClaimFile(msgspec.Struct, frozen=True):
    job: str = ""
    """Empty once the job has let go."""
    attempt: str | None = None
    time: float = 0


class Claim:
    def __init__(self, blob: BlobStore, folder: str, claimant: Claimant) -> None:
        self._blob, self._folder, self._claimant = blob, folder, claimant
        self.is_creator = False
        self._changing = asyncio.Lock()
        self._is_released = False
        self._number = 0
        """Of this job's claim. Its own release has the next, so any later one shows that another job has been here."""

    async def acquire(self) -> None:
        """A claim that is renewed while this waits for it to lapse belongs to a live job."""
        record = RunRecord(self._blob, self._folder, self._claimant.inputs)
        await patiently(record.verify)
        await patiently(self._acquire)
        await patiently(record.keep)

    async def renew(self) -> None:
        """Raises if another job has taken over, so it also guards each change to the folder."""
        async with self._changing:
            number, entry = await self._newest()
            if self._is_released:
                return
            if entry.job == self._claimant.job:
                with contextlib.suppress(CheckpointError):  # Some stores allow an object one write a second.
                    await self._write(number, self._claimant.job)
                self._number = number
            elif entry.job or number > self._number + 1 or not await self._take(number + 1):
                raise CheckpointError(f"{entry.job or 'another job'} has taken {self._folder} over from this job")

    async def release(self) -> None:
        async with self._changing:
            self._is_released = True
            number, entry = await self._newest()
            if entry.job == self._claimant.job:
                await self._write(number + 1, "")  # Another number, so that a late renewal does not undo it.

    async def _acquire(self) -> None:
        claimant, watched, deadline = self._claimant, None, 0.0
        while True:
            number, entry = await self._newest()
            if entry.job == claimant.job:
                self._number = number
                return
            is_own = entry.attempt is not None and entry.attempt == claimant.previous_attempt
            if entry.job and not is_own and watched and entry != watched:
                raise CheckpointError(
                    f"checkpoint_path {self._folder} is in use by the job {entry.job}: stop that one, or give this "
                    "one a path of its own."
                )
            if entry.job and not is_own and not watched:
                watched, deadline = entry, time.monotonic() + min(LAPSE, entry.time + LAPSE - time.time())
                if deadline > time.monotonic():
                    logger.info("waiting to see whether the job %s still uses %s", entry.job, self._folder)
            if entry.job and not is_own and time.monotonic() < deadline:
                await asyncio.sleep(0.5)
            elif await self._take(number + 1):
                return

    async def _take(self, number: int) -> bool:
        try:
            await self._write(number, self._claimant.job, exclusive=True)
        except CheckpointError:
            if await self._blob.read(self._uri(number)) is None:  # Stores differ in how they say that it is taken.
                raise
        else:
            self.is_creator = True
            with contextlib.suppress(CheckpointError):
                for old in await self._numbers():
                    if old < number:
                        await self._blob.remove(self._uri(old))
        newest, entry = await self._newest()
        if entry.job == self._claimant.job:
            self._number = newest
        return entry.job == self._claimant.job

    async def _newest(self) -> tuple[int, _ClaimFile]:
        while number := max(await self._numbers(), default=0):
            if (data := await self._blob.read(self._uri(number))) is not None:
                with contextlib.suppress(msgspec.DecodeError):
                    return number, msgspec.json.decode(data, type=_ClaimFile)
                break
        return number, _ClaimFile()

    async def _numbers(self) -> list[int]:
        return [int(match[1]) for match in map(_NAME.fullmatch, await self._blob.names(self._folder)) if match]

    async def _write(self, number: int, job: str, exclusive: bool = False) -> None:
        entry = _ClaimFile(job, self._claimant.attempt, time.time())
        await self._blob.write(self._uri(number), msgspec.json.encode(entry), exclusive)

    def _uri(self, number: int) -> str:
        return f"{self._folder}/claim-{number}.json"
