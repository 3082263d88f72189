"""How the command line prints its results."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..cluster.doctor import Finding
    from ..cluster.jobs import JobStatus


def one_line(value: object) -> str:
    """Messages come from pods and users' files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(str(value).split()))


def document(value: object, form: str) -> str:
    if form == "json":
        return json.dumps(value, indent=2)
    import yaml

    # Through JSON, so that an object used twice is written twice, not as an alias.
    return yaml.safe_dump(json.loads(json.dumps(value)), sort_keys=False).rstrip("\n")


def finding(found: Finding) -> str:
    line = f"{found.result:8} {found.check:9} {one_line(found.detail)}"
    return f"{line}\n{'':19}Fix: {one_line(found.fix)}" if found.fix else line


def jobs(statuses: Sequence[JobStatus], with_namespace: bool) -> str:
    from ..cluster.pods import IMAGE_TROUBLE

    job_rows: list[Sequence[object]] = [
        ("NAMESPACE", "EXECUTION", "JOB", "STATE", "RANGE", "NODES", "RESTARTS", "DETAIL")
    ]
    pod_rows: list[Sequence[object]] = [("NAMESPACE", "POD", "STATE", "RESTARTS", "NODE", "DETAIL")]
    for job in statuses:
        sizes = f"{job.min_nodes}:{job.max_nodes}", f"{job.running}/{job.nodes}"
        restarts = job.restarts if job.backoff_limit is None else f"{job.restarts}/{job.backoff_limit}"
        is_well = job.state in ("Running", "Succeeded") and not any(pod.state in IMAGE_TROUBLE for pod in job.pods)
        detail = "" if is_well else job.detail
        job_rows.append((job.namespace, job.execution or "-", job.name, job.state, *sizes, restarts, detail))
        pod_rows += [(job.namespace, p.name, p.state, p.restarts, p.node or "-", p.detail) for p in job.pods]
    first = 0 if with_namespace else 1
    return "\n\n".join(table([row[first:] for row in rows]) for rows in (job_rows, pod_rows) if len(rows) > 1)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
