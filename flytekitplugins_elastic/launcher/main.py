"""Runs one node, and gives the status to exit with."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from .. import engine
from ..checkpoint.format.location import BlobLocation, write_whole
from ..engine import Outcome
from ..engine.protocol.blame import explain
from ..engine.protocol.messages import Failure
from ..engine.spec import NodeSetupError
from ..engine.worker.failures import SetupError
from ..report.reporter import Reporter, chosen_events_file
from ..system.log import logger
from . import flags, job

JOB_FAILED = 70
"""The job has failed for good, so starting this pod again would not help."""
WRONG_USAGE = 2
"""A scheduler may fail the whole job for it, so it is never for one node's trouble."""


def main(words: Sequence[str]) -> int:
    try:
        parsed = flags.parse(words)
        spec, work = job.job_of(parsed, words)
    except (ValueError, SetupError) as error:
        return _refuse(error, 1 if isinstance(error, NodeSetupError) else WRONG_USAGE)
    sink = _Sink(Path(parsed.report) if parsed.report else None, spec.join.ledger)
    try:
        outcome = engine.run(spec, work, sink)
    except SetupError as error:
        return _refuse(error, 1)
    if outcome.kind in ("interrupted", "evicted", "left"):
        return {"interrupted": 128 + signal.SIGINT, "evicted": 128 + signal.SIGTERM, "left": 1}[outcome.kind]
    if failure := outcome.failure or sink.stored_failure:
        logger.error("the job has failed: %s", explain(failure))
        return 1 if failure.recoverable else JOB_FAILED
    if not sink.has_seen_a_round:
        logger.info("the job %s had finished before this node came", spec.join.job_id)
    return 0


def _refuse(error: Exception, status: int) -> int:
    print(f"flyte-elastic run: error: {error}", file=sys.stderr)
    return status


class _Sink(Reporter):
    """With a shared folder, a file there tells nodes that come late how the job has ended."""

    def __init__(self, page: Path | None, ledger: BlobLocation | None) -> None:
        super().__init__(chosen_events_file(), page)
        self._ledger = ledger
        self._failure: Failure | None = None
        self.stored_failure: Failure | None = None

    @property
    def has_seen_a_round(self) -> bool:
        return any(event.kind == "round" for event in self._own)

    def convert(self, outcome: Outcome) -> None:
        self._failure = outcome.failure

    def store(self) -> None:
        self.finish()
        # A job that has only timed out may be started again.
        if self._ledger and not (self._failure and self._failure.recoverable):
            uri = f"{self._ledger.folder}.result"
            write_whole(self._ledger.filesystem(uri), uri, msgspec.json.encode(self._failure))

    def is_stored(self) -> bool:
        if not self._ledger:
            return False
        uri = f"{self._ledger.folder}.result"
        if is_stored := bool((filesystem := self._ledger.filesystem(uri)).exists(uri)):
            self.stored_failure = msgspec.json.decode(filesystem.cat_file(uri), type=Failure | None)
        return is_stored
