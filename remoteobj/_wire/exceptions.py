"""An exception as a value that survives the trip, even when the exception would not."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from remoteobj._errors import RemoteError
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, dumps, seal, unseal


class RemoteTraceback(Exception):
    """The `__cause__` of an error from a worker: it prints where that was raised."""


class Failure:
    """Holds `error`. `attempt` says which pickling step raised it, if one did."""

    def __init__(self, error: BaseException, attempt: str | None = None) -> None:
        if not isinstance(error, Exception):
            # Raised as itself, a SystemExit would end the caller.
            cause, error = error, RemoteError(f"{type(error).__name__}: {_message(error)}")
            error.__cause__ = cause
        self.error: Exception = error
        self.attempt = attempt

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        summary = f"{type(error).__name__}: {_message(error)}"
        return _arrive, (_faithful_packet(error), summary, trace, self.attempt)


def _arrive(packet: Sealed | None, summary: str, trace: str, attempt: str | None) -> Failure:
    error: Exception = RemoteError(summary)
    if packet is not None:
        with suppress(*PICKLING_ERRORS):  # Its class may exist only in the worker.
            error = unseal(packet)
    # Not setattr: a frozen dataclass can be an exception too.
    object.__setattr__(error, "__cause__", RemoteTraceback("in the worker:\n" + trace.rstrip()))
    return Failure(error, attempt)


def _faithful_packet(error: Exception) -> Sealed | None:
    """Pickle `error` in the first way that gives back its type and message."""
    for candidate in _candidates(error):
        with suppress(*PICKLING_ERRORS):
            packet = seal(dumps(candidate))
            copy = unseal(packet)
            if type(copy) is type(error) and _same_text(_message(copy), _message(error)):
                return packet
    return None


def _candidates(error: Exception) -> Iterator[object]:
    yield error
    state = {name: value for name, value in vars(error).items() if _survives(value)}
    if isinstance(error, ExceptionGroup):
        yield _Parts(type(error), (error.message, list(map(_Member, error.exceptions))), state)
    yield _Parts(type(error), error.args, state)
    yield _Parts(type(error), tuple(a if _survives(a) else _Repr(a) for a in error.args), state)
    yield _Parts(type(error), (_message(error),), state)


def _same_text(first: str, second: str) -> bool:
    # A default repr holds an address, which no copy shares.
    return first.partition(" at 0x")[0] == second.partition(" at 0x")[0]


def _survives(value: object) -> bool:
    try:
        unseal(seal(dumps(value)))
    except PICKLING_ERRORS:
        return False
    return True


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


class _Repr:
    """Prints as an argument that had to stay behind."""

    def __init__(self, value: object) -> None:
        self.text = repr(value)

    def __repr__(self) -> str:
        return self.text


class _Member(Failure):
    """Unpickles as the exception itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Failure(self.error), "error")


class _Parts:
    """Unpickles as an exception whose `__init__` is never called."""

    def __init__(self, cls: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self.parts = cls, args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self.parts


def _assemble(cls: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    vars(error).update(state)
    return error


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, but safe to repeat, and for frozen exceptions."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
