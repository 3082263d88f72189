"""The engine's one entry point."""

from __future__ import annotations

from .agent.warm_process import start_method_for
from .spec import Outcome, Sink, Spec, Work


def run(spec: Spec, work: Work, sink: Sink) -> Outcome:
    """Returns when the job has ended, or this node has left it. Only the warm process stays, for the next call.

    If the agent itself fails, the node leaves the job and the error is raised.
    """
    start_method = start_method_for(spec.start_method, spec.libraries, spec.preload, spec.env)
    from .agent.runner import run_node  # Only now, so that torch loads here and in the warm process at the same time.

    return run_node(spec, work.dump, work.locate, sink, start_method)
