"""Which of a task's runs a `train` or `fit` is, and whether what was saved under that name is its own."""

from __future__ import annotations

import gc
import os
from itertools import count
from typing import Any

import msgspec
import xxhash

from ..checkpoint.client.session import Session
from ..checkpoint.server.server import ADDRESS_VARIABLE
from ..engine.worker.failures import SetupError
from ..system.log import logger
from . import ranks
from .call_site import CallSite

started: list[str] = []
"""The names of this worker's runs so far."""

_NAME_THEM = 'give each a name of its own, as in resumable(trainer, name=f"fold-{fold}")'


class TrainingRun:
    def __init__(self, session: Session, name: str | None, library: str, kind: str) -> None:
        """`kind` is the class that tells one way of training from another: the Trainer's, or the module's."""
        self._session, self._library, self._kind = session, library, kind
        numbered = (f"{name or 'run'}-{number}" for number in count(2 if name else 1))
        self.name = name if name and name not in started else next(each for each in numbered if each not in started)
        self._is_numbered = self.name != name
        if self._is_numbered and session.has_loaded:
            raise SetupError(
                "This task calls checkpoint.load, so after a restart it may skip some of its runs, and their order "
                f"would not tell which is which: {_NAME_THEM}."
            )
        self._site = CallSite() if self._is_numbered and ADDRESS_VARIABLE in os.environ else None
        self.start = xxhash.xxh3_64_intdigest(f"{session.client.round} {self.name}".encode()) >> 1
        """Tells this start of this run from any other."""
        self._prefix = f"{self.name}/" if started else ""
        versions = session.versions_of_runs() if started else {}
        self._follows = {run: [*msgspec.structs.astuple(versions[run])] for run in started if run in versions}
        """The last save of each run before this one. Its weights or its data may come from them."""
        if started:
            gc.collect()  # A Trainer is in reference cycles, with its optimizer.
        started.append(self.name)

    def load(self, into: dict[str, Any]) -> dict[str, Any] | None:
        """Gives None if the run has to start from its beginning."""
        if started == [self.name]:
            self._session.adopt(self.name, "resumable")
        if (saved := self._session.load_keys(into, self.name)) is None:
            return None
        head = saved["resumable"]
        if head["library"] != self._library or (self._is_numbered and head.get("kind", self._kind) != self._kind):
            raise SetupError(
                f"{self.name} was saved by {head.get('kind', 'a Trainer')} of {head['library']}, and is now "
                f"{self._kind} of {self._library}. If the task skips or reorders runs, {_NAME_THEM}. If only the class "
                f"has been renamed, pass name={self.name!r}."
            )
        # Rank 0's is saved, and another rank may loop over other values.
        if self._site and not ranks.rank() and (difference := self._site.difference_from(head.get("site", []))):
            raise SetupError(
                f"{self.name} was started {difference}, so this is another run, and must not take its state. If the "
                f"task skips or reorders runs, {_NAME_THEM}. The run that passes name={self.name!r} gets that state."
            )
        for run, version in head.get("follows", {}).items():
            if self._follows.get(run, version) != version:
                if not ranks.rank():
                    logger.warning("%s begins again, since %s, which came before it, has trained on", self.name, run)
                return None
        return saved

    def has_been_followed(self) -> bool:
        """By another run, which makes its end final even for a later job."""
        versions = self._session.versions_of_runs()
        return any(run and version > versions[self.name] for run, version in versions.items())

    def describe(self) -> dict[str, Any]:
        site = self._site.calls if self._site else []
        return {"library": self._library, "kind": self._kind, "follows": self._follows, "site": site}

    def curves(self, values: dict[str, Any]) -> dict[str, Any]:
        """A later run counts its steps from 0 again, and would draw over the curves of the first."""
        return {self._prefix + name: value for name, value in values.items()}
