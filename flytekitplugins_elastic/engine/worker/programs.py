"""Runs an existing script, module or executable as a worker, as torchrun would."""

from __future__ import annotations

import os
import runpy
import signal
import sys
from dataclasses import dataclass
from typing import Literal

from .user_modules import own_packages


@dataclass(frozen=True)
class Program:
    form: Literal["script", "module", "executable"]
    target: str
    search_path: tuple[str, ...] = ()
    cwd: str | None = None

    def run(self, arguments: list[str]) -> None:
        sys.argv = [self.target, *arguments]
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
