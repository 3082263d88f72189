"""A worker's side of `save` and `load`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from ...progress import heartbeat
from ..format import layout
from ..format.messages import (
    SMALL_PART,
    Borrow,
    Commit,
    FindResume,
    Key,
    Kind,
    Outline,
    Preview,
    Release,
    Reserve,
    Reserved,
    Resume,
    Step,
    Version,
)
from ..format.tree import Flat, Sharded
from .connection import Client, current_client


class Session:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._saved: Step | None = None
        self._layouts: dict[Kind, layout.Layout] = {}
        self._targets: dict[int, layout.Target] = {}
        self._scratch: dict[Kind, layout.Scratch] = {}

    def save(self, state: Any, step: int, per_rank: Any) -> None:
        client, version = self.client, self._version_of(step)
        parts: dict[Kind, Flat] = {"state": Flat(state)}
        if per_rank is not None:
            parts["rank"] = Flat(per_rank, "per_rank")
            if parts["rank"].dtensors:
                raise TypeError("per_rank holds a DTensor: put that in the state, which can be resharded.")
        if parts["state"].dtensors:
            from .sharded import local_pieces

            parts["shard"] = Flat(local_pieces(parts["state"].dtensors))
        saved = Step(version, client.world_size, tuple(parts))
        if client.local_rank:
            del parts["state"]  # The node needs it once.
        small_parts: dict[Kind, bytes] = {}
        with client.conversation() as server:
            for kind, flat in parts.items():
                packed = layout.Packed(flat, self._layouts.get(kind))
                self._layouts[kind] = packed.layout
                if packed.size <= SMALL_PART:
                    small_parts[kind] = self._as_bytes(kind, packed)
                else:
                    reserved = server.ask(Reserve(saved.key(kind, client.rank), packed.size), Reserved)
                    self._target(reserved, server.fds[0], packed.size).write(packed)
            server.send(Commit(saved, client.rank, small_parts))
            if saved.has_ranked_parts:
                server.await_answer()
        self._saved = saved
        heartbeat()

    def load(self, into: Any) -> Any:
        resume = self._find_resume()
        if resume is None:
            return None
        is_sharded = "shard" in resume.step.kinds
        if is_sharded and into is None:
            raise ValueError("This checkpoint has DTensors: use checkpoint.load(into=state), with the state as saved.")
        key = Key(resume.step, "state")
        if into is None:
            return self._copy_of(key)
        dtensors: dict[int, torch.Tensor] = {}
        with self._borrowed(key) as fd, torch.no_grad():
            state = _merge(layout.read_views(fd), into, "state", dtensors)
        if dtensors:
            from .sharded import load_pieces

            load_pieces(dtensors, _Shards(self, resume.step), self.client.rank, resume.step.world_size)
        return state

    def load_per_rank(self) -> Any:
        resume = self._find_resume()
        if resume is None or not resume.has_per_rank or "rank" not in resume.step.kinds:
            return None
        return self._copy_of(Key(resume.step, "rank", self.client.rank))

    def _copy_of(self, key: Key) -> Any:
        with self.client.conversation() as server:
            header = server.ask(Preview(key), str | None)
        expected = layout.Copy(header) if header else None
        with self._borrowed(key) as fd:
            return layout.read_copy(fd, expected)

    def _version_of(self, step: int) -> Version:
        if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= step < 2**63:
            raise ValueError(f"step={step!r} is not valid: use a whole number, 0 or more.")
        step, last = operator.index(step), self._saved.version if self._saved else None
        if last and step < last.step:
            raise ValueError(
                f"step={step} comes after step={last.step}, but load() gives the highest: count steps across epochs. "
                "Between unit tests, call checkpoint.reset()."
            )
        return Version(step, self.client.round, last.repeat + 1 if last and last.step == step else 0)

    def _as_bytes(self, kind: Kind, packed: layout.Packed) -> bytes:
        # Taken out while in use, since a signal handler may save in the middle of a save.
        scratch = self._scratch.pop(kind, None) or layout.Scratch(SMALL_PART)
        contents = scratch.to_bytes(packed)
        self._scratch[kind] = scratch
        return contents

    def _target(self, reserved: Reserved, fd: int, size: int) -> layout.Target:
        self._targets = {buffer: target for buffer, target in self._targets.items() if buffer in reserved.living}
        if reserved.buffer not in self._targets or self._targets[reserved.buffer].capacity < size:
            self._targets[reserved.buffer] = layout.Target(fd)
        return self._targets[reserved.buffer]

    def _find_resume(self) -> Resume | None:
        with self.client.conversation() as server:
            resume: Resume | None = server.ask(FindResume(self._saved), Resume | None)
        return resume

    @contextlib.contextmanager
    def _borrowed(self, key: Key) -> Iterator[int]:
        with self.client.conversation() as server:
            server.ask(Borrow(key))
            yield server.fds[0]
            server.ask(Release())


class _Shards:
    def __init__(self, session: Session, step: Step) -> None:
        self._session, self._step = session, step

    def outline(self, rank: int) -> Any:
        with self._session.client.conversation() as server:
            return server.ask(Outline(Key(self._step, "shard", rank)), Any)

    @contextlib.contextmanager
    def pieces(self, rank: int) -> Iterator[Any]:
        with self._session._borrowed(Key(self._step, "shard", rank)) as fd:
            yield layout.read_views(fd)


def _merge(saved: Any, own: Any, path: str, dtensors: dict[int, torch.Tensor]) -> Any:
    """Fills `own` in place where it can. `saved` is a view of the server's memory, so nothing of it is kept."""
    if isinstance(saved, Sharded | torch.Tensor) and isinstance(own, torch.Tensor):
        if saved.shape != own.shape:
            raise ValueError(f"{path} was saved with shape {tuple(saved.shape)}, and `into` has {tuple(own.shape)}.")
        if isinstance(saved, Sharded):
            dtensors[saved.index] = own
            return own
        return own.copy_(saved)
    if isinstance(saved, Sharded):
        raise ValueError(
            f"{path} was saved as a DTensor, and `into` has no tensor there. A new optimizer has no state yet: "
            "use torch.distributed.checkpoint.state_dict.get_state_dict, which makes it."
        )
    if isinstance(saved, dict):
        merged = own if isinstance(own, MutableMapping) else saved
        others = own if isinstance(own, MutableMapping) else {}
        for key, value in list(saved.items()):
            merged[key] = _merge(value, others.get(key), f"{path}[{key!r}]", dtensors)
        return merged
    if type(saved) in (list, tuple):
        twins = own if isinstance(own, list | tuple) and len(own) == len(saved) else [None] * len(saved)
        items = [_merge(value, twins[i], f"{path}[{i}]", dtensors) for i, value in enumerate(saved)]
        if isinstance(own, list):
            own[:] = items
            return own
        return type(saved)(items)
    if isinstance(saved, torch.Tensor):
        return saved.clone()
    return saved.copy() if isinstance(saved, np.ndarray | np.void) else saved


_session: Session | None = None


def current_session() -> Session:
    global _session
    client = current_client()
    if _session is None or _session.client is not client:
        _session = Session(client)
    return _session
