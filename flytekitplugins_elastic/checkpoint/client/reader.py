"""Reads the parts of one step out of the server's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...system.log import logger
from ..format import classes, layout
from ..format.builder import Builder, Path, path_text, tag_of
from ..format.messages import Borrow, CheckpointError, Key, Kind, Lent, Outline, Release, Resume
from ..format.tree import MAPPINGS
from .connection import Client
from .filler import Filler, only_keys
from .frozen import FrozenTensors
from .loan import Copy, GuardedViews, Loan
from .small_values import SmallValues, differences


class Reader:
    def __init__(self, client: Client, resume: Resume, frozen: Mapping[Kind, FrozenTensors] | None) -> None:
        """`frozen` is this worker's, for a step of its own job. It is None for another job's."""
        self._frozen, is_source = frozen, frozen is None
        self._client, self._step, self._folder, self._is_source = client, resume.step, resume.folder, is_source

    def read_state(self, into: Any) -> Any:
        if "shard" in self._step.kinds and into is None and not self._is_source:
            raise ValueError("This checkpoint has DTensors: use checkpoint.load(into=state), with the state as saved.")
        return self.read(Key(self._step, "state"), into, "state")

    def read_keys(self, into: dict[str, Any]) -> dict[str, Any]:
        self.fill(Key(self._step, "state"), into, "state", lambda node: only_keys(node, into))
        return into

    def read(self, key: Key, into: Any, name: str) -> Any:
        if into is None and not (key.kind == "state" and ("shard" in self._step.kinds or self._has_values)):
            return self._copy_of(key, name)
        is_partial = self._is_source and _names_keys(into)
        state, filler = self.fill(key, into, name, partial(wanted_keys, into) if is_partial else None)
        if into is not None and self._client.rank == 0:
            _warn_of_gaps(filler)
        for path, group_sizes in filler.bare_optimizers if self._client.is_in_job else ():
            _refuse_step_unless_restored(path, group_sizes)
        return state

    def fill(
        self, key: Key, into: Any, name: str, select: Callable[[Any], Any] | None, kind: type[Filler] = Filler
    ) -> tuple[Any, Filler]:
        values = self._own_values(into) if key.kind == "state" and self._has_values else None
        with self._copying(key, adopts=True) as (loan, copy), torch.no_grad():
            skeleton = values.put_into(loan.views.skeleton, GuardedViews(loan)) if values else loan.views.skeleton
            filler = kind(GuardedViews(loan, values.tensors if values else ()), self._is_source, copy)
            state = filler.fill(select(skeleton) if select else skeleton, into, (name,))
        if filler.dtensors:
            from .sharded import load_pieces

            load_pieces(filler.dtensors, self, self._client.rank, self._step.world_size)
        filler.finish()
        return state, filler

    def outline(self, rank: int) -> Any:
        return self._client.ask(Outline(Key(self._step, "shard", rank), self._folder), Any)

    @contextlib.contextmanager
    def pieces(self, rank: int, adopts: bool) -> Iterator[tuple[Any, Loan, Copy]]:
        with self._copying(Key(self._step, "shard", rank), adopts) as (loan, copy):
            yield Builder(loan.views).build(loan.views.skeleton, ("shard",)), loan, copy

    @contextlib.contextmanager
    def _copying(self, key: Key, adopts: bool) -> Iterator[tuple[Loan, Copy]]:
        """With `adopts`, the part's frozen file becomes this worker's, if the step is of its own job."""
        with self._borrowed(key) as loan:
            if adopts and self._frozen is not None:
                with _once_whole(frozen := self._frozen[key.kind], loan):
                    yield loan, partial(frozen.restore, file=loan.frozen)
            else:
                yield loan, lambda own, saved: own.copy_(saved)

    @property
    def _has_values(self) -> bool:
        """A step of this round has them even before the servers know whether they differ."""
        is_of_this_round = self._folder is None and self._step.version.round == self._client.round
        return "values" in self._step.kinds or (is_of_this_round and self._step.world_size > 1)

    def _own_values(self, into: Any) -> SmallValues:
        """At another world size no rank has any. What differed is then left out, unless it is asked for."""
        step, client = self._step, self._client
        if step.world_size == client.world_size:
            return self._values_of(client.rank)
        first, *_ = ranks = [self._values_of(rank) for rank in range(step.world_size)]
        wanted = ranks
        if _names_keys(into) and tag_of(first.skeleton) in MAPPINGS:
            wanted = [SmallValues(only_keys(own.skeleton, into), own.tensors) for own in ranks]
        if not (paths := differences(wanted)):
            return first.without(differences(ranks))
        fact = f"{_name(paths)} differed between the {step.world_size} ranks that saved step {step.version.step}"
        if client.is_in_job:
            raise CheckpointError(
                f"{fact}, so a job of {client.world_size} has no right value for it. Run with {step.world_size} ranks, "
                "or leave that key out of load(into=). To resume at any size, save a value that all ranks agree on, "
                "such as ElasticSampler's position, or put it in per_rank, which is None at another size."
            )
        logger.warning("%s: this is rank 0's", fact)
        return first

    def _values_of(self, rank: int) -> SmallValues:
        with self._borrowed(Key(self._step, "values", rank)) as loan:
            views = [*GuardedViews(loan)]
            copies = {id(view): view.clone() for view in views}  # Tied tensors have one view.
            return SmallValues(loan.views.skeleton, [copies[id(view)] for view in views])

    def _copy_of(self, key: Key, name: str) -> Any:
        with self._borrowed(key) as loan:
            return layout.read_copy(loan.fd, name, loan.frozen, lambda span: loan.await_spans([span]))

    @contextlib.contextmanager
    def _borrowed(self, key: Key) -> Iterator[Loan]:
        with self._client.conversation() as server:
            with contextlib.closing(Loan(server, server.ask(Borrow(key, self._folder), Lent))) as loan:
                yield loan
            server.ask(Release())


@contextlib.contextmanager
def _once_whole(frozen: FrozenTensors, loan: Loan) -> Iterator[None]:
    """A frozen file that the worker keeps goes into its next save, so it keeps none that has not wholly arrived."""
    try:
        yield
        if frozen.file is loan.frozen:
            loan.await_frozen()
    except BaseException:
        if frozen.file is loan.frozen:
            frozen.forget()
        raise


def wanted_keys(keys: Container[Any], node: Any) -> Any:
    if tag_of(node) not in MAPPINGS:
        return node
    if not (wanted := only_keys(node, keys))[1]:
        raise ValueError(f"The checkpoint has none of the keys that are asked for. Its own are {node[1][:10]}.")
    return wanted


def _names_keys(into: Any) -> bool:
    return isinstance(into, Mapping) and bool(into) and not classes.is_stateful(into)


def _refuse_step_unless_restored(path: Path, group_sizes: list[int]) -> None:
    """The program may yet call `load_state_dict` itself. If it does not, it would train on without the moments."""
    is_checked = False

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal is_checked
        if not is_checked and [len(group["params"]) for group in optimizer.param_groups] == group_sizes:
            is_checked = True  # torch is going through its hooks, so this one cannot be removed.
            if not optimizer.state:
                raise CheckpointError(
                    f"The optimizer has not been restored, since {path_text(path)} was only its state_dict(): put the "
                    "optimizer itself in the state, or call its load_state_dict after checkpoint.load."
                )

    register_optimizer_step_pre_hook(check)


def _warn_of_gaps(filler: Filler) -> None:
    if filler.homeless:
        logger.warning(
            "`into` had no tensor for %s, so nothing was restored in place there. If that is an optimizer's or a "
            "scheduler's state_dict(), put the object itself in the state",
            _name([*map(path_text, filler.homeless)]),
        )
    if filler.unfilled:
        names = _name([*map(path_text, filler.unfilled)])
        logger.warning("the checkpoint has nothing for %s of `into`, which is not restored", names)


def _name(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1} more" if paths[1:] else "")
