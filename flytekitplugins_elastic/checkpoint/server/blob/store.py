"""The blob store, as calls that have a deadline and whose errors name the URI."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fsspec.implementations.local import LocalFileSystem

from ....system.log import logger
from ....system.threads import in_thread, together, within
from ...format.location import write_whole
from ...format.messages import CheckpointError, StoreOutageError

T = TypeVar("T")

CALL_TIMEOUT, TRANSFER_TIMEOUT = 20.0, 300.0
OUTAGE_PATIENCE = 300.0
"""How long an outage is waited out, when the job cannot go on without the store."""
OUTAGE_REMINDER_INTERVAL = 30.0
BATCH = 16
"""Small calls at a time."""
_LASTING = (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError, ImportError, ValueError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_REFUSED = (401, 403)
_REFUSAL_TEXT = re.compile(r"^Forbidden: |status code: 40[13] |\(InvalidToken\)")
"""gcsfs's plain OSError, obstore's failed listing, and S3's answer to a wrong session token, whose status is 400."""


class StoreTimeoutError(CheckpointError):
    """An outage has lasted for longer than it is waited out."""


class BlobStore:
    def __init__(self, filesystem: Callable[[str], Any]) -> None:
        self._open = filesystem
        self._filesystems: dict[tuple[str, ...], Any] = {}

    async def names(self, folder: str) -> list[str]:
        def names(filesystem: Any) -> list[str]:
            with contextlib.suppress(FileNotFoundError):
                return [path.rstrip("/").rpartition("/")[2] for path in filesystem.ls(folder, detail=False)]
            return []

        return await self.call("list", folder, names)

    async def read(self, uri: str) -> bytes | None:
        def read(filesystem: Any) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(filesystem.cat_file(uri))
            return None

        return await self.call("read", uri, read)

    async def write(self, uri: str, data: bytes, exclusive: bool = False) -> None:
        await self.call("write", uri, lambda filesystem: write_whole(filesystem, uri, data, exclusive))

    async def remove(self, uri: str) -> None:
        """One file."""

        def remove(filesystem: Any) -> None:
            with contextlib.suppress(FileNotFoundError):
                filesystem.rm_file(uri)

        await self.call("delete", uri, remove)

    async def remove_folder(self, folder: str) -> None:
        def remove_itself(filesystem: Any) -> None:
            with contextlib.suppress(FileNotFoundError):
                if isinstance(filesystem, LocalFileSystem):  # With the folders of drafts. This `rm` expands nothing.
                    filesystem.rm(folder, recursive=True)
                elif filesystem.exists(folder):  # In most stores, a folder goes with its last file.
                    filesystem.rm_file(folder)

        names = [name for name in await self.names(folder) if not name.startswith(".")]
        for start in range(0, len(names), BATCH):
            await together(self.remove(f"{folder}/{name}") for name in names[start : start + BATCH])
        await self.call("delete", folder, remove_itself)

    async def call(self, verb: str, uri: str, function: Callable[[Any], T], timeout: float | None = None) -> T:
        """Runs `function` on a thread, with the URI's filesystem."""
        timeout = timeout or CALL_TIMEOUT
        notice = "still waiting to %s %s", verb, uri
        reminder = asyncio.get_running_loop().call_later(OUTAGE_REMINDER_INTERVAL, logger.info, *notice)
        try:
            return await within(timeout, in_thread("blob", lambda: function(self._filesystem(uri))))
        except asyncio.TimeoutError:
            raise StoreOutageError(f"cannot {verb} {uri}: no answer within {timeout:g} s") from None
        except CheckpointError:
            raise
        except Exception as error:
            why = " ".join(f"{type(error).__name__}: {error}".split())
            if _is_refusal(error):
                raise CheckpointError(f"cannot {verb} {uri}: permission denied: {why}") from None
            is_lasting = isinstance(error, _LASTING) or getattr(error, "errno", None) in _NO_ROOM
            raise (CheckpointError if is_lasting else StoreOutageError)(f"cannot {verb} {uri}: {why}") from None
        finally:
            reminder.cancel()

    def _filesystem(self, uri: str) -> Any:
        if re.match(r"(abfss?|az)://.*[?#]", uri):
            raise ValueError("Azure's library ends a path at ? or #: use a path with neither")
        if (store := tuple(urlsplit(uri)[:2])) not in self._filesystems:
            self._filesystems[store] = self._open(uri)
        return self._filesystems[store]


def _is_refusal(error: BaseException) -> bool:
    """Only s3fs raises `PermissionError`, and not always. Each library keeps the HTTP status somewhere else."""
    response = getattr(error, "response", None)
    statuses = (
        getattr(error, "code", None),  # gcsfs
        getattr(error, "status_code", None),  # adlfs
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,  # s3fs
    )
    return (
        any(status in _REFUSED for status in statuses)
        or type(error).__name__ in ("PermissionDeniedError", "UnauthenticatedError")  # obstore
        or bool(_REFUSAL_TEXT.search(str(error)))
        or (error.__cause__ is not None and _is_refusal(error.__cause__))
    )


async def patiently(attempt: Callable[[], Awaitable[T]], quietly: bool = False) -> T:
    began = next_reminder = time.monotonic()
    while True:
        try:
            return await attempt()
        except StoreOutageError as error:
            if (now := time.monotonic()) >= next_reminder and not quietly:
                logger.warning("waiting for the blob store: %s", error)
                next_reminder = now + OUTAGE_REMINDER_INTERVAL
            if now > began + OUTAGE_PATIENCE:
                raise StoreTimeoutError(f"Gave up on the blob store after {OUTAGE_PATIENCE:g} s: {error}") from None
        await asyncio.sleep(min(5, 0.2 + (now - began) / 2))
