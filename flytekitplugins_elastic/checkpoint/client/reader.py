"""Reads the parts of one step out of the server's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ...log import logger
from ..format import classes, layout
from ..format.builder import Builder, Path, path_text, tag_of
from ..format.messages import Borrow, Key, Outline, Preview, Release, Resume
from ..format.tree import MAPPINGS
from .connection import Client
from .filler import Filler, only_keys


class Reader:
    def __init__(self, client: Client, resume: Resume, is_source: bool = False) -> None:
        self._client, self._step, self._folder, self._is_source = client, resume.step, resume.folder, is_source

    def read_state(self, into: Any) -> Any:
        if "shard" in self._step.kinds and into is None and not self._is_source:
            raise ValueError("This checkpoint has DTensors: use checkpoint.load(into=state), with the state as saved.")
        return self.read(Key(self._step, "state"), into, "state")

    def read_keys(self, into: dict[str, Any]) -> dict[str, Any]:
        self.fill(Key(self._step, "state"), into, "state", lambda node: only_keys(node, into))
        return into

    def read(self, key: Key, into: Any, name: str) -> Any:
        if into is None and not (key.kind == "state" and "shard" in self._step.kinds):
            return self._copy_of(key, name)
        is_partial = self._is_source and isinstance(into, Mapping) and into and not classes.is_stateful(into)
        state, filler = self.fill(key, into, name, partial(wanted_keys, into) if is_partial else None)
        if into is not None and self._client.rank == 0:
            _warn_of_gaps(filler)
        return state

    def fill(
        self, key: Key, into: Any, name: str, select: Callable[[Any], Any] | None, kind: type[Filler] = Filler
    ) -> tuple[Any, Filler]:
        with self._borrowed(key) as fd, torch.no_grad():
            skeleton, views = layout.read_views(fd)
            filler = kind(views, self._is_source)
            state = filler.fill(select(skeleton) if select else skeleton, into, (name,))
        if filler.dtensors:
            from .sharded import load_pieces

            load_pieces(filler.dtensors, self, self._client.rank, self._step.world_size)
        filler.finish()
        return state, filler

    def outline(self, rank: int) -> Any:
        return self._client.ask(Outline(Key(self._step, "shard", rank), self._folder), Any)

    @contextlib.contextmanager
    def pieces(self, rank: int) -> Iterator[Any]:
        with self._borrowed(Key(self._step, "shard", rank)) as fd:
            skeleton, views = layout.read_views(fd)
            yield Builder(views).build(skeleton, ("shard",))

    def _copy_of(self, key: Key, name: str) -> Any:
        header = None if self._folder else self._client.ask(Preview(key), str | None)
        expected = layout.Copy(header) if header else None
        with self._borrowed(key) as fd:
            return layout.read_copy(fd, expected, name)

    @contextlib.contextmanager
    def _borrowed(self, key: Key) -> Iterator[int]:
        with self._client.conversation() as server:
            server.ask(Borrow(key, self._folder))
            yield server.fds[0]
            server.ask(Release())


def wanted_keys(keys: Container[Any], node: Any) -> Any:
    if tag_of(node) not in MAPPINGS:
        return node
    if not (wanted := only_keys(node, keys))[1]:
        raise ValueError(f"The checkpoint has none of the keys that are asked for. Its own are {node[1][:10]}.")
    return wanted


def _warn_of_gaps(filler: Filler) -> None:
    if filler.homeless:
        logger.warning(
            "`into` had no tensor for %s, so nothing was restored in place there. If that is an optimizer's or a "
            "scheduler's state_dict(), put the object itself in the state",
            _name(filler.homeless),
        )
    if filler.unfilled:
        logger.warning("the checkpoint has nothing for %s of `into`, which is not restored", _name(filler.unfilled))


def _name(paths: list[Path]) -> str:
    return path_text(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
