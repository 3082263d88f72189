"""The work that a worker is given for a function task, and what rank 0 sends back."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.context_manager import FlyteContext, OutputMetadata
from flytekit.deck.deck import Deck, TimeLineDeck
from flytekit.exceptions.user import FlyteRecoverableException

from ..engine.agent.environment import MAX_NODES
from ..engine.checkpoint_path import Run
from ..engine.worker.failures import Recoverable
from ..engine.worker.node_record import NodeRecord
from .agent_files import export_agent_files
from .context import WorkerContext
from .node_paths import Roots
from .output_directories import OutputDirectories, announce


@dataclass(frozen=True)
class Returned:
    value: Any = None
    decks: list[tuple[str, str]] = field(default_factory=list)
    metadata: list[tuple[Any, OutputMetadata]] = field(default_factory=list)
    """flytekit keys this by `id()`, so each entry travels with its object."""
    ignore_outputs: bool = False

    def deliver(self, ctx: FlyteContext) -> Any:
        if self.ignore_outputs:
            raise IgnoreOutputs
        for name, html in self.decks:
            Deck(name, html)
        for output, metadata in self.metadata:
            if ctx.output_metadata_tracker:
                ctx.output_metadata_tracker.add(output, metadata)
        return self.value


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    inputs: dict[str, Any]
    context: WorkerContext
    run: Run | None = None
    file_outputs: tuple[bool, ...] = ()
    directories: OutputDirectories | None = None
    output_types: tuple[Any, ...] = ()
    """Given only if the function may return a directory."""

    def __call__(self) -> Returned:
        env, roots = dict(os.environ), Roots.here(self.context.working_directory)  # The function may change both.
        if self.directories and env[MAX_NODES] != "1":
            NodeRecord.note_round(self.directories.record)
        returned = self._call(env["RANK"] == "0")
        if self.output_types and env["RANK"] == "0" and env[MAX_NODES] != "1":
            announce(returned.value, self.output_types, roots, env)
        return returned

    def _call(self, is_rank_zero: bool) -> Returned:
        with self.context.enter() as ctx:
            try:
                value = self.function(**self.inputs)
            except IgnoreOutputs:
                return Returned(ignore_outputs=True)
            except FlyteRecoverableException as error:
                raise Recoverable(error) from None
            if self.file_outputs and is_rank_zero:
                value = export_agent_files(value, self.file_outputs, ctx)
            return _package(value, ctx)


def _package(value: Any, ctx: FlyteContext) -> Returned:
    assert ctx.user_space_params is not None and ctx.output_metadata_tracker is not None
    decks = [(deck.name, deck.html) for deck in ctx.user_space_params.decks if not isinstance(deck, TimeLineDeck)]
    outputs = value if isinstance(value, tuple) else (value,)
    metadata = [(output, found) for output in outputs if (found := ctx.output_metadata_tracker.get(output))]
    return Returned(value, decks, metadata)
