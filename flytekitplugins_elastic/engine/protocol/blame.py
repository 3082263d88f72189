"""Picks the failure that started it all, from those that a round's nodes report."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from .messages import Failure, Stack

MAX_DISTINCT_STACKS = 16
OUTPUT_LINES = 10

# The innermost frame of a rank that waits for its peers. DDP reduces gradients inside backward().
_WAITING_FRAME = re.compile(r"torch/(distributed/|nn/parallel/|autograd/)|\.wait\(\)")


def first_cause(failures: Iterable[Failure]) -> Failure:
    """Clocks differ between hosts, so time only decides among failures that look equally real."""
    return min(failures, key=lambda failure: (failure.symptom, failure.time))


def explain_hang(hang: Failure, stacks: Iterable[Stack]) -> Failure:
    """Blames the ranks that the others wait for, whichever rank's clock ran out first."""
    groups = sorted(_merge(stacks), key=lambda s: (not s.stopped, _is_waiting(s), len(s.ranks), s.beats, s.ranks))
    if not groups:
        return hang
    stuck = groups[0]
    if stuck.stopped:
        verdict = "its process was stopped"
    elif len(groups) == 1:
        verdict = "all ranks are at the same line" if len(stuck.ranks) > 1 else "it is stuck"
    elif not _is_waiting(stuck):
        verdict = f"{name_ranks(stuck.ranks)} stuck outside any collective"
    else:
        verdict = f"ranks wait in different collectives, with {name_ranks(stuck.ranks)} the odd one out"
    return replace(
        hang,
        rank=stuck.ranks[0],
        host=stuck.host,
        message=f"{hang.message}: {verdict}",
        output=hang.output if hang.rank == stuck.ranks[0] else "",
        stacks=tuple(groups[:MAX_DISTINCT_STACKS]),
    )


def explain(failure: Failure, with_output: bool = True) -> str:
    parts = [failure.headline, failure.trace]
    if with_output and failure.kind == "exit" and failure.output:
        parts += ["Its last output:", textwrap.indent("\n".join(failure.output.splitlines()[-OUTPUT_LINES:]), "  | ")]
    for stack in failure.stacks:
        parts += [f"{name_ranks(stack.ranks)} (most recent call last):", stack.text]
    return "\n".join(part for part in parts if part)


def name_ranks(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def _merge(stacks: Iterable[Stack]) -> list[Stack]:
    merged: dict[tuple[str, bool], Stack] = {}
    for stack in sorted(stacks, key=lambda stack: stack.ranks):
        twin = merged.get((stack.text, stack.stopped))
        if twin:
            stack = replace(twin, ranks=twin.ranks + stack.ranks, beats=min(twin.beats, stack.beats))
        merged[stack.text, stack.stopped] = stack
    return list(merged.values())


def _is_waiting(stack: Stack) -> bool:
    innermost = stack.text.rpartition('File "')[2]
    return bool(_WAITING_FRAME.search(innermost))
