"""Finds the files of earlier rounds that must not pass for a job's output.

A program that resumes leaves such files rightly, and one that starts again on other nodes leaves them by accident. Only
their names and where they lie can tell the two apart. So nothing is ever dropped: where in doubt, the job fails.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..protocol.texts import list_names
from .failures import SetupError
from .node_record import RecordedRound

BEFORE_THE_JOB = -1

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_ONE_OF_SEVERAL = re.compile(r"\d+[-_]?of[-_]?\d+")
_HISTORY = re.compile(
    r"(?<![a-z])logs?(/|$|[^a-z/][^/]*\.txt$|\.txt$)|tfevents|(^|/)wandb/|(checkpoint|ckpt)[-_]?\d+/", re.IGNORECASE
)
"""Logs and numbered checkpoints describe the round that wrote them, and no reader takes them for the result."""


def round_at(time_ns: int, rounds: Sequence[RecordedRound]) -> int:
    return next((each.serial for each in reversed(rounds) if each.began_ns <= time_ns), BEFORE_THE_JOB)


class Leftovers:
    def __init__(self, listings: Sequence[Mapping[str, int]], rounds: Mapping[int, RecordedRound]) -> None:
        """Each node's listing gives the serial of the round in which each of its files was last written."""
        self._last = rounds[max(rounds)]
        self._holders: dict[str, list[int]] = defaultdict(list)
        newest: dict[str, int] = {}
        for node, listing in enumerate(listings):
            for name, serial in listing.items():
                self._holders[name].append(node)
                newest[name] = max(serial, newest.get(name, serial))
        self._fresh = [name for name, serial in newest.items() if serial == self._last.serial]
        earlier = {name: serial for name, serial in newest.items() if BEFORE_THE_JOB < serial < self._last.serial}
        self._earlier = {name: rounds[serial] for name, serial in earlier.items() if not _HISTORY.search(name)}

    def check(self, directory: str) -> None:
        if names := self._of_another_size():
            raise SetupError(
                f"The output {directory} has files from before the number of workers changed, beside the last round's: "
                f"{list_names(names)}. They may repeat or contradict those. Have the program delete them when it "
                "starts again, or touch those that are meant to stay."
            )
        if names := self._of_a_broken_set():
            raise SetupError(
                f"The output {directory} is not whole. In an earlier round, nodes wrote {list_names(names)} to their "
                "own disks, and a node that has been lost since took its own files with it. Write such files to a "
                "volume or a store that all nodes share, or have the program delete them when it starts again."
            )

    def _of_another_size(self) -> list[str]:
        """Parts of a set that the last round wrote again: `part-3` beside a new `part-0` to `part-2`."""
        resized = {name: each for name, each in self._earlier.items() if each.world_size != self._last.world_size}
        if not resized:
            return []
        sets = {_ONE_OF_SEVERAL.sub("\0", name) for name in self._fresh if _ONE_OF_SEVERAL.search(name)}
        lowest: dict[str, int] = {}
        for stem, number in (each for name in self._fresh for each in _numbers(name)):
            lowest[stem] = min(number, lowest.get(stem, number))

        def is_part(name: str, ranks: int) -> bool:
            """A program that resumes counts upwards, so a lower number that is newer is a rank's."""
            is_rank = (lowest.get(stem, number) < number <= ranks for stem, number in _numbers(name))
            return any(is_rank) or _ONE_OF_SEVERAL.sub("\0", name) in sets

        return sorted(name for name, each in resized.items() if is_part(name, each.world_size))

    def _of_a_broken_set(self) -> list[str]:
        """Several nodes kept files of their own in a round, so a node that has gone since had its share too."""
        shares: dict[int, list[str]] = defaultdict(list)
        for name, each in self._earlier.items():
            if each.has_lost_a_node and len(self._holders[name]) == 1:
                shares[each.serial].append(name)
        broken = (names for names in shares.values() if len({self._holders[name][0] for name in names}) > 1)
        return sorted(name for names in broken for name in names)


def _numbers(name: str) -> Iterator[tuple[str, int]]:
    """Each whole number in the name, with the rest of the name."""
    for match in _NUMBER.finditer(name):
        if match[0].isdecimal():
            yield f"{name[: match.start()]}\0{name[match.end() :]}", int(match[0])
