"""A pod of a PyTorchJob, under either Flyte.

The operator calls the job a success as soon as any pod exits with 0, and Flyte then reads the
output folder at once. So one pod stores the result, the others exit with 0 only after it has, and
a pod with trouble of its own exits with another status and writes nothing.
"""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import replace

from ..checkpoint.format.location import write_whole
from ..system.log import logger
from .entry import run
from .planning import JobRequest
from .spec import JoinSpec, Sink, Spec, Work

RESULT_FILE = re.compile(r"outputs\.pb|error(-\w+)?\.pb")


def run_pod(spec: Spec, work: Work, sink: Sink) -> None:
    """Returns once the job's result is stored. It joins before it prepares, so that its trouble can be weighed."""
    try:
        outcome = run(replace(spec, outlasts_setup_errors=True), work, sink)
    except Exception as error:
        logger.error("this pod's agent failed:\n%s", "".join(traceback.format_exception(error)))
        raise SystemExit(1) from None
    outcome.exit_if_cut_short()


def has_result(request: JobRequest, folder: str) -> bool:
    try:
        paths = request.filesystem(folder).ls(folder, detail=False)
    except FileNotFoundError:
        return False
    return any(RESULT_FILE.fullmatch(os.path.basename(path)) for path in paths)


def mark_started(request: JobRequest, join: JoinSpec) -> bool:
    marker = request.shared(f"{join.job_id}.started")
    assert marker is not None, "pods share a store"
    filesystem = marker.filesystem(marker.folder)
    if filesystem.exists(marker.folder):  # Not every store honours an exclusive write.
        return False
    try:
        write_whole(filesystem, marker.folder, join.name.encode(), exclusive=True)
    except Exception:
        if not filesystem.exists(marker.folder):  # Stores differ in how they say that it is taken.
            raise
        return False
    return True
