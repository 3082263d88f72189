"""Where workers' output goes."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint.format.location import BlobLocation


@dataclass(frozen=True)
class Route:
    """Of one stream of one process."""

    is_shown: bool = True
    prefix: str | None = None
    """Without one, the stream has the console to itself."""
    file: str | None = None
    is_bounded: bool = True


class Routes(NamedTuple):
    stdout: Route
    stderr: Route


OURS = Routes(Route(prefix=""), Route(prefix=""))
HIDDEN = Routes(Route(is_shown=False), Route(is_shown=False))


class WorkerPlace(NamedTuple):
    round: int
    restarts: int
    rank: int
    local_rank: int
    world_size: int


@dataclass(frozen=True)
class Output:
    log_ranks: Collection[int] | None = None
    folder: str | None = None
    """For each rank's output in each round, and for the agents' own lines."""
    store: BlobLocation | None = None
    """Where that folder is copied to."""
    is_temporary: bool = False
    """The folder is there only to be copied."""

    @property
    def uri(self) -> str | None:
        return self.store.folder if self.store else self.folder

    def routes(self, place: WorkerPlace) -> Routes:
        route = Route(
            is_shown=self.log_ranks is None or place.rank in self.log_ranks,
            prefix=f"[rank {place.rank}] " if place.world_size > 1 else None,
            file=self.folder and os.path.join(self.folder, f"round-{place.round}", f"rank-{place.rank}.log"),
        )
        return Routes(route, route)
