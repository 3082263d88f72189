"""Which nodes can train together. The leader reaches them all, but workers also talk to each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from .messages import Exclusion, Member, Node, Probe, Report

BrokenLink = tuple[str, str]


def probed_by(probe: Probe, node_id: str) -> list[Node] | None:
    """Each pair is tried once, and each node tries about half of the others. None for a node that is not asked."""
    nodes = probe.nodes
    own = next((index for index, node in enumerate(nodes) if node.id == node_id), None)
    return None if own is None else [nodes[(own + ahead) % len(nodes)] for ahead in range(1, len(nodes) // 2 + 1)]


def broken_links(probe: Probe, reports: Iterable[Report]) -> set[BrokenLink]:
    answers = (report for report in reports if report.links.probe_id == probe.id)
    return {(min(r.node.id, other), max(r.node.id, other)) for r in answers for other in r.links.unreachable}


def connected(members: Sequence[Member], broken: set[BrokenLink]) -> tuple[list[Member], list[Exclusion]]:
    """Leaves out the node with the most broken links, or of two the later one, until no such link is left."""
    kept, excluded = {member.node.id: member for member in members}, []
    while broken := {link for link in broken if kept.keys() >= set(link)}:
        counts = Counter(node_id for link in broken for node_id in link)
        node = kept.pop(max(reversed(kept), key=counts.__getitem__)).node
        other = min(kept[end].node.name for link in broken if node.id in link for end in link if end != node.id)
        excluded.append(Exclusion(node.id, node.name, "link", f"the link between {node.name} and {other} is down"))
    return list(kept.values()), excluded
