"""Watches this worker's collectives through torch's flight recorder, whose private names are used only here.

A stack cannot tell whether a rank waits for its peers, since NCCL's calls only enqueue. The recorder can.
"""

from __future__ import annotations

import json
import sys
from typing import Any

from msgspec.structs import replace

from ...progress.counter import Cell
from ..protocol.blame import DEFAULT_GROUP
from ..protocol.messages import Collective
from ..protocol.stragglers import UNSEEN
from ..protocol.texts import MAX_NAME, shorten

MAX_GROUPS = 8
_HOST_RECORDER, _NCCL_RECORDER = "_dump_fr_trace_json", "_dump_nccl_trace_json"
"""NCCL has a recorder of its own, in the builds of torch that have NCCL."""


def newest_collectives() -> tuple[Collective, ...]:
    """Of each process group, with the unfinished ones first."""
    newest: dict[str, Collective] = {}
    dumps = (_dump(recorder, with_entries=True) for recorder in (_HOST_RECORDER, _NCCL_RECORDER))
    for entry in (entry for dump in dumps for entry in dump.get("entries", ())):
        if entry["is_p2p"]:
            continue
        (group, description), number = entry["process_group"], entry["collective_seq_id"]
        group = DEFAULT_GROUP if description == "default_pg" else f"group {shorten(group, MAX_NAME)}"
        known = replace(newest.get(group, Collective(group, 0)), entered=number)
        if not (known.waits_in or entry["retired"] or entry["state"] == "completed"):
            known = replace(known, waits_in=number, name=shorten(entry["profiling_name"].rpartition(":")[2], MAX_NAME))
        newest[group] = known
    return tuple(sorted(newest.values(), key=lambda each: not each.waits_in)[:MAX_GROUPS])


def poll(cells: Any) -> int:
    """Counts whether this worker waits in a collective, and gives the number of those that have finished."""
    on_host, on_gpu = _positions(_HOST_RECORDER), _positions(_NCCL_RECORDER)
    finished = sum(max(0, completed) for _, _, completed in on_host + on_gpu)
    # A rank that has enqueued a collective may only be ahead of its GPU, so it waits from when the GPU starts that.
    # torch notes the start only with TORCH_NCCL_ENABLE_TIMING, and send and recv mix up a group's numbers.
    if any(started < 0 <= completed or started > enqueued for enqueued, started, completed in on_gpu):
        cells[Cell.POLLS] = UNSEEN
    counts = [(enqueued, completed) for enqueued, _, completed in on_host]
    counts += [(started, completed) for _, started, completed in on_gpu]
    if counts and cells[Cell.POLLS] != UNSEEN:
        cells[Cell.COLLECTIVES] = sum(entered for entered, _ in counts)
        cells[Cell.WAITS] += any(entered > completed for entered, completed in counts)
        cells[Cell.POLLS] += 1
    return finished


def _positions(recorder: str) -> list[list[int]]:
    """The numbers of each group's last enqueued, started and completed collective, or -1."""
    groups = _dump(recorder, with_entries=False).get("pg_status", {}).values()
    return [
        [int(group[f"last_{stage}_collective"]) for stage in ("enqueued", "started", "completed")] for group in groups
    ]


def _dump(recorder: str, with_entries: bool) -> Any:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), recorder, None)
    return json.loads(dump(with_entries, False)) if dump else {}
