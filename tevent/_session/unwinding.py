"""Tells an exception that is on its way from one that has been caught.

`sys.exc_info()` is the same in `finally:` as in `except:`. What differs is the code that follows.
"""

from __future__ import annotations

import bisect
import dis
import sys
from types import FrameType

_EXITS = ("exit", "_exit", "quit", "SystemExit")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def exception_on_its_way() -> BaseException | None:
    """The one being handled, if its handler is sure to raise, or to exit with an error."""
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or isinstance(error, GeneratorExit):
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _is_sure_to_fail(frame):
            return error
        frame = None if frame is error.__traceback__.tb_frame else frame.f_back
    return None


def _is_sure_to_fail(frame: FrameType) -> bool:
    """Follows every branch from the call that the frame is making."""
    code = list(dis.get_instructions(frame.f_code))
    offsets = [instruction.offset for instruction in code]
    start = bisect.bisect_right(offsets, frame.f_lasti) - 1
    if code[start].opname == "WITH_EXCEPT_START":  # as under contextlib.closing
        return True
    waiting, seen, fails = [start], set(), False
    while waiting:
        if (at := waiting.pop()) in seen:
            continue
        seen.add(at)
        instruction, name = code[at], code[at].opname
        exits = instruction.opcode in dis.hasname and instruction.argval in _EXITS
        if name.startswith("RETURN_") or (exits and _is_zero_or_absent(code[at + 1 :])):
            return False
        if exits or name in ("RERAISE", "RAISE_VARARGS"):
            fails = True
            continue
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs) and not name.startswith("SETUP_"):
            waiting.append(offsets.index(instruction.argval))
        if name not in _ALWAYS_JUMPS:
            waiting.append(at + 1)
    return fails


def _is_zero_or_absent(arguments: list[dis.Instruction]) -> bool:
    first = next(each for each in arguments if each.opname != "PUSH_NULL")
    if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return first.argval in (0, None)
    return not first.opname.startswith("LOAD_")
