"""The entry point of a warm process that starts with the script. It guesses what the script's task will need."""

from __future__ import annotations

import ast
import os
import socket
import sys
from pathlib import Path

from ..engine.agent import head_start
from ..engine.agent.environment import node_environment
from ..engine.agent.premises import Premises
from . import WORKER_LIBRARIES


def main() -> None:
    control, script = socket.socket(fileno=int(sys.argv[2])), Path(sys.argv[3])
    env = node_environment(1 if has_one_worker(script.read_bytes()) else 2, {})
    os.environ.update(env)
    head_start.serve(control, Premises.of("warm", WORKER_LIBRARIES, (), env))


def has_one_worker(source: bytes) -> bool:
    """Whether the script's text shows that each of its tasks runs one worker on this machine."""
    configs = (
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Elastic")
    )
    return all(not config.args and all(map(_leaves_one_worker, config.keywords)) for config in configs)


def _leaves_one_worker(option: ast.keyword) -> bool:
    if option.arg == "nnodes" and "PET_NNODES" in os.environ:
        return True  # The other nodes are elsewhere.
    if option.arg not in ("nnodes", "nproc_per_node", None):
        return True
    return isinstance(option.value, ast.Constant) and str(option.value.value).partition(":")[0] == "1"
