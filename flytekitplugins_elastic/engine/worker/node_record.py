"""What a node remembers about its output directories from one round to the next."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from ..protocol.messages import View
from ..standby.promotion import once_in_a_round

ROUND = "FLYTE_ELASTIC_ROUND"
"""The variable that describes the round to its workers."""


class RecordedRound(NamedTuple):
    serial: int
    began_ns: int
    """By this node's clock."""
    world_size: int
    has_lost_a_node: bool
    """One of its nodes is not in the last round."""


def describe_round(view: View, node_rank: int) -> str:
    """In the agent, before the round's workers start."""
    return json.dumps(
        [view.serial, time.time_ns(), view.world_size, [each.node.id for each in view.members], node_rank]
    )


class NodeRecord:
    def __init__(self, stem: str) -> None:
        """Simulated nodes are all given one `stem`, so each adds its own id."""
        self._line = os.environ[ROUND]
        *_, self._nodes, node_rank = json.loads(self._line)
        own = f"{stem}-{self._nodes[node_rank]}"
        self._rounds = Path(f"{own}.rounds")
        self.taken = Path(f"{own}.taken")
        """Lists the files that came from other nodes."""

    @classmethod
    def note_round(cls, stem: str) -> None:
        """In each worker, before it can write any output. A standby does not know its round yet."""
        once_in_a_round(lambda: cls(stem)._append())

    def _append(self) -> None:
        self._rounds.parent.mkdir(parents=True, exist_ok=True)
        with self._rounds.open("a") as file:
            file.write(f"{self._line}\n")

    def rounds(self) -> list[RecordedRound]:
        rows = map(json.loads, set(self._rounds.read_text().splitlines()))
        return sorted(
            RecordedRound(serial, at, size, not {*nodes} <= {*self._nodes}) for serial, at, size, nodes, _ in rows
        )
