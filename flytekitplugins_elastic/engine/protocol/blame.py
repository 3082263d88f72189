"""Picks the failure that started it all, from those that a round's nodes report."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from .messages import Collective, Failure, Stack
from .texts import MAX_MESSAGE, shorten

DEFAULT_GROUP = "the default group"
MAX_DISTINCT_STACKS = 16
OUTPUT_LINES = 10

# The innermost frame of a rank that waits for its peers. DDP reduces gradients inside backward().
_WAITING_FRAME = re.compile(r"torch/(distributed/|nn/parallel/|autograd/)|\.wait\(\)")


def first_cause(failures: Iterable[Failure]) -> Failure:
    """Clocks differ between hosts, so time only decides among failures that look equally real."""
    return min(failures, key=lambda failure: (failure.symptom, failure.time))


def explain_hang(hang: Failure, stacks: Iterable[Stack]) -> Failure:
    """Blames the ranks that the others wait for, whichever rank's clock ran out first."""
    stacks = sorted(stacks, key=lambda stack: stack.ranks)
    missing, waits = _absences(stacks)
    groups = sorted(
        _merge(stacks, missing),
        key=lambda s: (not s.stopped, s.ranks[0] not in missing, _is_waiting(s), len(s.ranks), s.beats, s.ranks),
    )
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
        message=shorten("\n".join([f"{hang.message}: {verdict}", *waits[:MAX_DISTINCT_STACKS]]), MAX_MESSAGE),
        output=hang.output if hang.rank == stuck.ranks[0] else "",
        stacks=tuple(groups[:MAX_DISTINCT_STACKS]),
    )


def explain(failure: Failure, with_output: bool = True) -> str:
    parts = [failure.headline, failure.trace]
    if failure.symptom:
        parts.append("No rank had an error of its own, so no node is blamed: this rank may have waited for another.")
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


def _absences(stacks: Sequence[Stack]) -> tuple[set[int], list[str]]:
    """The ranks that have not entered a collective in which others wait, and a sentence on each such collective."""
    by_group: dict[str, dict[int, Collective]] = defaultdict(dict)
    for stack in stacks:
        for each in stack.collectives:
            by_group[each.group][stack.ranks[0]] = each
    missing: set[int] = set()
    sentences = []
    for group, known in by_group.items():
        if not (number := min((each.waits_in for each in known.values() if each.waits_in), default=0)):
            continue
        names: dict[str, list[int]] = defaultdict(list)
        for rank, each in known.items():
            if each.entered >= number:
                names[f"entered {each.name}" if each.waits_in == number else "went through it"].append(rank)
        # Of any other group, only the members that have used it are known.
        members = [stack.ranks[0] for stack in stacks] if group == DEFAULT_GROUP else known
        if absent := [rank for rank in members if rank not in known or known[rank].entered < number]:
            names["did not enter it"] = absent
            missing.update(absent)
        listed = "; ".join(f"{name_ranks(ranks)} {what}" for what, ranks in names.items())
        sentences.append(f"Collective {number} of {group}: {listed}.")
    return missing, sentences


def _merge(stacks: Iterable[Stack], missing: set[int]) -> list[Stack]:
    merged: dict[object, Stack] = {}
    for stack in stacks:
        key = stack.text, stack.stopped, stack.ranks[0] in missing, _waits_in(stack)
        if twin := merged.get(key):
            stack = replace(twin, ranks=twin.ranks + stack.ranks, beats=min(twin.beats, stack.beats))
        merged[key] = stack
    return list(merged.values())


def _waits_in(stack: Stack) -> frozenset[str]:
    return frozenset(each.name for each in stack.collectives if each.waits_in)


def _is_waiting(stack: Stack) -> bool:
    """The recorder leaves out gloo's `send` and `recv`, which only a stack shows."""
    innermost = stack.text.rpartition('File "')[2]
    return bool(_waits_in(stack) or _WAITING_FRAME.search(innermost))
