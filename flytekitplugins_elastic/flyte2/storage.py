"""Flyte 2's blob stores, with their addresses and keys, in the form that the engine needs."""

from __future__ import annotations

from typing import Any

import flyte.storage
from obstore.exceptions import AlreadyExistsError
from obstore.fsspec import FsspecStore


class _Store(FsspecStore):
    async def _pipe_file(self, path: str, value: Any, mode: str = "overwrite", **_: Any) -> None:
        """obstore's own ignores the mode, and two nodes could then both take the job over."""
        bucket, key = self._split_path(path)
        try:
            await self._construct_store(bucket).put_async(key, value, mode="create" if mode == "create" else None)
        except AlreadyExistsError:
            raise FileExistsError(path) from None


def filesystem(uri: str) -> Any:
    """Flyte 2's own works only in a coroutine."""
    own = flyte.storage.get_underlying_filesystem(path=uri)
    kind: Any = _Store
    return kind(own.protocol, **own.storage_options) if isinstance(own, FsspecStore) else own
