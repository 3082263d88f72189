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
_GPU_OR_MEMORY = re.compile(
    r"(?i:(cuda|hip|cudnn|nvlink) (error|failure)|out of memory|(cannot|can't) allocate memory)"
    r"|MemoryError|AcceleratorError|ncclUnhandledCudaError|bad_alloc|\b(ECC|Xid)\b"
)


def first_cause(failures: Iterable[Failure]) -> Failure:
    """Clocks differ between hosts, so time only decides among failures that look equally real."""
    return min(failures, key=lambda failure: (failure.symptom, failure.time))


def is_gpu_or_memory_fault(failure: Failure) -> bool:
    """A program that ends by itself shows its error only in its output."""
    texts = failure.type_name, failure.message, failure.trace, failure.output * (failure.kind == "exit")
    return any(map(_GPU_OR_MEMORY.search, texts))


def explain_hang(hang: Failure, stacks: Iterable[Stack]) -> Failure:
    """Blames the ranks that the others wait for, whichever rank's clock ran out first.

    Where nothing points at a rank, the failure has no rank and no host, and so counts against no node.
    """
    stacks = sorted(stacks, key=lambda stack: stack.ranks)
    entered, absent, waits = _attendance(stacks)
    missing = absent - entered  # A rank that is held up in one collective cannot be blamed for missing the next.
    groups = sorted(
        _merge(stacks, missing),
        key=lambda s: (not s.stopped, s.ranks[0] not in missing, _is_waiting(s), len(s.ranks), s.beats, s.ranks),
    )
    hang = replace(hang, stacks=tuple(groups[:MAX_DISTINCT_STACKS]))
    if not missing and (why := _why_none_stands_out(stacks, entered)):
        hang = replace(hang, rank=None, host="", output="")
        verdict = f"The job {hang.message}: {why}, so no node is blamed"
    else:
        stuck = groups[0]
        output = hang.output if hang.rank == stuck.ranks[0] else ""
        hang = replace(hang, rank=stuck.ranks[0], host=stuck.host, output=output)
        verdict = f"{hang.message}: {_describe_stuck(stuck, is_alone=len(groups) == 1)}"
    return replace(hang, message=shorten("\n".join([verdict, *waits[:MAX_DISTINCT_STACKS]]), MAX_MESSAGE))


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


def _why_none_stands_out(stacks: Sequence[Stack], entered: set[int]) -> str:
    """Empty if a rank does."""
    if not stacks:
        return "no rank told where it was"
    if any(stack.stopped for stack in stacks):
        return ""
    if len(entered) == len(stacks):
        return "every rank has entered a collective that does not finish"
    if len(stacks) == 1:
        return ""
    if len({stack.text for stack in stacks}) == 1:
        return "all ranks are at the same line"
    return "every rank waits for another" if all(map(_is_waiting, stacks)) else ""


def _describe_stuck(stuck: Stack, is_alone: bool) -> str:
    if stuck.stopped:
        return "its process was stopped"
    if is_alone:
        return "it is stuck"
    if not _is_waiting(stuck):
        return f"{name_ranks(stuck.ranks)} stuck outside any collective"
    return f"ranks wait in different collectives, with {name_ranks(stuck.ranks)} the odd one out"


def _attendance(stacks: Sequence[Stack]) -> tuple[set[int], set[int], list[str]]:
    """The ranks that have entered an unfinished collective, those that one lacks, and a sentence on each."""
    by_group: dict[str, dict[int, Collective]] = defaultdict(dict)
    for stack in stacks:
        for each in stack.collectives:
            by_group[each.group][stack.ranks[0]] = each
    entered: set[int] = set()
    missing: set[int] = set()
    sentences = []
    for group, known in by_group.items():
        if not (number := min((each.waits_in for each in known.values() if each.waits_in), default=0)):
            continue
        names: dict[str, list[int]] = defaultdict(list)
        for rank, each in known.items():
            if each.entered >= number:
                entered.add(rank)
                names[f"entered {each.name}" if each.waits_in == number else "went through it"].append(rank)
        # Of any other group, only the members that have used it are known.
        members = [stack.ranks[0] for stack in stacks] if group == DEFAULT_GROUP else known
        if absent := [rank for rank in members if rank not in known or known[rank].entered < number]:
            names["did not enter it"] = absent
            missing.update(absent)
        listed = "; ".join(f"{name_ranks(ranks)} {what}" for what, ranks in names.items())
        sentences.append(f"Collective {number} of {group}: {listed}.")
    return entered, missing, sentences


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
