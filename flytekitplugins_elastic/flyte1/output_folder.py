"""The folder from which Flyte reads a task's result. A result that is there at all is there whole."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

from flyteidl.core.errors_pb2 import ErrorDocument
from flytekit.core.data_persistence import FileAccessProvider

from ..engine.pod import RESULT_FILE
from ..engine.protocol.texts import MAX_ERROR, shorten
from .storage import Storage


class OutputFolder:
    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._path = storage, path.rstrip("/")

    def put(self, local_folder: str) -> None:
        """The result goes last, since it may point to the other files."""
        files = (path for path in Path(local_folder).rglob("*") if path.is_file())
        for file in sorted(files, key=lambda file: bool(RESULT_FILE.fullmatch(file.name))):
            if RESULT_FILE.fullmatch(file.name) and file.name.startswith("error"):
                _shorten_error(file)
            self._put_whole(str(file), f"{self._path}/{file.relative_to(local_folder)}")

    def _put_whole(self, source: str, target: str) -> None:
        access = self._storage.provider()
        if FileAccessProvider.is_remote(target):  # An object appears whole or not at all.
            access.put_data(source, target)
            return
        target = access.strip_file_header(target)
        draft = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.part")
        try:
            access.put_data(source, draft)
            os.replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(draft)


def _shorten_error(file: Path) -> None:
    document = ErrorDocument.FromString(file.read_bytes())
    document.error.message = shorten(document.error.message, MAX_ERROR)
    file.write_bytes(document.SerializeToString())
