"""A part that a worker has borrowed from its server, and whose bytes may still be on their way from a peer."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..format import layout
from ..format.channel import Channel, close_all
from ..format.messages import AwaitBytes, ByteSpan, Lent


class Loan:
    """Its header is always there. Any other byte is good only once it has been awaited."""

    def __init__(self, server: Channel, lent: Lent) -> None:
        self._server, self._missing = server, lent.missing
        self._fds, server.fds = server.fds, []
        self.fd = self._fds[0]
        self.frozen = layout.FrozenFile(lent.frozen, self._fds[1]) if lent.frozen else None
        self._spans: dict[int, ByteSpan] = {}
        """Of each view, by its address."""

    def close(self) -> None:
        close_all(self._fds)

    def read_views(self) -> tuple[Any, list[torch.Tensor]]:
        """Only their shapes and dtypes are good at once. `GuardedViews` and `await_views` are for their values."""
        skeleton, views = layout.read_views(self.fd, self.frozen, is_whole=not self._missing)
        if self._missing:
            self._spans = dict(zip((view.data_ptr() for view in views), layout.read_spans(self.fd), strict=True))
        return skeleton, views

    def await_views(self, views: Iterable[torch.Tensor]) -> None:
        """Each may also be a slice of a view, or a tensor from elsewhere."""
        if self._missing:
            found = ((self._spans.get(view.untyped_storage().data_ptr()), view) for view in views if view.numel())
            self.await_spans(_narrow(whole, view) for whole, view in found if whole)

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
    """Hands a view out only once its bytes are there."""

    def __init__(self, loan: Loan, views: list[torch.Tensor]) -> None:
        self._loan, self._views = loan, views

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: Any) -> Any:
        self._loan.await_views([view := self._views[index]])
        return view

    def shape_and_dtype(self, index: int) -> tuple[torch.Size, torch.dtype]:
        return self._views[index].shape, self._views[index].dtype


def _narrow(whole: ByteSpan, view: torch.Tensor) -> ByteSpan:
    elements = 1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
    return ByteSpan(whole.file, whole.offset + int(view.storage_offset()) * view.itemsize, elements * view.itemsize)
