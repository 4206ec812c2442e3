"""An exception as a value that survives the trip, even when the exception would not."""

from __future__ import annotations

import builtins
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from remoteobj._errors import RemoteError
from remoteobj._wire.serialize import PICKLING_ERRORS, Sealed, dumps, seal, unseal

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # From Python 3.11 on.
_WITHOUT_FIELDS = BaseException, _GROUP  # Theirs travel in other ways.


class RemoteTraceback(Exception):
    """The `__cause__` of an error from a worker: it prints where that was raised."""


class Failure:
    """Holds `error`. `attempt` says which pickling step raised it, if one did.

    Once it is pickled, the error loses its traceback. The frames there lead back to this object,
    and that cycle would keep the locals of a failed call alive until the next garbage collection.
    """

    place = "worker"
    owns_error = True
    _recipe: tuple[Any, ...] | None = None

    def __init__(self, error: BaseException, attempt: str | None = None) -> None:
        if not isinstance(error, Exception):
            # Raised as itself, a SystemExit would end the caller.
            cause, error = error, RemoteError(f"{type(error).__name__}: {_message(error)}")
            error.__cause__ = cause
        self.error: Exception = error
        self.attempt = attempt

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe is None:
            self._recipe = self._make_recipe()
            if self.owns_error:
                _drop_tracebacks(self.error)
        return self._recipe

    def _make_recipe(self) -> tuple[Any, ...]:
        error = self.error
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        trace = f"in the {self.place}:\n" + "".join(lines)
        summary = f"{type(error).__name__}: {_message(error)}"
        builtin_bases = [cls.__name__ for cls in type(error).__mro__ if _is_builtin(cls)]
        return _arrive, (_faithful_packet(error), summary, trace, self.attempt, builtin_bases)


class RaisingFailure(Failure):
    """For an error that its sender goes on raising, as when it leaves a `with` block."""

    owns_error = False


def _drop_tracebacks(error: BaseException) -> None:
    """Also of the errors that it was raised from, or that it groups."""
    seen = set()
    to_visit: list[BaseException | None] = [error]
    while to_visit:
        current = to_visit.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            BaseException.with_traceback(current, None)
            to_visit += [current.__cause__, current.__context__]
            if isinstance(current, _GROUP):
                to_visit += current.exceptions


def _is_builtin(cls: type) -> bool:
    return getattr(builtins, cls.__name__, None) is cls


def _arrive(
    packet: Sealed | None, summary: str, trace: str, attempt: str | None, base_names: list[str]
) -> Failure:
    """Whatever class the error has here, an `except` for one of its built-in bases catches it."""
    bases = tuple(getattr(builtins, name) for name in base_names if hasattr(builtins, name))
    error: Exception | None = None
    if packet is not None:
        with suppress(*PICKLING_ERRORS):  # Its class may exist only in the worker.
            error = unseal(packet)
    if error is None or not all(isinstance(error, base) for base in bases):
        error = _remote_error(bases, summary)
    # Not setattr: a frozen dataclass can be an exception too.
    object.__setattr__(error, "__cause__", RemoteTraceback(trace.rstrip()))
    return Failure(error, attempt)


def _remote_error(bases: tuple[type, ...], summary: str) -> Exception:
    return _remote_error_class(bases)(summary)


@cache
def _remote_error_class(bases: tuple[type, ...]) -> type[RemoteError]:
    """A `RemoteError` that is also each of the built-in `bases`."""
    # A group cannot be without members.
    own_bases = [base for base in bases if not issubclass(RemoteError, base)]
    own_bases = [base for base in own_bases if not issubclass(base, _GROUP)]
    if not own_bases:
        return RemoteError
    members = {
        "__module__": RemoteError.__module__,
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (_remote_error, (bases, str(error)), vars(error)),
    }
    return type(RemoteError.__name__, (RemoteError, *own_bases), members)


def _faithful_packet(error: Exception) -> Sealed | None:
    """Pickle `error` in the first way that gives back its type and message."""
    fields = _fields(error)
    for candidate in _candidates(error):
        with suppress(*PICKLING_ERRORS):
            packet = seal(dumps(_WithFields(candidate, fields) if fields else candidate))
            copy = unseal(packet)
            if type(copy) is type(error) and _same_text(_message(copy), _message(error)):
                return packet
    return None


def _candidates(error: Exception) -> Iterator[object]:
    yield error
    state = {name: value for name, value in vars(error).items() if _survives(value)}
    if isinstance(error, _GROUP):
        yield _Parts(type(error), (error.message, list(map(_Member, error.exceptions))), state)
    yield _Parts(type(error), error.args, state)
    yield _Parts(type(error), tuple(a if _survives(a) else _Repr(a) for a in error.args), state)
    yield _Parts(type(error), (_message(error),), state)


def _fields(error: Exception) -> dict[str, Any]:
    """What it keeps in slots or in C, which pickle knows nothing of."""
    fields = {}
    for cls in type(error).__mro__:
        for name, field in () if cls in _WITHOUT_FIELDS else vars(cls).items():
            # The object that lacked an attribute may be the whole env.
            is_wanted = not name.startswith("__") and (cls, name) != (AttributeError, "obj")
            if is_wanted and type(field) in (MemberDescriptorType, GetSetDescriptorType):
                with suppress(Exception):
                    if (value := getattr(error, name)) is not None and _survives(value):
                        fields[name] = value
    return fields


class _WithFields:
    """Unpickles as `error` does, with `fields` set."""

    def __init__(self, error: object, fields: dict[str, Any]) -> None:
        self._parts = error, fields

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_fields, self._parts


def _set_fields(error: Exception, fields: dict[str, Any]) -> Exception:
    for name, value in fields.items():
        with suppress(AttributeError, TypeError):  # One that is read-only.
            BaseException.__setattr__(error, name, value)
    return error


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
        return getattr, (RaisingFailure(self.error), "error")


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


def came_by_signal(error: BaseException) -> bool:
    """Whether a signal handler raised it, and not the code that it passed through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in zip(frames, frames[1:]):  # A handler is given the interrupted frame.
        for value in inner.f_locals.values():
            if any(each is outer for each in (value if type(value) is tuple else [value])):
                return True
    return False


def began_as_ctrl_c(error: BaseException | None) -> bool:
    """Whether it is a `KeyboardInterrupt`, or was raised while one was being handled."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
