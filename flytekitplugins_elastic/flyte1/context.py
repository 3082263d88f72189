"""The caller's Flyte context, built again in a worker."""

from __future__ import annotations

import fcntl
import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from flytekit.configuration import SerializationSettings, StatsConfig
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.context_manager import (
    ExecutionParameters,
    ExecutionState,
    FlyteContext,
    FlyteContextManager,
    OutputMetadataTracker,
)
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.mock_stats import MockStats
from flytekit.interfaces.random import random as flyte_random
from flytekit.interfaces.stats.taggable import get_stats
from flytekit.loggers import user_space_logger

from ..checkpoint.format.location import copy_to_disk
from ..engine.worker import main as worker
from . import internals
from .node_paths import own_working_directory
from .storage import OUR_CHECKPOINTS, Storage

_IMPORTED_BY = os.getpid()


@dataclass(frozen=True)
class WorkerContext:
    storage: Storage
    mode: ExecutionState.Mode | None
    settings: SerializationSettings | None
    execution_id: Any
    task_id: Any
    execution_date: datetime
    working_directory: str
    raw_output_prefix: str
    output_metadata_prefix: str
    enable_deck: bool
    attributes: dict[str, Any]
    checkpoint_paths: tuple[str | None, str | None]
    stats_scope: tuple[str, dict[str, str]] | None

    @classmethod
    def capture(cls, ctx: FlyteContext) -> WorkerContext:
        params = ctx.user_space_params
        assert params is not None and ctx.execution_state is not None, "flytekit's default context has both"
        return cls(
            storage=Storage.of(ctx.file_access),
            mode=ctx.execution_state.mode,
            settings=ctx.serialization_settings,
            execution_id=params.execution_id,
            task_id=params.task_id,
            execution_date=params.execution_date,
            working_directory=getattr(params.working_directory, "name", params.working_directory),
            raw_output_prefix=params.raw_output_prefix,
            output_metadata_prefix=params.output_metadata_prefix,
            enable_deck=params.enable_deck,
            attributes=params.builder().attrs,
            checkpoint_paths=internals.checkpoint_paths(params),
            stats_scope=internals.stats_scope(params),
        )

    @contextmanager
    def enter(self) -> Iterator[FlyteContext]:
        if os.getpid() == _IMPORTED_BY:  # Not forked with flytekit loaded, so those folders are this worker's own.
            worker.remove_afterwards(*internals.folders_made_at_import())
        flyte_random.seed()  # Or forked ranks pick the same "random" paths.
        current, previous = self.checkpoint_paths
        params = ExecutionParameters(
            execution_date=self.execution_date,
            tmp_dir=own_working_directory(self.working_directory),
            stats=get_stats(StatsConfig.auto(), *self.stats_scope) if self.stats_scope else MockStats(),
            execution_id=self.execution_id,
            logging=user_space_logger,
            raw_output_prefix=self.raw_output_prefix,
            output_metadata_prefix=self.output_metadata_prefix,
            checkpoint=_RestartCheckpoint(self.storage, current, previous) if current else None,
            task_id=self.task_id,
            enable_deck=self.enable_deck,
            **self.attributes,
        )
        FlyteContextManager.current_context()  # Makes the base context, which a new thread lacks.
        file_access = self.storage.provider()
        builder = FlyteContext.Builder(
            file_access=file_access,
            execution_state=ExecutionState(file_access.local_sandbox_dir, self.mode, user_space_params=params),
            serialization_settings=self.settings,
            output_metadata_tracker=OutputMetadataTracker(),
        )
        with FlyteContextManager.with_context(builder) as ctx:
            yield ctx


class _RestartCheckpoint(SyncCheckpoint):
    """`ctx.checkpoint`. flytekit's reads the previous attempt alone, so a restarted worker would see nothing."""

    def __init__(self, storage: Storage, current: str, previous: str | None) -> None:
        super().__init__(current, previous)
        internals.remove_temporary_folder(self)
        self._storage, self._folders = storage, [folder for folder in (current, previous) if folder]

    def save(self, cp: Path | str | io.BufferedReader) -> None:
        with tempfile.TemporaryDirectory(dir=self._storage.sandbox) as folder:
            if isinstance(cp, io.IOBase):
                (path := Path(folder, self.TMP_DST_PATH)).write_bytes(cp.read())
                cp = path
            super().save(cp)

    def prev_exists(self) -> bool:
        return self._newest() is not None

    def restore(self, path: Path | str | None = None) -> Path | None:
        newest = self._newest()
        if newest is None:
            return None
        target = Path(path or tempfile.mkdtemp(dir=self._storage.sandbox))
        if not target.is_dir():
            raise ValueError(f"A checkpoint is restored into a folder, and {target} is not one.")
        folder, names = newest
        for name in names:
            copy_to_disk(self._storage.filesystem(folder), f"{folder.rstrip('/')}/{name}", str(target / name))
        return target

    def _newest(self) -> tuple[str, list[str]] | None:
        for folder in self._folders:
            if names := [name for name in self._storage.names_in(folder) if name != OUR_CHECKPOINTS]:
                return folder, names
        return None


def share_downloads(obj: Any) -> Any:
    """A pickle reducer. Every rank would otherwise download a file to the same path at once."""
    if internals.is_downloader(obj) and FileAccessProvider.is_remote(obj.remote_path):
        return _DownloadOnce, (type(obj), vars(obj))
    return NotImplemented


class _DownloadOnce:
    def __init__(self, downloader: Callable[..., Callable[[], object]], arguments: dict[str, Any]) -> None:
        self._download = downloader(**arguments)
        self._marker = f"{hashlib.sha256(os.fsencode(arguments['local_path'])).hexdigest()}.downloaded"

    def __call__(self) -> None:
        sandbox = FlyteContextManager.current_context().file_access.local_sandbox_dir
        if (path := Path(sandbox, self._marker)).exists() and path.stat().st_size:  # A standby would pause below.
            return
        with path.open("a") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            if not os.fstat(marker.fileno()).st_size:
                self._download()
                marker.write("complete")
