"""Tells a `with` or `finally` that an exception passes through from an `except` block, which Python does not."""

from __future__ import annotations

import dis

_NO_NEXT = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RERAISE")


def is_unwinding(error: BaseException) -> bool:
    """Follows the code that handles `error` to its end, which only in a `finally` is a RERAISE."""
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    code = list(dis.get_instructions(frame.f_code))
    indices = {instruction.offset: index for index, instruction in enumerate(code)}
    start = max(index for offset, index in indices.items() if offset <= frame.f_lasti)
    if code[start].opname == "WITH_EXCEPT_START":
        return True
    ahead, seen = [start], set[int]()
    while ahead:
        if (index := ahead.pop()) in seen or index == len(code):
            continue
        seen.add(index)
        instruction = code[index]
        if instruction.opname in ("POP_EXCEPT", "RAISE_VARARGS"):
            return False
        if "JUMP" in instruction.opname or instruction.opname == "FOR_ITER":
            ahead.append(indices[instruction.argval])
        if instruction.opname not in _NO_NEXT:
            ahead.append(index + 1)
    return any(code[index].opname == "RERAISE" for index in seen)
