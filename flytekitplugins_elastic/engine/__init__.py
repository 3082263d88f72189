"""Runs one node of a job. It knows no Flyte."""

from .entry import run
from .spec import JoinSpec, Outcome, Sink, Spec, Work

__all__ = ["JoinSpec", "Outcome", "Sink", "Spec", "Work", "run"]
