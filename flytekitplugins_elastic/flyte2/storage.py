"""Flyte 2's blob stores, with their addresses and keys, in the form that the engine needs."""

from __future__ import annotations

from typing import Any

import flyte.storage

from ..checkpoint.format.obstore_adapter import adapted


def filesystem(uri: str) -> Any:
    return adapted(flyte.storage.get_underlying_filesystem(path=uri))
