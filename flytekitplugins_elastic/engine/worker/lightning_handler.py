"""Recognises Lightning's SIGTERM handler, whose private names are used only here."""

from __future__ import annotations

import signal
from typing import Any

_PACKAGE = __name__.partition(".")[0]


def is_alone_under_resumable() -> bool:
    """That handler only asks the trainer to stop, through a collective. `resumable` has saved the steps already."""
    handlers = getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", ())
    connectors: list[Any] = [getattr(handler, "__self__", None) for handler in handlers]
    if not connectors or any(type(connector).__name__ != "_SignalConnector" for connector in connectors):
        return False
    classes = (kind for callback in connectors[0].trainer.callbacks for kind in type(callback).__mro__)
    return any(kind.__module__.partition(".")[0] == _PACKAGE for kind in classes)
