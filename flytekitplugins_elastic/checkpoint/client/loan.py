"""A part that a worker has borrowed from its server, and whose bytes may still be on their way from a peer."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from ..format import layout
from ..format.channel import Channel, close_all
from ..format.messages import AwaitBytes, ByteSpan, Lent

Copy = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Fills a tensor of the program's from a view, and gives it back."""


class Loan:
    """Its header is always there. Any other byte is good only once it has been awaited."""

    def __init__(self, server: Channel, lent: Lent) -> None:
        self._server, self._missing = server, lent.missing
        self._fds, server.fds = server.fds, []
        self.fd = self._fds[0]
        self.frozen = layout.FrozenFile(lent.frozen, self._fds[1]) if lent.frozen else None

    def close(self) -> None:
        close_all(self._fds)

    @cached_property
    def views(self) -> layout.Views:
        """Only their shapes and dtypes are good at once. `GuardedViews` and `await_regions` are for their values."""
        return layout.Views(self.fd, self.frozen, is_whole=not self._missing)

    def await_view(self, index: int) -> torch.Tensor:
        if self._missing and self._lacks(span := self.views.span_at(index)):
            self.await_spans([span])
        view: torch.Tensor = self.views[index]
        return view

    def await_regions(self, regions: Iterable[torch.Tensor]) -> None:
        """Each is a slice of one of the views."""
        self.await_spans(self.views.span_of(region) for region in regions if region.numel())

    def await_frozen(self) -> None:
        self.await_spans(span for span in self._missing if span.file)

    def await_spans(self, spans: Iterable[ByteSpan]) -> None:
        if self._missing and (lacking := [span for span in spans if self._lacks(span)]):
            self._missing = self._server.ask(AwaitBytes(lacking), list[ByteSpan])

    def _lacks(self, span: ByteSpan) -> bool:
        file, offset, size = span
        before = bisect.bisect_left(self._missing, (file, offset + size))  # The gaps that begin before its end.
        gap = self._missing[before - 1] if before and size else None
        return gap is not None and gap.file == file and gap.offset + gap.size > offset


class GuardedViews(Sequence[torch.Tensor]):
    """Hands a loan's view out only once its bytes are there. `others` come after the views."""

    def __init__(self, loan: Loan, others: Sequence[torch.Tensor] = ()) -> None:
        self._loan, self._count, self._others = loan, len(loan.views), others

    def __len__(self) -> int:
        return self._count + len(self._others)

    def __getitem__(self, index: Any) -> Any:
        return self._loan.await_view(index) if index < self._count else self._others[index - self._count]

    def shape_and_dtype(self, index: int) -> tuple[torch.Size, torch.dtype]:
        tensor = self._loan.views[index] if index < self._count else self[index]
        return tensor.shape, tensor.dtype
