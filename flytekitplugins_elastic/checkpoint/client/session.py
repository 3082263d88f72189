"""A worker's side of the public functions."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from typing import Any

import msgspec
import xxhash

from ...progress import note_save
from ..format import cow, layout
from ..format import messages as m
from ..format.messages import CheckpointError, Fingerprint, Key, Kind, Resume, Step, Version
from ..format.tree import Flat
from .connection import Client, current_client, give_standalone_server_a_folder
from .fingerprint import fingerprint, is_compared
from .reader import Reader
from .runs import LastSteps
from .small_values import DDPBuffers, SmallValues, shared_tensors
from .writer import Writer


class Session:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._saved: Step | None = None
        self._chosen: Resume | None = None
        """What `load` was last told to read, until the next save."""
        self._saves = self._searches = 0
        self._may_go_back = self._values_differ = False
        self._ddp_buffers = DDPBuffers()
        self._compares = client.world_size > 1
        self._writer = Writer(client)
        self.last_steps = LastSteps(client)
        self._run: str | None = None
        """The one that has saved or loaded last."""
        self.has_loaded = False
        """Whether the program has asked for a state of its own."""

    @property
    def seconds_waited(self) -> float:
        """For copies in the background, in all."""
        return self._writer.background.seconds_waited

    def save(
        self,
        state: Any,
        step: int,
        per_rank: Any = None,
        uncompared: Sequence[str] = (),
        background: bool = False,
        run: str = "",
        is_last: bool = False,
    ) -> None:
        """`uncompared` names keys of the state, such as logs and timers, of which any rank's will do."""
        self._writer.background.finish()
        if is_last:  # No later save would find a write that has got past a mark.
            cow.void_marks()
        client, step, flat = self.client, _whole(step), Flat(state)
        version = self._version_of(step, is_switch=self._make_way_for(run))
        parts: dict[Kind, layout.Value] = {"state": flat}
        if per_rank is not None:
            parts["rank"] = own = Flat(per_rank, "per_rank")
            if own.dtensors:
                raise TypeError("per_rank holds a DTensor: put that in the state, which can be resharded.")
        if flat.dtensors:
            from .sharded import local_pieces

            parts["shard"] = Flat(local_pieces(flat.dtensors))
        saved = Step(version, client.world_size, tuple(parts), run)
        self._saves += 1
        if client.world_size > 1:
            shared = shared_tensors(flat, self._ddp_buffers)
            parts["values"] = SmallValues.of(flat, shared, uncompared)
            if self._compares and is_compared(self._saves):
                self._compare(saved, fingerprint(flat, shared, self._ddp_buffers.addresses(flat), uncompared))
        if client.local_rank:
            del parts["state"]  # The node needs it once.
        self._writer.write(saved, parts, saved.has_ranked_parts or self._values_differ, background)
        self._saved, self._chosen, self._may_go_back, self._run = saved, None, False, run
        note_save(version.step)

    def load(self, into: Any = None, source: Any = None, step: int | None = None) -> Any:
        resume, is_chosen = self._find(source, step), source is not None or step is not None
        state = resume and Reader(self.client, resume, self._writer.frozen if source is None else None).read_state(into)
        self._chosen = resume if is_chosen else None
        self._may_go_back |= is_chosen
        self.has_loaded |= source is None
        return state

    def load_keys(self, into: dict[str, Any], run: str = "") -> dict[str, Any] | None:
        """As `load`, without the cost of the keys that `into` lacks. Those that were not saved stay as they are."""
        resume = self._find(None, None, run)
        return Reader(self.client, resume, self._writer.frozen).read_keys(into) if resume else None

    def load_per_rank(self, into: Any = None, source: Any = None, step: int | None = None, run: str = "") -> Any:
        is_newest = source is None and step is None
        resume = self._chosen if self._chosen and is_newest and not run else self._find(source, step, run)
        if resume is None or not resume.has_per_rank or "rank" not in resume.step.kinds:
            return None
        return Reader(self.client, resume, self._writer.frozen).read(
            Key(resume.step, "rank", self.client.rank), into, "per_rank"
        )

    def steps(self, source: Any = None) -> list[int]:
        steps: list[int] = self.client.ask(m.ListSteps(self._settle(), uri_of(source)), list[int])
        return steps

    def persist(self, name: str | None = None) -> str:
        if name is not None and not (isinstance(name, str) and name.isprintable() and name):
            raise ValueError(f'name={name!r} is not valid: use a text, such as "best".')
        if (saved := self._settle()) and saved.run == self._run:
            if [kind for kind, frozen in self._writer.frozen.items() if frozen.is_stale()]:
                raise CheckpointError(
                    f"Step {saved.version.step} may hold old values of a tensor that was written without torch's "
                    "knowledge, as by native code that keeps a pointer: save again, and then persist."
                )
            resume: Resume | None = Resume(saved)
        else:  # After a restart, the newest step may be that of a run that comes later in the program.
            resume = self.last_steps.newest(saved) if self._run is None else self.last_steps.of(self._run, saved)
        if resume is None:
            raise CheckpointError("There is no step to persist: call checkpoint.save first.")
        give_standalone_server_a_folder()
        uri: str = self.client.ask(m.Persist(resume.step, name), str)
        return uri

    def versions_of_runs(self) -> dict[str, Version]:
        """Of the last step of each."""
        return {run: resume.step.version for run, resume in self.last_steps.of_all(self._settle()).items()}

    def adopt(self, run: str, key: str) -> None:
        """Gives `run` the newest step, if that has no run's name and its state has `key`."""
        newest = self.last_steps.newest(self._settle())
        if newest and not newest.step.run and (self.load_keys({key: None}) or {}).get(key):
            self.last_steps.adopt(newest.step, run)

    def _find(self, source: Any, step: int | None, run: str = "") -> Resume | None:
        saved = self._settle()
        if source is None and step is None:
            self._run = run
            return self.last_steps.of(run, saved)
        self._searches += 1
        request = m.FindStep(saved, uri_of(source), None if step is None else _whole(step), self._searches)
        resume: Resume | None = self.client.ask(request, Resume | None)
        return resume

    def _make_way_for(self, run: str) -> bool:
        """Tells whether another run has saved last."""
        if self._saved and self.last_steps.run_of(self._saved) == run:
            return False
        newest = self.last_steps.newest(self._settle())
        if newest is None or self.last_steps.run_of(newest.step) == run:
            return False
        self.last_steps.set_aside(newest.step)
        self._writer.frozen.clear()
        return True

    def _version_of(self, step: int, is_switch: bool) -> Version:
        last = self._saved.version if self._saved else None
        if last is None:
            return Version(self.client.round, 0, step)
        if is_switch:
            return Version(last.round, last.rewinds + 1, step)
        if step < last.step and not self._may_go_back:
            raise ValueError(
                f"step={step} comes after step={last.step}, but steps must not go down: count them across epochs, "
                "or go back with load(step=). Between unit tests, call checkpoint.reset()."
            )
        return Version(last.round, last.rewinds + (step < last.step), step, last.repeat + 1 if step == last.step else 0)

    def _compare(self, saved: Step, own: Fingerprint) -> None:
        rank = self.client.rank
        digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode([own, saved.kinds]))
        verdict = self.client.ask(m.Compare(saved, rank, self._saves, digest, None if rank else own), m.Verdict)
        if verdict.kind == "differs":
            verdict = self.client.ask(m.Compare(saved, rank, self._saves, digest, own), m.Verdict)
        if verdict.kind == "refused":
            raise ValueError(verdict.why)
        self._compares = verdict.kind != "rank 0 does not save"
        self._values_differ |= verdict.values_differ

    def _settle(self) -> Step | None:
        """The last save, once it is complete."""
        self._writer.background.finish()
        if self._saved and self._writer.background.is_lost:
            raise CheckpointError(
                f"Step {self._saved.version.step} has not been saved, since the program changed a tensor while it was "
                "being copied: save again, without background=True."
            )
        return self._saved


def uri_of(source: Any) -> str | None:
    """A FlyteDirectory is read where it is, and not through this machine's disk."""
    if source is None:
        return None
    uri = getattr(source, "remote_source", None) or os.fspath(source)
    if not isinstance(uri, str) or not uri:
        raise ValueError(f"source={source!r} is not valid: use a checkpoint's URI or folder.")
    return uri.rstrip("/") if "://" in uri else os.path.abspath(os.path.expanduser(uri))


def _whole(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= step < 2**63:
        raise ValueError(f"step={step!r} is not valid: use a whole number, 0 or more.")
    return operator.index(step)


_session: Session | None = None


def current_session() -> Session:
    global _session
    client = current_client()
    if _session is None or _session.client is not client:
        _session = Session(client)
    return _session
