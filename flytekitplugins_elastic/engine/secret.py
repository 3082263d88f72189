"""Where a job's secret comes from. It never travels through one of the job's own ports."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..checkpoint.format.location import BlobLocation, write_whole

SECRET = "FLYTE_ELASTIC_SECRET"
STORE_KEY = "FLYTE_ELASTIC_STORE_KEY"
"""The variable that gives workers a key, made from the secret, for what we put in their store."""
SHORTEST = 16
"""Whoever reads a store can try guesses at leisure."""


def new_secret() -> str:
    return secrets.token_hex(16)


def given_secret(env: Mapping[str, str]) -> str:
    """Empty if there is none."""
    secret = env.get(SECRET, "").strip()  # A Kubernetes Secret that was made from a file ends with a newline.
    if 0 < len(secret) < SHORTEST:
        raise ValueError(f"{SECRET} has under {SHORTEST} characters: make one with `openssl rand -hex 16`.")
    return secret


def command_digest(words: Sequence[str]) -> str:
    """The same on each node of one job, though many scripts are told their node's rank."""
    line = re.sub(r"(\0--(node|machine)[-_]rank)[=\0]\d+", r"\1", "\0".join(words))
    return hashlib.sha256(os.fsencode(line)).hexdigest()


@dataclass(frozen=True)
class SecretFile:
    """In a folder that the job's nodes share. Its methods block."""

    location: BlobLocation

    @property
    def path(self) -> str:
        return f"{self.location.folder}/secret"

    def read(self) -> str | None:
        try:
            secret: str = self.location.filesystem(self.path).cat_file(self.path).decode().strip()
        except FileNotFoundError:
            return None
        if len(secret) < SHORTEST:
            raise ValueError("the file is damaged, so delete it")
        return secret

    def read_or_make(self, exclusive: bool) -> str | None:
        """Not every store has an exclusive write. Without one, the caller must be the only node that may make it."""
        if secret := self.read():
            return secret
        if "://" not in (folder := self.location.folder.removeprefix("file://")):
            os.makedirs(folder, mode=0o700, exist_ok=True)  # Other users may have the same disk.
        try:
            write_whole(self.location.filesystem(self.path), self.path, new_secret().encode(), exclusive)
        except Exception:
            if not self.read():  # Stores differ in how they say that another node was first.
                raise
        return self.read()

    def explain(self, error: Exception | None = None) -> str:
        if error is None:
            return f"the job's secret is not in {self.path} yet: the job's first node writes it there"
        return f"cannot get the job's secret from {self.path}: {' '.join(str(error).split()) or type(error).__name__}"
