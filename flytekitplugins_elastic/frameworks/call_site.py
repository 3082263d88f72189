"""Where in the program a run is started: the calls that lead there, and the variables of the loops around them.

A run's settings would not tell it from another. Folds share theirs, and an output folder may be new at each start.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import inspect
import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice, takewhile
from types import CodeType, FrameType
from typing import Any

import xxhash

from .trace import digest_of

Call = dict[str, Any]

_NOT_THE_PROGRAM = {
    *sys.stdlib_module_names,
    *("flytekitplugins_elastic", "flytekit", "flyte", "torch", "transformers", "lightning", "pytorch_lightning"),
}
_ITEMS = 64
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_GO_ELSEWHERE = ("JUMP_", "RETURN_", "RAISE_", "RERAISE")
_BIND = ("STORE_", "UNPACK_", "EXTENDED_ARG")


class CallSite:
    def __init__(self) -> None:
        frames = [*_program_frames()][::-1]
        self._code = [frame.f_code for frame in frames]
        self.calls: list[Call] = [
            {
                "function": frame.f_code.co_name,
                "code": xxhash.xxh3_64_hexdigest(frame.f_code.co_code),
                "line": frame.f_lineno - frame.f_code.co_firstlineno,
                "offset": frame.f_lasti,
                "loops": _loop_variables(frame),
            }
            for frame in frames
        ]
        """From the outermost."""

    def difference_from(self, saved: list[Call]) -> str | None:
        """None unless they are surely two runs. The program may have been edited, or may resume in another branch."""
        for code, now, then in zip(self._code, self.calls, saved, strict=False):
            if now["function"] != then["function"]:
                break
            for name, digest in now["loops"].items():
                if then["loops"].get(name, digest) != digest:
                    return f"with another value of `{name}` in {code.co_name}"
            is_elsewhere = now["code"] == then["code"] and now["line"] != then["line"]
            if is_elsewhere and _leads_to(code, *sorted((now["offset"], then["offset"]))):
                first = code.co_firstlineno
                return f"from line {first + then['line']} of {code.co_filename}, not from line {first + now['line']}"
        return None


def _program_frames() -> Iterator[FrameType]:
    """A forked worker's stack goes on, beyond the engine, with that of the process that called the task."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("flytekitplugins_elastic.engine."):
            return
        if module.partition(".")[0] not in _NOT_THE_PROGRAM:
            yield frame


def _loop_variables(frame: FrameType) -> dict[str, str]:
    instructions, names = [*dis.get_instructions(frame.f_code)], list[str]()
    for index, each in enumerate(instructions):
        if each.opname == "FOR_ITER" and each.offset < frame.f_lasti < each.argval:
            targets = takewhile(lambda target: target.opname.startswith(_BIND), instructions[index + 1 :])
            names += [target.argval for target in targets if target.opname.startswith("STORE_")]
    if not names:
        return {}
    variables, digests = frame.f_locals, {}
    for name in names:
        with contextlib.suppress(Exception):  # A lazy mapping, such as OmegaConf's, may fail to give a value.
            digests[name] = f"{digest_of(_plain(variables[name])):x}"
    # Python keeps this copy of a function's variables, which would keep a deleted model alive. `locals()` gives it too.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not any(each is variables for each in variables.values()):
        variables.clear()
    return digests


def _plain(value: Any) -> Any:
    """Of other objects, such as models, the digest takes no notice."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith(tempfile.gettempdir() + os.sep)):
        return os.path.basename(value)  # Each start downloads Flyte's inputs to another folder.
    if type(value) in (tuple, list):
        return [*map(_plain, value[:_ITEMS])]
    if type(value) is dict:
        return {key: _plain(item) for key, item in islice(value.items(), _ITEMS)}
    if dataclasses.is_dataclass(value):
        return [each for each in getattr(value, "__dict__", {}).values() if isinstance(each, int | float)]
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value


def _leads_to(code: CodeType, start: int, end: int) -> bool:
    """Whether one pass through the code can come to both offsets, which it cannot to an `if` and to its `else`."""
    reached, goes_on = set[int](), True
    for each in dis.get_instructions(code):
        if each.offset > end:
            break
        if each.offset > start:
            is_reached = goes_on or each.offset in reached
            if is_reached and each.opcode in _JUMPS:
                reached.add(each.argval)
            goes_on = is_reached and not (each.opname.startswith(_GO_ELSEWHERE) and "_IF_" not in each.opname)
    return goes_on
