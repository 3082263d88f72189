"""Each pod has its own working directory, so a path that nodes have to agree on is named relative to that."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ..engine.spec import OWN_FOLDER

Place = tuple[int, str]
"""One of the roots, and a path in it."""


def own_working_directory(shared: str) -> str:
    """Simulated nodes are all given the caller's."""
    if OWN_FOLDER not in os.environ:
        return shared
    os.makedirs(own := os.path.join(os.environ[OWN_FOLDER], "user_space"), exist_ok=True)
    return own


@dataclass(frozen=True)
class Roots:
    folders: tuple[str, str, str]

    @classmethod
    def here(cls, working_directory: str) -> Roots:
        return cls((os.path.abspath(own_working_directory(working_directory)), os.getcwd(), os.sep))

    def place_of(self, path: str) -> Place:
        whole = Path(os.path.abspath(path))
        return next(
            (i, str(whole.relative_to(root))) for i, root in enumerate(self.folders) if whole.is_relative_to(root)
        )

    def path_of(self, place: Place) -> str:
        return str(Path(self.folders[place[0]], place[1]))
