"""Digests of each rank's small values, by which servers learn that those differ without making a save wait.

Until then a step is complete without them, and so needs no copy. From then on it has the kind "values".
"""

from __future__ import annotations

import os
from collections.abc import Iterable

import xxhash

from ...format.messages import Step, Version
from .pool import BufferPool

Digest = tuple[Version, int]


def digest_of(step: Step, contents: bytes) -> Digest:
    return step.version, xxhash.xxh3_64_intdigest(contents)


def digests_in(pool: BufferPool) -> set[Digest]:
    """Of the steps whose values are not yet known to differ."""
    keys = (key for key in pool.parts() if key.kind == "values" and "values" not in key.step.kinds)
    return {digest_of(key.step, os.pread(part.fd, part.size, 0)) for key in keys if (part := pool.find(key))}


def differing(digests: Iterable[Digest]) -> set[Version]:
    first: dict[Version, int] = {}
    return {version for version, digest in digests if first.setdefault(version, digest) != digest}
