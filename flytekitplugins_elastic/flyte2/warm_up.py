"""Imported by the warm process, which must have no thread when it forks."""

from . import internals

internals.stop_background_loop()
