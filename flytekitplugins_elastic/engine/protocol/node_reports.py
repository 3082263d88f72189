"""What the nodes' reports add up to: who could be in a round, who could not, and how the last one went."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .leader_io import LeaderRules
from .links import broken_links, connected
from .messages import Exclusion, Failure, Member, Node, NodeStatus, Report, Stage, View
from .texts import list_names


def in_rank_order(members: Iterable[Member]) -> list[Member]:
    """Those without a number keep their order of arrival."""
    return sorted(members, key=lambda member: (member.node.number is None, member.node.number or 0))


@dataclass(frozen=True)
class NodeReports:
    rules: LeaderRules
    view: View
    reports: Mapping[str, Report]

    def at_stage(self, stage: Stage) -> list[Report]:
        return [report for report in self.reports.values() if report.status.stage is stage]

    def ready(self) -> list[Member]:
        """The nodes with an unused offer, in rank order."""
        used = {member.offer.id for member in self.view.members}
        barred = {each.node_id for each in self.view.excluded if each.kind in ("failures", "device")}
        offers = ((r.node, r.status.offer) for r in self.at_stage(Stage.READY) if r.node.id not in barred)
        return in_rank_order(Member(node, offer) for node, offer in offers if offer and offer.id not in used)

    def connected(self, members: list[Member]) -> tuple[list[Member], list[Exclusion]]:
        return connected(members, broken_links(self.view.probe, self.reports.values()))

    def newcomers(self) -> list[Member]:
        """Those that are not known to be cut off from a member."""
        members = {member.node.id for member in self.view.members}
        broken = broken_links(self.view.probe, self.reports.values())
        cut_off = {end for link in broken if members & set(link) for end in link}
        return [member for member in self.ready() if member.node.id not in cut_off]

    def status(self, member: Member) -> NodeStatus | None:
        report = self.reports.get(member.node.id)
        return report.status if report else None

    def has_moved_on(self, member: Member) -> bool:
        status = self.status(member)
        return status is not None and (status.offer is None or status.offer.id != member.offer.id)

    def has_stopped_work(self, member: Member) -> bool:
        status = self.status(member)
        return status is not None and (status.stage is Stage.HALTED or self.has_moved_on(member))

    def is_done(self, member: Member) -> bool:
        status = self.status(member)
        has_finished = status is not None and status.stage is Stage.DONE and not self.has_moved_on(member)
        return has_finished or member.node.id in self.view.excused

    def failures(self) -> list[Failure]:
        """A `READY` report carries the failure of the round before its offer."""
        return [
            status.failure
            for member in self.view.members
            if (status := self.status(member))
            and status.failure
            and (status.stage is Stage.FAILED or self.has_moved_on(member))
        ]

    def newest_step(self) -> int:
        return max((r.status.offer.step for r in self.reports.values() if r.status.offer), default=-1)

    def shortfall(self) -> str:
        fit, cut_off = self.connected(self.ready())
        excluded = [*cut_off, *(exclusion for exclusion in self.view.excluded if exclusion.kind != "link")]
        text = f"{len(fit)} of at least {self.rules.min_nodes} nodes are ready"
        here = [*(member.node for member in fit), *(r.node for e in excluded if (r := self.reports.get(e.node_id)))]
        if missing := self._missing(here):
            text += f"; missing: {list_names(missing)}"
        for report in self.at_stage(Stage.UNFIT)[:1]:
            text += f"; {report.status.failure.headline}" if report.status.failure else ""
        return "; ".join([text, *(exclusion.why for exclusion in excluded[:3])])

    def _missing(self, here: list[Node]) -> list[str]:
        numbers = {node.number for node in here}
        if here and None not in numbers:
            label = "node rank " if self.rules.static else "worker-"
            return [f"{label}{number}" for number in range(self.rules.expected_nodes) if number not in numbers]
        names = {node.name for node in here}
        return [member.node.name for member in self.view.members if member.node.name not in names]
