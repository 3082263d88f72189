"""Starts Python programs as forks of `fork_server`, which has spent the seconds that torch takes to import.

A fork is the caller's own child, with the command line, variables, folder, limits and descriptors that a new
interpreter would have. It imports flytekit, the plugin and the user's code itself. Whatever could tell the difference
starts cold: the server declines where its imports would have gone another way, and a test can ask with the mark `cold`.
"""

import contextlib
import ctypes
import inspect
import json
import logging
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import container

COLD = "PYTHON_TEST_COLD"
"""A warm process is not used again once a PYTHON* variable differs, so a cold test gets a new one."""
MARK, NO_MARK = "TEST_MARK", 32 * "0"
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_LIMITS = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
_libc = ctypes.CDLL(None)
_ColdPopen = subprocess.Popen


class Server:
    """It must be a descendant of this process, which can then adopt its forks."""

    def __init__(self, connect):
        self._connect, self._socket, self._lock = connect, None, threading.Lock()
        self.owner = os.getpid()

    def fork(self, request, fds):
        """Gives the new process's id, or the name of what makes it start cold."""
        with self._lock, open("/proc/thread-self/ns/net") as network:
            self._socket = self._socket or self._connect()
            with _adopting_orphans():
                socket.send_fds(self._socket, [json.dumps(request).encode()], [network.fileno(), *fds])
                return json.loads(self._socket.recv(4096))


@contextlib.contextmanager
def _adopting_orphans():
    _libc.prctl(_GET_SUBREAPER, ctypes.byref(before := ctypes.c_int()), 0, 0, 0)
    _libc.prctl(_SET_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        _libc.prctl(_SET_SUBREAPER, before, 0, 0, 0)


def socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _start_server(env):
    ours, theirs = socket_pair()
    with theirs:
        command = [sys.executable, Path(__file__).with_name("fork_server.py"), str(theirs.fileno())]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        _server_processes.append(_ColdPopen(command, env=env | {MARK: NO_MARK}, pass_fds=[theirs.fileno()], **quiet))
    assert ours.recv(64) == b"ready", "the fork server could not start"
    return ours


_server, _server_processes = None, []


def install(connect=None):
    """From now on, warm processes and `pyflyte-execute` are forks too. By default, the first fork starts a server."""
    global _server
    env = dict(os.environ)
    _server = Server(connect or (lambda: _start_server(env)))
    subprocess.Popen = _PopenForEveryone


def is_warm_process(command):
    """Of the default start method. The others leave torch for the workers to import."""
    return (
        command[1:3] == ["-u", "-c"]
        and ".worker.warm import " in command[3]
        and any(word.startswith("torch torch._dynamo") for word in command[4:])
    )


def _python_arguments(command, env):
    """What follows `python`, for a script or a console script."""
    if is_warm_process(command):
        return command[1:]
    if command[0] == sys.executable:
        return command[1:] if command[1].endswith(".py") else None
    if "/" not in command[0] and (script := shutil.which(command[0], path=env["PATH"])):
        with open(script, "rb") as file:
            if file.readline(1000).startswith(f"#!{Path(sys.executable).with_name('python')}".encode()):
                return [script, *command[1:]]
    return None


class Popen(_ColdPopen):
    is_fork = False

    def _may_fork(self, command):
        return True

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        command = [] if isinstance(given["args"], str | bytes | os.PathLike) else [*map(os.fsdecode, given["args"])]
        if not (command and self._may_fork(command) and (pid := _fork(command, given))):
            return super()._execute_child(*arguments)
        self.pid, self._child_created, self.is_fork = pid, True, True
        self._close_pipe_fds(*(given[end] for end in "p2cread p2cwrite c2pread c2pwrite errread errwrite".split()))  # noqa: SIM905


class _PopenForEveryone(Popen):
    def _may_fork(self, command):
        return is_warm_process(command) or command[0] == "pyflyte-execute"


def _fork(command, given):
    env = {name: os.fsdecode(value) for name, value in (os.environ if given["env"] is None else given["env"]).items()}
    inside, command = container.split(command)
    if not _server or _server.owner != os.getpid() or COLD in env:
        return None
    if not (arguments := _python_arguments(command, env)):
        return None
    streams = [given[end] for end in ("p2cread", "c2pwrite", "errwrite")]
    fds = {number: number if fd == -1 else fd for number, fd in enumerate(streams)} | {n: n for n in given["pass_fds"]}
    request = {
        "arguments": arguments,
        "container": inside,
        "env": env,
        "cwd": os.path.abspath(given["cwd"] or "."),
        "fds": list(fds),
        "new_session": given["start_new_session"],
        "limits": [(number, resource.getrlimit(number)) for number in _LIMITS],
        "umask": int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8),
        "cpus": list(os.sched_getaffinity(0)),
    }
    answer = _server.fork(request, fds.values())
    if isinstance(answer, str):
        logging.getLogger(__name__).debug("%s starts cold because of %s", arguments[0], answer)
    return answer if isinstance(answer, int) else None
