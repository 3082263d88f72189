"""The calls by which a program reads or changes the world outside its process, and what a standby does at each."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .files import FileGuard
from .spies import Observer, SpiedCall

_STARTS_A_PROCESS = ("os.fork", "os.forkpty", "os.spawn", "os.posix_spawn", "os.system", "subprocess.Popen")
_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources", "zipimport", "flytekit.core.tracker")
"""They list folders only to find modules. The last does so for each task."""
_ASK_THE_SYSTEM = ("platform", "ctypes.util")
"""They run programs such as `uname` and `ldconfig`, which change nothing. Many libraries call them at import."""

_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    ("torch.distributed", "FileStore.__init__", 1, "file_name"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("pyarrow.lib", "create_memory_map", 0, "path"),
    ("pyarrow.lib", "output_stream", 0, "source"),
    ("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink"),
    ("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.orc", "ORCWriter.__init__", 1, "where"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow.csv", "write_csv", 1, "output_file"),
    ("pyarrow.csv", "CSVWriter", 0, "sink"),
    ("pyarrow.dataset", "write_dataset", 1, "base_dir"),
)
"""Each with the position and the name of the argument that may be a path."""
_NATIVE_READERS = (
    ("safetensors", "safe_open", 0, "filename"),
    ("pyarrow.util", "_stringify_path", 0, "path"),  # Each of pyarrow's readers passes its path through this.
)
_OBSTORE = (
    *("get", "get_range", "get_ranges", "head", "list_with_delimiter", "open_reader"),
    *("put", "copy", "rename", "delete", "open_writer"),
)
"""Flyte 2 reaches its blob store with these, and their connections are made in Rust."""


def audit_handlers(files: FileGuard, pause: Callable[[str], None]) -> dict[str, Callable[..., object]]:
    """By the names of Python's audit events. Each takes the event's arguments."""

    def open_file(file: Any, _: object, flags: int) -> None:
        caller = _caller()
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if package == "tempfile" and flags & os.O_EXCL:
            files.make_temporary(file)
        elif package == "filelock" and flags & os.O_RDWR:  # It goes on to lock the file, whoever has made it.
            files.open(file, flags & ~os.O_EXCL)
        elif caller.f_code.co_name == "get_data" and _is_importing(caller):  # The file may be a module's bytecode.
            files.read(getattr(caller.f_locals.get("self"), "path", file))
        else:
            files.open(file, flags)

    def list_folder(folder: Any) -> None:
        if not _is_importing(_caller()):  # Or each file that training adds beside the script would matter.
            files.list(folder)

    def link(source: Any, target: Any, source_fd: int, target_fd: int) -> None:
        files.change(source, source_fd)
        files.change(target, target_fd)

    def signal(pid: int, number: int) -> None:
        if number and pid != os.getpid():
            pause("before it signals a process")

    def connect(_: object, address: Any) -> None:
        if address:
            pause(f"before it connects to {address!r}")

    def open_database(database: Any) -> None:
        if database not in ("", ":memory:"):
            files.write(database)

    def bind(_: object, address: Any) -> None:
        if not (isinstance(address, tuple) and address[1:2] == (0,)):  # Any free port is nobody else's.
            pause(f"before it listens at {address!r}")

    return {
        "open": open_file,
        **dict.fromkeys(("os.listdir", "os.scandir"), list_folder),
        "os.mkdir": lambda folder, _, fd: files.make_folder(folder, fd),
        **dict.fromkeys(("os.rename", "os.link"), link),
        "os.symlink": lambda _, target, fd: files.write(target, fd),
        **dict.fromkeys(
            ("os.remove", "os.rmdir", "os.chmod", "os.chown", "os.utime"),
            lambda file, *rest: files.change(file, rest[-1]),
        ),
        **dict.fromkeys(("os.truncate", "os.setxattr", "os.removexattr"), lambda file, *_: files.write(file)),
        **dict.fromkeys(("tempfile.mkstemp", "tempfile.mkdtemp"), files.make_temporary),
        **dict.fromkeys(("fcntl.flock", "fcntl.lockf"), lambda fd, operation, *_: files.lock(fd, operation)),
        "sqlite3.connect": open_database,
        **dict.fromkeys(_STARTS_A_PROCESS, lambda *_: _start_process(pause)),
        "os.exec": lambda program, *_: pause(f"before it runs {program}"),
        **dict.fromkeys(("os.kill", "os.killpg"), signal),
        **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), connect),
        "socket.bind": bind,
        "builtins.input": lambda *_: pause("before it reads its input"),
    }


def unaudited_calls(files: FileGuard, pause: Callable[[str], None]) -> Iterator[tuple[str, str, Observer]]:
    """The arguments of `Spies.on`."""

    def open_natively(call: SpiedCall) -> None:
        (files.read if call.get(1, "mode", "r") in ("r", "rb") else files.write)(call.get(0, "path"))

    def passing(position: int, name: str, take: Callable[[Any], None]) -> Observer:
        return lambda call: take(call.get(position, name))

    for name in ("stat", "lstat", "access", "readlink"):
        yield "os", name, lambda call: files.read(call.get(0, "path"), call.kwargs.get("dir_fd"))
    yield "pathlib", "Path.stat", passing(0, "self", files.read)  # Python 3.10's has its own name for `os.stat`.
    yield "_posixsubprocess", "fork_exec", lambda _: _start_process(pause)
    for module, path, position, name in _NATIVE_WRITERS:
        yield module, path, passing(position, name, files.write)
    for module, path, position, name in _NATIVE_READERS:
        yield module, path, passing(position, name, files.read_natively)
    for name in ("OSFile", "memory_map"):
        yield "pyarrow.lib", name, open_natively
    for name in ("list", *_OBSTORE, *(f"{each}_async" for each in _OBSTORE)):
        yield "obstore", name, lambda _: pause("before it uses a blob store through obstore")


def _start_process(pause: Callable[[str], None]) -> None:
    if not any(frame.f_globals.get("__name__") in _ASK_THE_SYSTEM for frame, _ in traceback.walk_stack(_caller())):
        pause("before it starts a process")


def _caller() -> FrameType:
    """The frame that has raised the audit event."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def _is_importing(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__", "")
    return bool(name.startswith(_IMPORT_MACHINERY) and not name.startswith("importlib.resources"))
