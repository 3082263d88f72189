"""Runs an existing script, module or executable as a worker, as torchrun would."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import runpy
import shutil
import signal
import sys
from dataclasses import dataclass, replace
from typing import Literal

from .failures import SetupError
from .user_modules import own_packages


@dataclass(frozen=True)
class Program:
    form: Literal["script", "module", "executable"]
    target: str
    search_path: tuple[str, ...] = ()
    cwd: str | None = None
    first_arguments: tuple[str, ...] = ()

    def confirmed(self) -> Program:
        """On the node that runs it, and before any worker starts."""
        missing = "does not exist on this node: check its path, or put it in the image or the project"
        if self.cwd and not os.path.isdir(self.cwd):
            raise SetupError(f"cwd={self.cwd!r} {missing}.")
        if self.form == "executable":
            if path := shutil.which(self.target):
                return replace(self, target=os.path.abspath(path))
            raise SetupError(f"executable={self.target!r} is not on PATH, or may not be executed.")
        if self.form == "script":
            if not os.path.exists(self.target):
                raise SetupError(f"script={self.target!r} {missing}.")
            return self
        search_path = self.cwd or os.getcwd(), *self.search_path
        if not _is_importable(self.target, [*search_path, *sys.path]):
            raise SetupError(f"module={self.target!r} cannot be found: install it, or put it beside the task's file.")
        return replace(self, search_path=search_path)

    def run_with_macros(self, arguments: list[str]) -> None:
        self.run([word.replace("${local_rank}", os.environ["LOCAL_RANK"]) for word in arguments])

    def run(self, arguments: list[str]) -> None:
        sys.argv = [self.target, *self.first_arguments, *arguments]
        if self.cwd:
            os.chdir(self.cwd)
        if self.form == "executable":
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that.
                signal.signal(number, signal.SIG_DFL)
            os.execv(self.target, sys.argv)
        sys.path[:0] = self.search_path
        if self.form == "script":
            runpy.run_path(self.target, run_name="__main__")
        else:
            own_packages.add(self.target.partition(".")[0])
            runpy.run_module(self.target, run_name="__main__", alter_sys=True)


def _is_importable(name: str, path: list[str]) -> bool:
    """Without importing its package here."""
    first, *rest = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(first, path) or importlib.util.find_spec(first)
    for part in rest:
        spec = spec and importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None
