"""Shows the report as a Deck."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from pathlib import Path

from flytekit import Deck
from flytekit.core.context_manager import FlyteContext

from ..checkpoint.format.location import BlobLocation
from ..report.reporter import EVENTS_FILE, Reporter, chosen_events_file
from . import internals
from .job_request import is_on_cluster
from .storage import Storage


class _LiveDeck(Deck):
    def __init__(self, html: Callable[[], str]) -> None:
        super().__init__("Elastic", auto_add_to_deck=False)
        self._render = html

    @property
    def html(self) -> str:
        return self._render()


class DeckReporter(Reporter):
    """At the end flytekit stores the Deck, unless a local run has failed. So a local run also gets a page."""

    def __init__(self, ctx: FlyteContext, with_deck: bool) -> None:
        self._ctx, params = ctx, ctx.user_space_params if with_deck else None
        events = chosen_events_file() or Path(ctx.file_access.get_random_local_directory(), EVENTS_FILE)
        if params and is_on_cluster(ctx):
            outputs = BlobLocation(Storage.of(ctx.file_access).filesystem, params.output_metadata_prefix)
            super().__init__(events, shared=outputs)
        else:
            super().__init__(events, events.with_suffix(".html") if params else None)
        if is_on_cluster(ctx):  # Its files go with the pod.
            self._details = None
        if params:
            params.decks.append(_LiveDeck(self.html))

    def show(self) -> None:
        super().show()
        if self._shared:
            contextvars.copy_context().run(self._publish_deck)

    def _publish_deck(self) -> None:
        assert self._ctx.execution_state is not None and self._ctx.user_space_params is not None
        params = self._ctx.user_space_params.with_enable_deck(True).build()
        state = self._ctx.execution_state.with_params(user_space_params=params)
        internals.begin_context_stack(self._ctx.with_execution_state(state).build())
        Deck.publish()
