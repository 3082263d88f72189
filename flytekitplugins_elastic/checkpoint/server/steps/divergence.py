"""Tells whether a step has diverged: whether a tensor that was finite in an earlier step holds a NaN or an infinity.

So a mask, which never was finite, does not count. Nor does a scalar in a step that has larger tensors: it is a metric,
and the weights are no worse for it. The round's first node judges, and each manifest hands on what it knew.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial

import xxhash

from ....system.threads import in_thread, together
from ...format.manifest import Health
from ...format.messages import CheckpointError, Key
from ...format.nans import Finiteness, Scan
from ..blob.store import patiently
from ..memory.buffer import Buffer
from ..node import NodeCheckpoints, RoundState
from ..peers.messages import ScanParts
from ..peers.team import Team

SCAN_PATIENCE = 30.0
SCAN_ATTEMPTS = 8
NAMED = 3
"""So many of the values that diverged are named."""


async def judge(node: NodeCheckpoints, scans: Iterable[Scan]) -> Health:
    """Takes the scans of all the parts of a step, and remembers what is finite in it."""
    whole = _merge([*scans])
    values = whole.scalars | whole.arrays
    if node.finite is None and node.catalog and any(values.values()):
        stored = await node.catalog.steps(await node.catalog.attempts())
        node.finite = set(stored[0].health.finite if stored else ())
    hashes = {path: xxhash.xxh32_hexdigest(path.encode(errors="surrogatepass")) for path in values}
    turned = [path for path, worst in values.items() if worst and hashes[path] in (node.finite or ())]
    node.finite = {hashes[path] for path in values if not values[path]} | {hashes[path] for path in turned}
    nans = len({*turned, *(path for path, worst in values.items() if worst is Finiteness.NAN)})
    return Health(nans, [path for path in turned if path in (whole.arrays or values)][:NAMED], sorted(node.finite))


async def find_diverged(node: NodeCheckpoints, team: Team, holders: Mapping[Key, int]) -> list[str]:
    """Of a step in memory."""
    scans = await _scan_step(team, holders, patience=0)
    return (await patiently(partial(judge, node, scans))).diverged


async def judge_first_step(node: NodeCheckpoints, current: RoundState) -> None:
    """A job may diverge before its first upload."""
    placement, tried = current.peers.placement, None
    for _ in range(SCAN_ATTEMPTS):  # Later saves may take a step's place first.
        await node.changes.until(lambda: current.complete not in (None, tried))  # noqa: B023
        tried = step = current.complete
        assert step is not None
        owners = {key: placement.owner_of(key) or 0 for key in step.parts()}
        with contextlib.suppress(CheckpointError), Team(current.peers) as team:
            await judge(node, await _scan_step(team, owners, SCAN_PATIENCE))
            return


async def scan_parts(node: NodeCheckpoints, request: ScanParts) -> list[Scan]:
    step = request.keys[0].step
    await node.changes.until(lambda: node.round and node.round.has_reached(step), request.patience)
    return await together(_scan_part(key, node.buffers.find(key)) for key in request.keys)


async def _scan_part(key: Key, buffer: Buffer | None) -> Scan:
    """It does not hold the buffer, since that could cost the node another one for good."""
    if buffer:
        try:
            found = await in_thread("scan", buffer.scan, key.kind)
            if buffer.key == key:
                return found
        except Exception:
            if buffer.key == key:
                raise
    raise CheckpointError("it has been written over")


async def _scan_step(team: Team, holders: Mapping[Key, int], patience: float) -> list[Scan]:
    shares = {member: [key for key in holders if holders[key] == member] for member in sorted({*holders.values()})}
    answers = await together(team.ask(member, ScanParts(keys, patience), list[Scan]) for member, keys in shares.items())
    return [each for scans in answers for each in scans]


def _merge(scans: list[Scan]) -> Scan:
    """A value is as bad as it is on its worst rank."""
    whole, paths = Scan(), {in_shard: path for each in scans for in_shard, path in each.dtensors.items()}
    for each in scans:
        for merged, own in ((whole.arrays, each.arrays), (whole.scalars, each.scalars)):
            for path, worst in own.items():
                merged[paths.get(path, path)] = max(worst, merged.get(paths.get(path, path), worst))
    return whole
