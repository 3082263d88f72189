"""The other side of `forks`: it imports the libraries once, and each of its forks becomes the program asked for."""

import atexit
import builtins
import ctypes
import fcntl
import gc
import importlib
import inspect
import io
import json
import os
import resource
import socket
import sys
import time
import types
import weakref
from functools import partial

import container
import forks

PLUGIN = "flytekitplugins_elastic"
LAYERS = {
    "first": """
        torch torch._dynamo torch.distributed.elastic.rendezvous pytest grpc fsspec.implementations.http requests
        click yaml cloudpickle torch.distributed.checkpoint
    """,
    "trainers": "transformers.trainer transformers.models.gpt2.modeling_gpt2 scipy.signal sklearn.datasets",
    "flytekit": "flytekit flytekit.bin.entrypoint",
}
"""Lightning reads its rank at import, so no process that workers share can have it."""
ENGINE = "engine.agent.runner", "engine.planning", "checkpoint.client.session"
"""These get no footprints. With them, a worker that imports the front end would seem to have imported torch."""
READ_BY_NATIVE_CODE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "MALLOC_", "LD_"),
    *("TORCH", "PYTORCH_", "C10_", "GLOG_", "GRPC_", "SSL_", "OPENSSL_", "PYTHON", "LC_", "LANG", "TZ"),
    "FLYTE_ELASTIC_LOG_LEVEL",  # By a module that has no footprint.
)
READ_LATER = (
    *("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHON_TEST_", "PYTEST_", "TORCHELASTIC_", "TORCH_NCCL_", "TORCH_FR_"),
    *("KMP_INIT_AT_FORK", "KMP_DUPLICATE_LIB_OK", "PYTORCH_NVML_", "PYTORCHJOB_CRD", "COLUMNS", "LINES"),
    "PET_NNODES",  # By the plugin's entry point, which each fork loads again.
)
MARKS_A_POD = "FLYTE_INTERNAL_EXECUTION_ID"
"""Imports ask only whether it is set."""


class Imports:
    """The plugin's own loader makes them, so that a fork has the footprints that a warm process would have taken."""

    def __init__(self):
        self._own_path = [os.path.dirname(__file__), *_python_path(os.environ)]
        self._import_functions = builtins.__import__, importlib.import_module
        self._env, self._read, self._set = dict(os.environ), set(), {}
        self.load("first", self._env)

    def load(self, layer, env):
        """With these variables, but for those that earlier imports have read or set."""
        self._env = {name: value for name, value in env.items() if not self._matters(name)} | {
            name: value for name, value in self._env.items() if self._matters(name)
        }
        os.environ.clear()
        os.environ.update(self._env | self._set)
        from flytekitplugins_elastic.engine.worker.warm import Footprint, loader

        # As in the plugin, torch and the front end are trusted. A user's library must show that a fork can have it.
        assert not (trouble := loader.load([*map(Footprint, LAYERS[layer].split())], layer != "trainers")), trouble
        for module in ENGINE:
            importlib.import_module(f"{PLUGIN}.{module}")
        self._footprints = loader.footprints
        self._read = {name for footprint in self._footprints for name in footprint.reads}
        self._set |= {name: value for name, value in os.environ.items() if self._env.get(name) != value}
        self._path = [entry for entry in sys.path if entry not in self._own_path]
        file_of = partial(inspect.getattr_static, attr="__file__", default=None)  # It leaves a lazy module unloaded.
        self._packages = {name: file_of(module) for name, module in sys.modules.items() if "." not in name}
        for finalizer, what in weakref.finalize._registry.items():
            finalizer.atexit &= what.func.__module__ != "torch.library"  # No exit need unregister torch's operators.
        gc.freeze()

    def _matters(self, name):
        return (name in self._read or name.startswith(READ_BY_NATIVE_CODE)) and not name.startswith(READ_LATER)

    def path_for(self, request):
        arguments, cwd = request["arguments"], request["cwd"]
        beside_the_script = os.path.dirname(os.path.realpath(os.path.join(cwd, arguments[0])))
        first = {"-u": "", "-m": cwd}.get(arguments[0], beside_the_script)
        return [first, *(os.path.join(cwd, entry) for entry in _python_path(request["env"])), *self._path]

    def difference(self, request):
        """A variable that the program's own imports would read otherwise, or a module they would find elsewhere."""
        env, arguments = request["env"], request["arguments"]
        for name in {*env, *self._env}:
            alike = self._env.get(name), "1" if name == "OMP_NUM_THREADS" else self._set.get(name, self._env.get(name))
            is_alike = (name in env) == (name in self._env) if name == MARKS_A_POD else env.get(name) in alike
            if self._matters(name) and not is_alike:
                return name
        path = json.loads(arguments[3]) if arguments[0] == "-u" else self.path_for(request)
        folders = {os.path.join(request["cwd"], entry) for entry in path} - {*self._path, *self._own_path}
        for entry in (entry for folder in filter(os.path.isdir, folders) for entry in os.scandir(folder)):
            is_a_module = entry.is_dir() or entry.name.endswith(".py")
            loaded = is_a_module and self._packages.get(entry.name.removesuffix(".py"))
            if loaded and not loaded.startswith(os.path.normpath(entry.path)):
                return entry.path
        return None

    def follow_environment(self, is_warm_process):
        import torch

        from flytekitplugins_elastic.engine.worker.imports import generators, hook, loader

        generators.reseed(keep_chosen_seed=False)
        if os.environ.get("OMP_NUM_THREADS") != self._env.get("OMP_NUM_THREADS"):
            torch.set_num_threads(1)
        if is_warm_process:
            for footprint in self._footprints:
                footprint.reads = {name: os.environ.get(name) for name in footprint.reads}
                footprint.note_native_reads(os.environ)
            os.environ.update(self._set)
        else:
            builtins.__import__, importlib.import_module = self._import_functions
            for module in (generators, hook, loader):  # A program's own have imported nothing ahead.
                importlib.reload(module)
        if entry_point := sys.modules.get(f"{PLUGIN}.sigterm"):
            importlib.reload(entry_point)


def _python_path(env):
    return [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]


def serve(control, imports):
    """Returns only in a fork, once the process that asked for it has adopted it."""
    while True:
        message, fds, _, _ = socket.recv_fds(control, 1 << 18, 64)
        if not message:
            os._exit(0)
        request, answer = json.loads(message), None
        if request["kind"] == "check":
            answer = imports.difference(request)
        elif request["kind"] == "layer" and os.fork() == 0:
            control.close()
            control = socket.socket(fileno=fds[0])
            imports.load(request["layer"], request["env"])
            control.send(b"ready")
            continue
        elif request["kind"] == "fork" and not (answer := fork_an_orphan(control)):
            return request, fds
        for fd in fds:
            os.close(fd)
        control.send(json.dumps(answer).encode())


def fork_an_orphan(control):
    """Gives its id, and 0 in the orphan."""
    reader, writer = os.pipe()
    if (middle := os.fork()) == 0:
        middle = os.getpid()
        if pid := os.fork():
            os.write(writer, str(pid).encode())
            os._exit(0)
        control.close()
        while os.getppid() == middle:
            time.sleep(0.002)
    else:
        os.waitpid(middle, 0)
        pid = int(os.read(reader, 64))
    os.close(reader)
    os.close(writer)
    return pid


def take_surroundings(request, fds):
    network, *fds = fds
    if not os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        container.join_network(network)
    os.close(network)
    for number, limits in request["limits"]:
        resource.setrlimit(number, limits)
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*fds, *request["fds"]) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for copy, number in zip(copies, request["fds"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    if request["new_session"]:
        os.setsid()
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cpus"])
    os.chdir(request["cwd"])
    ctypes.memmove(_MARK_ADDRESS, request["env"].get(forks.MARK, forks.NO_MARK).encode(), len(forks.NO_MARK))
    os.environ.clear()
    os.environ.update(request["env"])
    if request["container"]:
        container.enter(*request["container"])


def start_own_server(imports):
    """For the program's warm process. Returns None in the program, and a request in that server's forks."""
    ours, theirs = forks.socket_pair()
    if os.fork():
        theirs.close()
        forks.install(ours)
        os.register_at_fork(after_in_child=ours.close)
        return None
    ours.close()
    with open(os.devnull, "r+") as nowhere:
        for stream in range(3):
            os.dup2(nowhere.fileno(), stream)
    return serve(theirs, imports)


def run(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-u" or os.environ.get("PYTHONUNBUFFERED"):
        for name, fd, errors in (("stdout", 1, "strict"), ("stderr", 2, "backslashreplace")):
            stream = io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), errors=errors, write_through=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
    main = types.ModuleType("__main__")
    sys.modules["fork_server"], sys.modules["__main__"] = sys.modules["__main__"], main
    if arguments[0] == "-u":
        sys.argv, code = ["-c", *arguments[3:]], compile(arguments[2], "<string>", "exec")
    elif arguments[0] == "-m":
        sys.argv, code = ["-m", *arguments[2:]], f"__import__('runpy')._run_module_as_main({arguments[1]!r})"
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(arguments[0])
        with open(main.__file__, "rb") as source:
            code = compile(source.read(), main.__file__, "exec")
        atexit.register(gc.freeze)  # As tests/startup does.
    gc.enable()
    exec(code, vars(main))


def main():
    gc.disable()
    imports, control = Imports(), socket.socket(fileno=int(sys.argv[1]))
    control.send(b"ready")
    asked = serve(control, imports)
    while asked:
        request = asked[0]
        take_surroundings(*asked)
        is_warm_process = forks.is_warm_process([sys.executable, *request["arguments"]])
        asked = None if is_warm_process else start_own_server(imports)
    sys.path[:] = imports.path_for(request)
    imports.follow_environment(is_warm_process)
    run(request["arguments"])


_getenv = ctypes.CDLL(None).getenv
_getenv.restype = ctypes.c_void_p
_MARK_ADDRESS = _getenv(forks.MARK.encode())
"""/proc shows the variables that a process began with, so a fork writes its mark over the server's."""

if __name__ == "__main__":
    main()
