"""What has become of a job's pods: from the pods themselves, or from their events once they are deleted."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .api import Json

IMAGE_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_EXIT = re.compile(r"Error pod (\S+) container \S+ exitCode: (-?\d+) terminated message: (.*)", re.DOTALL)
"""The operator's event on the job."""


@dataclass(frozen=True)
class PodStatus:
    name: str
    state: str
    restarts: int
    node: str | None
    detail: str
    """Why it waits, or how its last container ended."""


def pod_status(pod: Json) -> PodStatus:
    now = pod.get("status", {})
    containers = [*now.get("initContainerStatuses", ()), *now.get("containerStatuses", ())]
    state, detail = now.get("reason") or now.get("phase", "Pending"), now.get("message", "")
    for condition in now.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            detail = condition.get("message", "")
    for container in reversed(containers):  # The first in trouble has the last word.
        current, last = container.get("state", {}), container.get("lastState", {})
        if waiting := current.get("waiting"):
            state, detail = waiting.get("reason", state), waiting.get("message", detail)
        if (ended := current.get("terminated") or last.get("terminated")) and ended["exitCode"]:
            detail = _last_exit(ended["exitCode"], ended.get("reason"), ended.get("message", ""))
    return PodStatus(
        name=pod["metadata"]["name"],
        state="Terminating" if "deletionTimestamp" in pod["metadata"] else state,
        restarts=sum(container["restartCount"] for container in containers),
        node=pod["spec"].get("nodeName"),
        detail=detail,
    )


def deleted_pods(job_name: str, events: Iterable[Json]) -> list[PodStatus]:
    """The kubelet's events count a container's starts, and the operator's say how it ended."""
    starts: Counter[tuple[str, str, str]] = Counter()
    nodes: dict[str, str | None] = {}
    exits: dict[str, str] = {}
    for event in sorted(events, key=lambda event: event.get("lastTimestamp") or ""):
        about = event["involvedObject"]
        if event.get("reason") == "Started" and re.fullmatch(rf"{re.escape(job_name)}-worker-\d+", about["name"]):
            starts[about["name"], about.get("uid", ""), about.get("fieldPath", "")] += event.get("count", 1)
            nodes[about["name"]] = event.get("source", {}).get("host")
        elif about["name"] == job_name and (ended := _EXIT.match(event.get("message", ""))):
            exits[ended[1]] = _last_exit(int(ended[2]), event.get("reason"), ended[3])
    restarts = {name: sum(count - 1 for key, count in starts.items() if key[0] == name) for name in {*nodes, *exits}}
    return [PodStatus(name, "Deleted", count, nodes.get(name), exits.get(name, "")) for name, count in restarts.items()]


def _last_exit(code: int, reason: str | None, message: str) -> str:
    """Flyte's pods have the end of their log as their termination message."""
    last_words = message.strip().rpartition("\n")[2][:200]
    return f"last exit: code {code} ({reason or 'Error'}){f': {last_words}' if last_words else ''}"
