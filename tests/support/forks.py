"""Starts Python programs as forks of `fork_server`, which has spent the seconds that their libraries take to import.

A fork is the caller's own child, with the command line, variables, folder, limits and descriptors that a new
interpreter would have. It imports the plugin's front end and the user's code itself. Whatever could tell the difference
starts cold: a server declines where its imports would have gone another way, and a test can ask with the mark `cold`.

the first server: torch and the plugin's engine
├── a layer: flytekit, as a local run imports it
├── a layer: flytekit, as a pod imports it
└── a layer: Transformers, for tests with the mark `trainers`
    └── a layer: flytekit ...
"""

import collections
import contextlib
import ctypes
import functools
import inspect
import itertools
import json
import logging
import os
import re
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
TRAINERS = "PYTHON_TEST_TRAINERS"
MAX_LAYERS = 6
"""Of one name. They differ in the variables that their imports have read."""
MARK, NO_MARK = "TEST_MARK", 32 * "0"
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_LIMITS = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
_libc = ctypes.CDLL(None)
_ColdPopen = subprocess.Popen
_logger = logging.getLogger(__name__)


class Server:
    """It must be a descendant of this process, which can then adopt its forks."""

    def __init__(self, connection):
        self._connection, self._layers = connection, collections.defaultdict(list)

    def fork(self, request, fds, layers):
        """Gives the new process's id, or the name of what makes it start cold."""
        if difference := self._ask("check", request):
            return difference
        if layers:
            return self._layer(layers[0], request).fork(request, fds, layers[1:])
        with open("/proc/thread-self/ns/net") as network, _adopting_orphans():
            return self._ask("fork", request, network.fileno(), *fds)

    def _layer(self, name, request):
        layers = self._layers[name]
        if layer := next((each for each in layers if not each._ask("check", request)), None):
            layers.remove(layer)
        else:
            _logger.debug("a new layer imports %s", name)
            ours, theirs = socket_pair()
            with theirs:
                self._ask("layer", request | {"layer": name}, theirs.fileno())
            layer = Server(_once_ready(ours))
        layers.insert(0, layer)
        if len(layers) > MAX_LAYERS:
            layers.pop().close()
        return layer

    def close(self):
        for layer in itertools.chain(*self._layers.values()):
            layer.close()
        self._connection.close()

    def _ask(self, kind, request, *fds):
        socket.send_fds(self._connection, [json.dumps(request | {"kind": kind}).encode()], fds)
        return json.loads(self._connection.recv(4096))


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


def _once_ready(connection):
    assert connection.recv(64) == b"ready", "the fork server could not start"
    return connection


def _start_server(env):
    ours, theirs = socket_pair()
    with theirs:
        command = [sys.executable, Path(__file__).with_name("fork_server.py"), str(theirs.fileno())]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "cwd": "/"}
        _server_processes.append(_ColdPopen(command, env=env | {MARK: NO_MARK}, pass_fds=[theirs.fileno()], **options))
    return _once_ready(ours)


_server, _owner, _makes_layers, _server_processes = None, None, False, []
_lock = threading.Lock()


def install(connection=None):
    """From now on, warm processes and `pyflyte-execute` are forks too. By default, the first fork starts a server."""
    global _server, _owner, _makes_layers
    env = dict(os.environ)
    _server = functools.cache(lambda: Server(connection or _start_server(env)))
    _owner, _makes_layers = os.getpid(), connection is None
    subprocess.Popen = _PopenForEveryone


def is_warm_process(command):
    """Of the default start method. The others leave torch for the workers to import."""
    return (
        command[1:3] == ["-u", "-c"]
        and ".worker.warm import " in command[3]
        and any(word.startswith("torch torch._dynamo") for word in command[4:])
    )


def _python_arguments(command, env):
    """What follows `python`, for a script, a module or a console script."""
    if is_warm_process(command):
        return command[1:]
    if command[0] == sys.executable:
        return command[1:] if command[1].endswith(".py") or command[1] == "-m" else None
    if "/" not in command[0] and (script := shutil.which(command[0], path=env["PATH"])):
        with open(script, "rb") as file:
            if file.readline(1000).startswith(f"#!{Path(sys.executable).with_name('python')}".encode()):
                return [script, *command[1:]]
    return None


def _layers_for(arguments, env, cwd):
    if arguments[0] == "-u":
        uses_flytekit = any(".flyte1." in word for word in arguments[4:])
    else:
        script = Path(cwd, arguments[0])
        uses_flytekit = script.is_file() and bool(re.search(r"(?m)^from flytekit[ .]", script.read_text()))
    return ["trainers"] * (TRAINERS in env) + ["flytekit"] * uses_flytekit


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
    if _owner != os.getpid() or COLD in env:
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
    with _lock:
        answer = _server().fork(request, fds.values(), _layers_for(arguments, env, request["cwd"]) * _makes_layers)
    if isinstance(answer, str):
        _logger.debug("%s starts cold because of %s", arguments[0], answer)
    return answer if isinstance(answer, int) else None
