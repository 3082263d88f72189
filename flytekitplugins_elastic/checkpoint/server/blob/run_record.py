"""Keeps an execution from resuming a run that was started with other inputs."""

from __future__ import annotations

import hmac
import secrets
import shlex
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from ....system.log import logger
from ...format.inputs import INPUTS_FILE, Input, RunInputs, StoredInputs
from ...format.manifest import FORMAT, version_in
from ...format.messages import CheckpointError
from .store import BlobStore

_MOST_SHOWN = 10


class RunRecord:
    """The record binds once the folder holds a step or a file. Until then, each start replaces it."""

    def __init__(self, blob: BlobStore, folder: str, inputs: RunInputs) -> None:
        self._blob, self._folder, self._inputs = blob, folder, inputs
        self._uri = f"{folder}/{INPUTS_FILE}"

    async def verify(self) -> None:
        """Changes nothing, so it comes before the claim: a refused job leaves the folder as it was."""
        if await self._holds_work():
            await self._read_and_compare()

    async def keep(self) -> None:
        """Under the claim. It compares again, since the job that had the claim may have stored a step meanwhile."""
        if not await self._holds_work():
            stored = self._decode(await self._blob.read(self._uri))
            if stored and stored.inputs == self._salted(stored.salt):
                return
        elif await self._read_and_compare():
            values, may_change = self._inputs.values, self._inputs.is_allowed_to_change
            if unknown := [name for name, value in values.items() if not (value.is_plain or may_change(name))]:
                notice = "going on with the run in %s, and cannot tell whether it began with the same data in %s"
                logger.warning(notice, self._folder, ", ".join(unknown))
            return
        salt = secrets.token_hex(16)
        await self._blob.write(self._uri, msgspec.json.encode(StoredInputs(FORMAT, salt, self._salted(salt))) + b"\n")

    async def _holds_work(self) -> bool:
        return any(version_in(name) or name == "files" for name in await self._blob.names(self._folder))

    async def _read_and_compare(self) -> bool:
        """Tells whether there is a record. Older releases wrote none."""
        if (data := await self._blob.read(self._uri)) is None:
            return False
        if (stored := self._decode(data)) is None:
            raise CheckpointError(
                f"{self._uri} is damaged, so there is no telling what this run was started with. If this execution "
                "is meant to resume it, delete that file."
            )
        before, now = stored.inputs, self._salted(stored.salt)
        names = {**now, **before} if self._inputs.has_arguments else now
        differing = [
            name
            for name in names
            if _digest(before.get(name)) != _digest(now.get(name)) and not self._inputs.is_allowed_to_change(name)
        ]
        if differing:
            raise CheckpointError(self._refusal(differing, before, now))
        return True

    def _salted(self, salt: str) -> dict[str, Input]:
        """So that the digest of a text cannot be looked up, or matched with another run's."""
        return {
            name: replace(value, digest=hmac.new(salt.encode(), value.digest.encode(), "sha256").hexdigest())
            for name, value in self._inputs.values.items()
        }

    @staticmethod
    def _decode(data: bytes | None) -> StoredInputs | None:
        try:
            return msgspec.json.decode(data or b"", type=StoredInputs)
        except msgspec.DecodeError:
            return None

    def _refusal(self, names: list[str], before: Mapping[str, Input], now: Mapping[str, Input]) -> str:
        changes = [_describe(name, before.get(name), now.get(name)) for name in names[:_MOST_SHOWN]]
        changes += [f"{len(names) - _MOST_SHOWN} more differ"] if len(names) > _MOST_SHOWN else []
        allowed = list(dict.fromkeys(name.lstrip("-") for name in (*self._inputs.may_change, *names)))
        path, allow = "checkpoint_path", f"Elastic(may_change={msgspec.json.encode(allowed).decode()})"
        if self._inputs.is_command_line:
            path, allow = "--checkpoint-path", shlex.quote(f"--may-change={','.join(allowed)}")
        return (
            f"The run in {self._folder} was started with other values: {'; '.join(changes)}. "
            f"To start a new run, give it another {path}. To start it from this run's weights, also call "
            f"checkpoint.load(source={self._folder!r}). To go on with this run under the new values, use {allow}."
        )


def _digest(value: Input | None) -> str | None:
    return value.digest if value else None


def _describe(name: str, before: Input | None, now: Input | None) -> str:
    old, new = ("not given" if value is None else value.shown for value in (before, now))
    if old and new:
        return f"{name} was {old} and is now {new}"
    return f"{name} was {old}" if old else f"{name} is now {new}" if new else f"{name} has changed"
