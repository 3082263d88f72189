"""Flyte's blob store, in a form that can be sent to another process."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from flytekit.configuration import DataConfig
from flytekit.core.context_manager import FlyteContext
from flytekit.core.data_persistence import FileAccessProvider

from ..checkpoint.format.location import BlobLocation
from . import internals

OUR_CHECKPOINTS = "elastic"
"""The folder in Flyte's checkpoint path that `checkpoint.save` fills."""


@dataclass(frozen=True)
class Storage:
    sandbox: str
    raw_output_prefix: str
    data_config: DataConfig
    execution_metadata: dict[str, str] | None

    @classmethod
    def of(cls, access: FileAccessProvider) -> Storage:
        sandbox = os.path.dirname(access.local_sandbox_dir)  # A provider adds the last folder again.
        return cls(sandbox, access.raw_output_prefix, access.data_config, internals.execution_metadata(access))

    def provider(self) -> FileAccessProvider:
        return FileAccessProvider(self.sandbox, self.raw_output_prefix, self.data_config, self.execution_metadata)

    def filesystem(self, path: str) -> Any:
        """Never lists from a cache, since other pods write here too."""
        options = {"use_listings_cache": False} if FileAccessProvider.is_remote(path) else {}
        return self.provider().get_filesystem_for_path(path, **options)

    def names_in(self, folder: str) -> list[str]:
        try:
            return [os.path.basename(path.rstrip("/")) for path in self.filesystem(folder).ls(folder, detail=False)]
        except FileNotFoundError:
            return []


def blob_location(ctx: FlyteContext) -> BlobLocation | None:
    """Where `checkpoint.save` keeps this attempt's steps, and the previous attempt's."""
    params = ctx.user_space_params
    current, previous = internals.checkpoint_paths(params) if params else (None, None)
    if not (params and current):
        return None
    current, previous = (path and f"{path.rstrip('/')}/{OUR_CHECKPOINTS}" for path in (current, previous))
    filesystem = Storage.of(ctx.file_access).filesystem
    return BlobLocation(filesystem, str(current), previous, output_prefix=params.output_metadata_prefix)
