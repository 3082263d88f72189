"""Keeps output in files of bounded size, and copies them to the blob store."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from pathlib import Path

from ...checkpoint.format.location import write_whole
from ...system.log import logger
from ..output import Output

MAX_FILE = 8 << 20
_CUT = b"\n[The middle of this file was left out, to bound its size.]\n"


class LogFiles:
    """One thread appends, and another stores."""

    def __init__(self, output: Output) -> None:
        self._output, self._lock, self._storing = output, threading.Lock(), threading.Lock()
        self._unstored: set[Path] = set()
        self._newest_round: Path | None = None
        self._complaints: set[str] = set()

    def append(self, file: str, is_bounded: bool, text: str) -> None:
        path = Path(file)
        try:
            with self._lock:
                if not path.parent.is_dir():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self._newest_round = path.parent
                with path.open("ab") as log:
                    log.write(text.encode(errors="replace"))
                    is_too_long = is_bounded and log.tell() > MAX_FILE
                if is_too_long:
                    data = path.read_bytes()
                    path.write_bytes(data[: MAX_FILE // 8] + _CUT + data[-MAX_FILE // 2 :])
                if self._output.store:
                    self._unstored.add(path)
        except OSError as error:  # A full disk must not end the job.
            self._complain("written", f"{path}: {error.strerror}")

    def store(self) -> None:
        folder, store = self._output.folder, self._output.store
        if not (folder and store):
            return
        with self._storing:
            for path in sorted(self._unstored.copy()):
                try:
                    with self._lock:
                        self._unstored.discard(path)
                        data = path.read_bytes() if path.exists() else None
                    if data is not None:
                        uri = f"{store.folder}/{path.relative_to(folder)}"
                        write_whole(store.filesystem(uri), uri, data)
                except Exception as error:
                    self._unstored.add(path)
                    return self._complain("stored", f"{store.folder}: {error!r}")
            self._remove_old_rounds(folder)

    def close(self) -> None:
        if self._output.is_temporary and self._output.folder:
            shutil.rmtree(self._output.folder, ignore_errors=True)

    def _remove_old_rounds(self, folder: str) -> None:
        with self._lock:
            for path in Path(folder).glob("round-*/*") if self._output.is_temporary else ():
                if path.parent != self._newest_round and path not in self._unstored:
                    with contextlib.suppress(OSError):
                        os.remove(path)

    def _complain(self, verb: str, why: str) -> None:
        if verb not in self._complaints:
            self._complaints.add(verb)
            logger.warning("log files cannot be %s at %s", verb, why)
