"""How a round begins: the first node takes stock of all tiers and picks the step, and every node adopts its choice."""

from __future__ import annotations

from functools import partial

from ....system.log import logger
from ....system.threads import together
from ...format.manifest import CorruptError
from ...format.messages import CheckpointError, FileInfo, Key, Resume, Step, Version
from ..blob.catalog import Catalog, StoredStep, read_manifest, step_folders
from ..blob.store import patiently
from ..files import up_to_date
from ..memory.digests import differing, digests_in
from ..memory.placement import Census, Placement
from ..memory.retention_io import Opened, Surveyed
from ..node import NodeCheckpoints, RoundState, Tier
from ..peers.messages import Divergence, Download, Opening, RequireValues, Stock, Survey, holdings_of, keys_in
from ..peers.team import Team
from ..stored_files import read_index
from .divergence import find_diverged


def take_stock(node: NodeCheckpoints, current: RoundState) -> Stock:
    if current.opening is None:
        node.buffers.tell(Surveyed())
    is_current, holdings = node.current_at == current.serial, holdings_of(node.buffers.parts())
    digests = digests_in(node.buffers)
    return Stock(holdings, is_current, node.generation, node.base, node.maybe_stored, node.files.stock(), digests)


async def decide(node: NodeCheckpoints, current: RoundState) -> Opening:
    placement = current.peers.placement
    with Team(current.peers) as team:
        stocks = await _survey(team, current.serial)
        parts = {member: keys_in(stock.holdings) for member, stock in stocks.items()}
        census, divergence = Census(placement, parts), None
        while (step := census.step_to_resume()) and current.follows_failure:
            if not (paths := await find_diverged(node, team, census.uploaders(step))):
                break
            divergence = divergence or Divergence(step.version.step, paths)
            parts = {member: [k for k in keys if k.step.version < step.version] for member, keys in parts.items()}
            census = Census(placement, parts)
        maybe_stored = max((stock.maybe_stored for stock in stocks.values() if stock.maybe_stored), default=None)
        search = _Search(team, step.version if step else None)
        knows_all = any(stock.is_current for stock in stocks.values())
        with_files = up_to_date({member: stock.files for member, stock in stocks.items()})
        if node.catalog and not (step and with_files and knows_all and step.version >= (maybe_stored or step.version)):
            await search.run(node.catalog, has_parts=bool(census.steps or divergence))
    files_generation = max((stock.generation for stock in with_files.values()), default=None)
    if files_generation is None and any(stock.files.keepers for stock in stocks.values()):
        logger.warning("elastic-agent:// files were lost with two nodes, so all go back to those that were stored last")
    if files_generation and any(info.stamp[0] > files_generation for info in search.files.values()):
        with_files, files_generation = {}, None
    has_per_rank = True
    if found := search.found:
        step, maybe_stored, node.finite = found.step, found.step.version, set(found.health.finite)
        parts = {member: placement.downloads(member, step) for member in stocks}
    elif step is None and not node.catalog and (step := census.newest_complete(need_per_rank=False)):
        # With a blob store, only a job that is too young to have stored a step gets here, and that one starts again.
        logger.warning("resuming from step %d without per_rank, part of which is lost", step.version.step)
        has_per_rank = False
    elif step is None and census.steps and not divergence:
        logger.warning("no step is complete in memory or in the blob store, so load() gives None")
    if step is None:
        node.finite = set()
    copied = census.newest_whole(copies=2)
    last_generation = max(search.last_generation, *(stock.generation for stock in stocks.values()))
    return Opening(
        # Serials set two sides of a partition apart, but begin again with each attempt.
        generation=max(last_generation + 1, current.serial + max(stock.base for stock in stocks.values())),
        resume=Resume(step, has_per_rank and step.world_size == placement.world_size) if step else None,
        holdings=[holdings_of(key for key in keys if key.step == step) for keys in parts.values()],
        copied=None if found else copied,
        folder=found.folder if found else None,
        divergence=divergence or search.divergence,
        maybe_stored=maybe_stored if found or not search.has_run else search.after,
        files_generation=files_generation,
        file_holders={stock.digest: member for member, stock in with_files.items() if stock.digest},
        stored_files={} if with_files else search.files,
    )


def adopt(node: NodeCheckpoints, current: RoundState, opening: Opening) -> None:
    placement, step = current.peers.placement, opening.resume.step if opening.resume else None
    resumed, copied = (each.version if each else None for each in (step, opening.copied))
    node.buffers.tell(Opened(placement, current.peers.own, resumed, copied))
    node.backpressure.begin_round()
    node.generation, node.base, node.current_at = (
        opening.generation,
        opening.generation - current.serial,
        current.serial,
    )
    node.maybe_stored = opening.maybe_stored
    if node.files.generation != opening.files_generation:
        node.files.clear()
    node.files.adopt(opening.stored_files)
    current.opening = opening
    if opening.divergence:
        target = f"step {step.version.step}" if step else "the start, since no step from before that is kept"
        logger.warning("%s: going back to %s", opening.divergence, target)
        node.report("diverged", opening.divergence.step, None, None)
    if step:
        where = f"the blob store, at {opening.folder}" if opening.folder else "memory"
        logger.info("resuming from step %d in %s", step.version.step, where)
        node.report("resumed", step.version.step, opening.folder, _tier(opening, placement, step))
    if step and opening.folder:
        node.stored = step.version, opening.folder


async def _survey(team: Team, serial: int) -> dict[int, Stock]:
    """The last round may have ended before every node had learnt that a step's small values differ."""
    stocks: dict[int, Stock] = await team.ask_all(Survey(serial), Stock)
    steps = {holding.step for stock in stocks.values() for holding in stock.holdings}
    versions = differing(digest for stock in stocks.values() for digest in stock.digests)
    versions |= {step.version for step in steps if "values" not in step.kinds and step.with_values() in steps}
    for version in versions:
        await team.ask_all(RequireValues(version))
    return await team.ask_all(Survey(serial), Stock) if versions else stocks


def _tier(opening: Opening, placement: Placement, step: Step) -> Tier:
    """The furthest that any node has to go."""
    held = (set(keys_in(holdings)) for holdings in opening.holdings)
    is_at_hand = all(keys.issuperset(placement.own_parts(member, step)) for member, keys in enumerate(held))
    is_resharded = "shard" in step.kinds and step.world_size != placement.world_size and len(opening.holdings) > 1
    return "blob" if opening.folder else "memory" if is_at_hand and not is_resharded else "peers"


async def download(node: NodeCheckpoints, current: RoundState, step: Step, folder: str) -> str | None:
    """Gives what is wrong with the node's share of the step."""

    async def read(key: Key) -> None:
        if not node.buffers.find(key):
            node.buffers.adopt(key, await node.pieces.download_part(folder, manifest, key))

    try:
        manifest = await patiently(partial(read_manifest, node.blob, folder))
        await together(map(read, current.peers.placement.downloads(current.peers.own, step)))
    except CorruptError as error:
        return str(error)
    return None


class _Search:
    """For a stored step that is newer than memory's. The nodes have read it, whole, before it counts."""

    def __init__(self, team: Team, after: Version | None) -> None:
        self._team, self.after = team, after
        self.has_run, self.last_generation = False, 0
        self.found: StoredStep | None = None
        self.divergence: Divergence | None = None
        self.files: dict[str, FileInfo] = {}

    async def run(self, catalog: Catalog, has_parts: bool) -> None:
        self.has_run = True
        attempts = await patiently(catalog.attempts)
        self.files = await patiently(partial(read_index, catalog.blob, attempts))
        generations = [version.round for _, version in step_folders(attempts)] + [
            f.stamp[0] for f in self.files.values()
        ]
        self.last_generation = max(generations, default=0)
        for stored in await patiently(partial(catalog.steps, attempts, self.after)):
            if self.after and stored.step.version <= self.after:
                break
            if not await patiently(partial(catalog.is_fit_to_resume, stored)):
                self.divergence = self.divergence or Divergence(stored.step.version.step, stored.health.diverged)
                continue
            faults = await self._team.ask_all(Download(stored.step, stored.folder), str | None)
            if not (fault := next(filter(None, faults.values()), None)):
                self.found = stored
                return
            catalog.note_damage(stored.folder, fault)
        if self.after is None:
            catalog.raise_if_damaged()
        if self.after is None and self.divergence:
            raise CheckpointError(
                f"Every step that is stored for {catalog.folder} has diverged: {self.divergence}. To start from "
                "nothing, use another checkpoint_path, where checkpoint.load(source=) can still read these."
            )
        if not (has_parts or self.files):
            catalog.warn_if_cut_off(attempts)
