"""Tells which Python operation is using a live value, in two cases where Python does not say.

- `__radd__` is called for both `mine + live` and `mine += live`, and only one may change `mine`.
- `__class__` is read both by Python's `isinstance` and by compiled code. Compiled code that was
  told that a stand-in is a tensor would read its memory as one, and crash the caller.

Both answers come from the instruction that a frame is running. An unknown instruction gives no
answer, and the live value then takes the safe way: it raises, or shows its true class.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType
from typing import Literal

Use = Literal["operator", "in-place operator", "isinstance", "__class__"]

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def current_use(frame: FrameType) -> Use | None:
    while frame.f_code.co_name == "__instancecheck__" and frame.f_back:  # Such as that of an ABC.
        frame = frame.f_back
    return _use_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=1024)
def _use_at(code: CodeType, offset: int) -> Use | None:
    instructions = list(dis.get_instructions(code))
    index = max(index for index, each in enumerate(instructions) if each.offset <= offset)
    if instructions[index].opname == "PRECALL":  # Python 3.11 may make the call from there.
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
    """The global with which the call at the end of `instructions` begins."""
    pushed = 0
    for index in reversed(range(len(instructions))):
        instruction = instructions[index]
        if instruction.opcode in _JUMPS:
            return None
        pushed += dis.stack_effect(instruction.opcode, instruction.arg)
        if pushed == 1:  # From here on, the code leaves one value: the result of the call.
            first = instructions[index + 1] if instruction.opname == "PUSH_NULL" else instruction
            return first.argval if first.opname in ("LOAD_GLOBAL", "LOAD_NAME") else None
    return None
