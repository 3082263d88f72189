"""Encrypts and signs what a job puts in a store that anyone may read and write."""

from __future__ import annotations

import hmac
import itertools
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_SENDER, _COUNT = 8, 4
"""The bytes of a nonce: a random name for the sender, and the number of its message."""
_NONCE = _SENDER + _COUNT


class ForeignMessageError(Exception):
    """No holder of the key has sealed this message for this topic, or it is a copy of an old one."""


class Cipher:
    """A message opens only under the topic that it was sealed for. Any thread may call it, but no forked child."""

    def __init__(self, key: str) -> None:
        self._key = key.encode(errors="surrogateescape")
        self._aead = AESGCM(hmac.digest(self._key, b"encryption", "sha256"))
        self._sender, self._counts = os.urandom(_SENDER), itertools.count()
        self._highest: dict[tuple[str, bytes], bytes] = {}
        self._last: dict[str, bytes] = {}

    def derive(self, purpose: str) -> str:
        """A token or a key that every holder of this key can make, and that tells nothing about it."""
        return hmac.digest(self._key, f"for {purpose}".encode(), "sha256").hex()

    def seal(self, topic: str, data: bytes) -> bytes:
        nonce = self._sender + next(self._counts).to_bytes(_COUNT, "big")
        return nonce + self._aead.encrypt(nonce, data, topic.encode())

    def open(self, topic: str, sealed: bytes) -> bytes:
        try:
            return self._aead.decrypt(sealed[:_NONCE], sealed[_NONCE:], topic.encode())
        except (InvalidTag, ValueError):
            raise ForeignMessageError from None

    def open_newest(self, topic: str, sealed: bytes) -> bytes:
        """Also refuses a message that a later one has replaced. The current one may be read again."""
        data, nonce = self.open(topic, sealed), sealed[:_NONCE]
        sender = topic, nonce[:_SENDER]
        if nonce <= self._highest.get(sender, b"") and nonce != self._last.get(topic):
            raise ForeignMessageError
        self._highest[sender] = self._last[topic] = nonce
        return data
