"""A forked worker that has turned out to differ from a new interpreter becomes one."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from .wire import Descriptors, Surroundings


def python_command(module: str, arguments: Sequence[str], path: Sequence[str]) -> list[str]:
    """Calls `main` of a module of this package. The arguments start at `sys.argv[2]`."""
    code = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__package__}.{module} import main; main()"
    return [sys.executable, "-u", "-c", code, json.dumps([str(entry) for entry in path]), *arguments]


def can_start_over() -> bool:
    """Not once other ranks depend on this one."""
    dist = sys.modules.get("torch.distributed")
    return threading.current_thread() is threading.main_thread() and not (dist and dist.is_initialized())


def start_over(surroundings: Surroundings, descriptors: Descriptors) -> NoReturn:
    """The process keeps its id and its descriptors, so its supervisor and the agent see no change."""
    for fd in descriptors.kept_by_the_worker:
        os.set_inheritable(fd, True)
    fds = [str(fd) for fd in descriptors._replace(stdin=0, stdout=1, stderr=2)]
    os.chdir(surroundings.cwd)
    os.execve(sys.executable, python_command("main", fds, surroundings.path), surroundings.env)
