"""Which of the imports that a worker made can be made ahead, and in which process."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from ..worker.imports.footprint import PER_ROUND, PER_WORKER, Footprint, closures


@dataclass(frozen=True)
class ImportPlan:
    shared: list[Footprint]
    """For the process that all of a node's workers come from."""
    per_rank: list[Footprint]
    """For each worker's own process, if any import depends on the rank. These include the shared ones."""
    left_out: dict[str, str]
    """The libraries that read a variable which keeps changing, each with that variable."""


def plan_imports(footprints: Sequence[Footprint], barred_modules: Set[str], barred_variables: Set[str]) -> ImportPlan:
    """An import fares as the worst of those that it stands on."""

    def mask(test: Callable[[Footprint], object]) -> int:
        return sum(1 << index for index, footprint in enumerate(footprints) if test(footprint))

    def is_barred(footprint: Footprint) -> bool:
        return not footprint.is_library or footprint.module in barred_modules or footprint.module in left_out

    left_out = {
        footprint.module: name
        for name in PER_ROUND | barred_variables
        for footprint in footprints
        if footprint.is_library and (name in footprint.reads or footprint.reads_natively(name))
    }
    barred, ranked = mask(is_barred), mask(lambda footprint: PER_WORKER & footprint.reads.keys())
    allowed = [pair for pair in zip(footprints, closures(footprints), strict=True) if not pair[1] & barred]
    shared = [footprint for footprint, closure in allowed if not closure & ranked]
    everything = [footprint for footprint, _ in allowed]
    return ImportPlan(shared, everything if len(everything) > len(shared) else [], left_out)
