"""obstore's filesystem, which Flyte 2 brings, with the paths and the writes that checkpoints need."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote, unquote

from obstore.exceptions import AlreadyExistsError
from obstore.fsspec import FsspecStore


class _Store(FsspecStore):
    def _split_path(self, path: str) -> tuple[str, str]:
        """obstore's own ends a path at `?` or `#`, so all files of `runs/a#1` would be the one object `runs/a`."""
        bucket, key = super()._split_path(quote(path, safe=":/"))
        return unquote(bucket), unquote(key)

    async def _pipe_file(self, path: str, value: Any, mode: str = "overwrite", **_: Any) -> None:
        """obstore's own ignores the mode, and two nodes could then both take the job over.

        It also uploads in parts. Those of a killed pod would stay, billed and in no listing.
        """
        bucket, key = self._split_path(path)
        store = self._construct_store(bucket)
        try:
            await store.put_async(key, value, mode="create" if mode == "create" else None, use_multipart=False)
        except AlreadyExistsError:
            raise FileExistsError(path) from None


def adapted(filesystem: Any) -> Any:
    """The result also works outside a coroutine."""
    kind: Any = _Store
    return (
        kind(filesystem.protocol, **filesystem.storage_options) if isinstance(filesystem, FsspecStore) else filesystem
    )
