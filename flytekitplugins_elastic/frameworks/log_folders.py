"""The folder of a TensorBoard or CSV logger, which a resume puts back as it was at the step that it goes on from."""

from __future__ import annotations

import os
from pathlib import Path

import fsspec

from ..system.log import logger
from .kept_files import NewFiles
from .saver import Saver

MAX_EVENTS = 256 << 20
"""Every save copies them, and images can make them larger than the model."""


class EventFiles:
    """On rank 0. Call `opened` once the writer has made its file."""

    def __init__(self, saver: Saver, name: str, folder: str) -> None:
        self._saver, self._kept, self._name, self._folder = saver, saver.files, name, folder
        self._new = NewFiles(folder, saver.files)
        self._new.remove_since(saver.step)
        self._kept.put_back(name, folder)
        self._others = self._listing()

    def opened(self) -> None:
        self._own = self._listing() - self._others
        for name in self._own:
            self._new.note(name, self._saver.step)

    def keep(self) -> None:
        """The writer has flushed."""
        size = sum(os.path.getsize(path) for name in self._own if os.path.exists(path := Path(self._folder, name)))
        names = self._kept.names_in(self._name)
        if size + sum(self._kept.sizes[f"{self._name}/{name}"] for name in names - self._own) > MAX_EVENTS:
            logger.warning(
                "TensorBoard's events in %s are over %d MiB, so the newest file is lost with its pod: "
                "log to a shared folder or a blob store",
                *(self._folder, MAX_EVENTS >> 20),
            )
            names, self._own = names - self._own, set()
        self._kept.follow_on_disk(self._name, self._folder, [*names | self._own, "hparams.yaml"])

    def close(self) -> None:
        self._new.close()

    def _listing(self) -> set[str]:
        return {path.name for path in Path(self._folder).glob("events.out.tfevents.*")}


class Table:
    """On rank 0: a CSV file, which its logger erases as it opens, also in a blob store."""

    def __init__(self, saver: Saver, name: str, path: str) -> None:
        self._kept, self._name = saver.files, name
        self._filesystem, self._path = fsspec.core.url_to_fs(path)

    def put_back(self) -> bytes:
        """Gives the file's contents."""
        if contents := self._kept.read(f"{self._name}/table"):
            self._filesystem.pipe_file(self._path, contents)
        return contents

    def keep(self) -> None:
        self._filesystem.invalidate_cache(self._path)
        if self._filesystem.isfile(self._path):
            stamps = {"table": self._filesystem.size(self._path)}
            self._kept.follow(self._name, stamps, lambda _: self._filesystem.cat_file(self._path))
