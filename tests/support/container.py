"""Makes this process the first of a container. As a program, it then runs the rest of its command line there."""

import ctypes
import os
import signal
import socket
import sys

NEW_MOUNTS, NEW_HOST_NAME, NEW_PIDS, NEW_NETWORK = 0x20000, 0x4000000, 0x20000000, 0x40000000
_BIND, _RECURSIVE, _SLAVE, _DETACH, _SET_PDEATHSIG = 0x1000, 0x4000, 0x80000, 2, 1
_PROGRAM = [sys.executable, "-I", "-S", __file__]
_libc = ctypes.CDLL(None, use_errno=True)


def words(namespace, host_name, mounts):
    """What goes before a command. `mounts` has the source of each path in the container."""
    return [*_PROGRAM, namespace, host_name, *(f"{path}={source}" for path, source in mounts.items()), "--"]


def split(command):
    """The arguments of `enter`, if there are any, and the command that runs inside."""
    if command[: len(_PROGRAM)] != _PROGRAM:
        return [], command
    return command[len(_PROGRAM) : command.index("--")], command[command.index("--") + 1 :]


def join_network(fd):
    _call("setns", fd, NEW_NETWORK)


def enter(namespace, host_name, *mounts):
    """Returns in the container's process 1. The calling process stays outside, and ends as that one does."""
    with open(f"/run/netns/{namespace}") as network:
        join_network(network.fileno())
    _call("unshare", NEW_MOUNTS | NEW_HOST_NAME | NEW_PIDS)
    if first := os.fork():
        _end_as(os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]))
    _call("prctl", _SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    socket.sethostname(host_name)
    _mount("none", "/", flags=_RECURSIVE | _SLAVE)
    _call("umount2", b"/sys", _DETACH)
    _mount("sysfs", "/sys", kind=b"sysfs")
    _mount("proc", "/proc", kind=b"proc")
    for path, _, source in (mount.partition("=") for mount in mounts):
        _mount(source, path, flags=_BIND)


def _end_as(status):
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _mount(source, path, kind=None, flags=0):
    _call("mount", os.fsencode(source), os.fsencode(path), kind, ctypes.c_ulong(flags), None)


def _call(function, *arguments):
    if getattr(_libc, function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}{arguments}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    arguments, command = split([*_PROGRAM, *sys.argv[1:]])
    enter(*arguments)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)
