"""Finds the steps that a task's runs persisted as they made way for one another, in any of its attempts."""

from __future__ import annotations

from ...format.messages import CheckpointError, Resume, Version, run_in
from ..blob.catalog import PERSISTED, Catalog


async def last_steps(catalog: Catalog, world_size: int) -> dict[str, Resume]:
    attempts = await catalog.attempts()
    versions: dict[str, tuple[Version, str]] = {}
    for folder in (folder for folder, names in attempts.items() if PERSISTED in names):
        for marker in await Catalog(catalog.blob, folder).persisted():
            if (run := run_in(marker.name or "")) is not None:
                versions[run] = max((marker.version, folder), versions.get(run, (marker.version, folder)))
    stored = {each.step.version: each for each in await catalog.steps(attempts)} if versions else {}
    found = {}
    for run, (version, folder) in versions.items():
        if (last := stored.get(version)) is None:
            raise CheckpointError(
                f"Step {version.step}, the last of {run or 'checkpoint.save'}, is missing or damaged in {folder}: "
                f"restore it. To do that part of the task again, delete the file in {PERSISTED}/ that names it."
            )
        found[run] = Resume(last.step, last.step.world_size == world_size, last.folder)
    return found
