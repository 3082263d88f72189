"""Runs a user's program in a process of its own."""

import contextlib
import os
import subprocess
import sys
import textwrap
import uuid

import forks
import psutil
from servers import wait_for

HEADER = """
import os, signal, sys, time
from flytekit import task, workflow
from flytekitplugins_elastic import Elastic
"""


def write(path, source, header=HEADER):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + textwrap.dedent(source))
    return path


class Program:
    """Its descendants inherit a mark, by which they are found even after they have been orphaned."""

    def __init__(self, *command, env=None, cwd=None):
        self.mark = uuid.uuid4().hex
        self.process = forks.Popen(
            [sys.executable, *command] if str(command[0]).endswith(".py") else command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {}), forks.MARK: self.mark},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output = ""

    def read_until(self, text):
        for line in self.process.stdout:
            self.output += line
            if text in line:
                return line
        raise AssertionError(f"ended without printing {text!r}:\n{self.output}")

    def finish(self, status=0):
        self.output += self.process.stdout.read()
        assert self.process.wait() == status, self.output
        return self.output

    def survivors(self):
        return marked_processes(self.mark)

    def assert_nothing_is_left(self):
        wait_for(lambda: not self.survivors(), lambda: f"the end of {self.survivors()}", timeout=20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self.process.stdout.close()


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(forks.MARK) == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def is_standby(process):
    """The kernel is told to kill those first."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/oom_score_adj") as score:
        return int(score.read()) == 1000
    return False


def run(*command, status=0, **options):
    with Program(*command, **options) as program:
        output = program.finish(status)
        program.assert_nothing_is_left()
        return output
