"""Tells which Python operation is using a stand-in, in two cases where Python does not say.

- `__radd__` is called for both `mine + live` and `mine += live`, and only one may change `mine`.
- `__class__` is read both by Python's `isinstance` and by compiled code. Compiled code that was
  told that a stand-in is a tensor would read its memory as a tensor's, and crash the caller.

Both answers come from the bytecode instruction that the asking frame is running. An unknown
instruction gives no answer, and the stand-in then takes the safe way: it declines the operator, or
shows the stand-in class.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType
from typing import Literal

Use = Literal["operator", "in-place operator", "isinstance", "__class__"]

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def current_use(frame: FrameType) -> Use | None:
    """Return what the code in `frame` is doing, or `None` if it is anything else."""
    # An `isinstance` with an abstract class goes through that class's `__instancecheck__`.
    while frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    return _use_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=1024)
def _use_at(code: CodeType, offset: int) -> Use | None:
    instructions = list(dis.get_instructions(code))
    # The offset may point into the cache entries that follow an instruction.
    index = max(index for index, each in enumerate(instructions) if each.offset <= offset)
    if instructions[index].opname == "PRECALL":  # Python 3.11 may make the next CALL from here.
        index += 1
    current = instructions[index]
    if current.opname == "BINARY_OP":
        return "in-place operator" if current.argrepr.endswith("=") else "operator"
    if current.opname == "LOAD_ATTR" and current.argval == "__class__":
        return "__class__"
    if current.opname == "MATCH_CLASS":
        return "isinstance"
    if current.opname == "CALL" and _called_name(instructions[: index + 1]) == "isinstance":
        return "isinstance"
    return None


def _called_name(instructions: list[dis.Instruction]) -> str | None:
    """Return the name of the global function that the last of `instructions` calls, if it is one.

    A whole call expression leaves one value on the stack. So this walks backwards, and adds up the
    effects on the stack until they come to one. The instruction there loads the function.
    """
    values_pushed = 0
    for index in reversed(range(len(instructions))):
        instruction = instructions[index]
        if instruction.opcode in _JUMPS:  # With branches, the sum would mean nothing.
            return None
        values_pushed += dis.stack_effect(instruction.opcode, instruction.arg)
        if values_pushed == 1:
            if instruction.opname == "PUSH_NULL":  # Some versions push this before the function.
                instruction = instructions[index + 1]
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                return str(instruction.argval)
            return None
    return None
