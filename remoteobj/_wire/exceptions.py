"""Sending an exception to another process, so that it always arrives as something useful.

Exceptions pickle badly. Tracebacks are dropped, many classes cannot be rebuilt from their `args`,
attributes may be unpicklable, and the class may exist only in the worker. So an exception travels
inside a `Failure`, which sends:

- the exception itself, pickled in the first of several ways that gives back its type and message;
- its traceback as text, which becomes its `__cause__`;
- its message and the names of its built-in base classes. If the exception cannot be rebuilt, these
  make a `RemoteError` that the same `except ValueError` still catches.
"""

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

# Before Python 3.11 there are no groups, and nothing is an instance of the empty tuple.
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another process. It prints where the error was raised."""


class Failure:
    """An exception as a value, which unpickles as a `Failure` whatever the exception is like.

    Attributes:
        error: The exception.
        attempt: The step that raised it, such as "pickle the result", if that step was pickling
            or unpickling and not the command itself.
    """

    place = "worker"  # Where the traceback says that the error was raised.
    # Whether the error loses its traceback once it is pickled. The frames there lead back to this
    # object, and that cycle would keep a failed call's locals alive until a garbage collection.
    owns_error = True
    _reduction: tuple[Any, ...] | None = None  # Kept, since the traceback can be read only once.

    def __init__(self, error: BaseException, attempt: str | None = None) -> None:
        if not isinstance(error, Exception):
            # Raised as itself, a SystemExit would end the caller.
            cause = error
            error = RemoteError(_summary(cause))
            error.__cause__ = cause
        self.error: Exception = error
        self.attempt = attempt

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reduction is None:
            self._reduction = self._make_reduction()
            if self.owns_error:
                _drop_tracebacks(self.error)
        return self._reduction

    def _make_reduction(self) -> tuple[Any, ...]:
        error = self.error
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        trace = f"in the {self.place}:\n" + "".join(lines)
        summary = _summary(error)
        base_names = [cls.__name__ for cls in type(error).__mro__ if _is_builtin(cls)]
        return _rebuild_failure, (_seal_faithfully(error), summary, trace, self.attempt, base_names)


class RaisingFailure(Failure):
    """For an error that its sender goes on raising, as when it leaves a `with` block."""

    owns_error = False


def _drop_tracebacks(error: BaseException) -> None:
    """Drop the tracebacks of an error, of the errors that led to it, and of those it groups."""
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


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}"


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


# Sending


def _seal_faithfully(error: Exception) -> Sealed | None:
    """Pickle `error` in the first way that gives back its type and message, if any way does."""
    fields = _hidden_fields(error)
    for candidate in _candidates(error):
        if fields:
            candidate = _WithFields(candidate, fields)
        with suppress(*PICKLING_ERRORS):
            sealed = seal(dumps(candidate))
            copy = unseal(sealed)
            if type(copy) is type(error) and _is_same_text(_message(copy), _message(error)):
                return sealed
    return None


def _candidates(error: Exception) -> Iterator[object]:
    """Yield objects that may unpickle as `error`. Each keeps less of it than the one before."""
    yield error
    cls = type(error)
    attributes = {name: value for name, value in vars(error).items() if _survives(value)}
    if isinstance(error, _GROUP):
        members = [_GroupMember(member) for member in error.exceptions]
        yield _WithoutInit(cls, (error.message, members), attributes)
    yield _WithoutInit(cls, error.args, attributes)
    args = tuple(arg if _survives(arg) else _Repr(arg) for arg in error.args)
    yield _WithoutInit(cls, args, attributes)
    yield _WithoutInit(cls, (_message(error),), attributes)


def _hidden_fields(error: Exception) -> dict[str, Any]:
    """Return what an error keeps in slots or in C fields, which pickle knows nothing of."""
    fields = {}
    for cls in type(error).__mro__:
        if cls in (BaseException, _GROUP):  # Their fields travel in other ways.
            continue
        for name, descriptor in vars(cls).items():
            if not _is_wanted_field(cls, name, descriptor):
                continue
            with suppress(Exception):
                value = getattr(error, name)
                if value is not None and _survives(value):
                    fields[name] = value
    return fields


def _is_wanted_field(cls: type, name: str, descriptor: object) -> bool:
    if name.startswith("__"):
        return False
    if cls is AttributeError and name == "obj":  # What lacked the attribute may be the whole env.
        return False
    return type(descriptor) in (MemberDescriptorType, GetSetDescriptorType)


def _survives(value: object) -> bool:
    """Whether a value can be pickled and unpickled."""
    try:
        unseal(seal(dumps(value)))
    except PICKLING_ERRORS:
        return False
    return True


def _is_same_text(first: str, second: str) -> bool:
    # A default repr holds an address, which no copy shares.
    return first.partition(" at 0x")[0] == second.partition(" at 0x")[0]


class _WithFields:
    """Unpickles as `error` does, and then sets its hidden `fields`."""

    def __init__(self, error: object, fields: dict[str, Any]) -> None:
        self._error = error
        self._fields = fields

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_fields, (self._error, self._fields)


class _WithoutInit:
    """Unpickles as an exception without calling its `__init__`, which may not accept `args`."""

    def __init__(
        self, cls: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]
    ) -> None:
        self._cls = cls
        self._args = args
        self._attributes = attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_without_init, (self._cls, self._args, self._attributes)


class _GroupMember(Failure):
    """Travels as a `Failure`, but unpickles as the exception itself, which a group needs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (RaisingFailure(self.error), "error")


class _Repr:
    """Takes the place of an argument that cannot be pickled, and prints as that argument does."""

    def __init__(self, value: object) -> None:
        self.text = repr(value)

    def __repr__(self) -> str:
        return self.text


# Receiving


def _rebuild_failure(
    sealed: Sealed | None, summary: str, trace: str, attempt: str | None, base_names: list[str]
) -> Failure:
    """Whatever class the error has here, an `except` for one of its built-in bases catches it."""
    bases = tuple(getattr(builtins, name) for name in base_names if hasattr(builtins, name))
    error: Exception | None = None
    if sealed is not None:
        with suppress(*PICKLING_ERRORS):  # The error's class may exist only in the worker.
            error = unseal(sealed)
    if error is None or not all(isinstance(error, base) for base in bases):
        error = _remote_error(bases, summary)
    # This bypasses the class's `__setattr__`, because a frozen dataclass can be an exception too.
    object.__setattr__(error, "__cause__", RemoteTraceback(trace.rstrip()))
    return Failure(error, attempt)


def _remote_error(bases: tuple[type, ...], summary: str) -> Exception:
    return _remote_error_class(bases)(summary)


@cache
def _remote_error_class(bases: tuple[type, ...]) -> type[RemoteError]:
    """Make a subclass of `RemoteError` that is also a subclass of each of the built-in `bases`."""
    extra_bases = [base for base in bases if not issubclass(RemoteError, base)]
    # A group must have members, and this error has none.
    extra_bases = [base for base in extra_bases if not issubclass(base, _GROUP)]
    if not extra_bases:
        return RemoteError

    def reduce(error: RemoteError) -> tuple[Any, ...]:
        return _remote_error, (bases, str(error)), vars(error)

    members = {
        "__module__": RemoteError.__module__,
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": reduce,
    }
    return type(RemoteError.__name__, (RemoteError, *extra_bases), members)


def _set_fields(error: Exception, fields: dict[str, Any]) -> Exception:
    for name, value in fields.items():
        with suppress(AttributeError, TypeError):  # The field is read-only.
            BaseException.__setattr__(error, name, value)
    return error


def _make_without_init(
    cls: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]
) -> Exception:
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    vars(error).update(attributes)
    return error


# Annotating and examining exceptions


def add_note(error: BaseException, note: str) -> None:
    """Do as `error.add_note`, but only once for each note, and also for frozen exceptions."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def came_by_signal(error: BaseException) -> bool:
    """Whether a signal handler raised an error, and not the code that the error passed through.

    A handler is recognised by its arguments: one of them is the frame that it has interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in zip(frames, frames[1:]):
        for value in inner.f_locals.values():
            arguments = value if type(value) is tuple else [value]  # A handler may take `*args`.
            if any(argument is outer for argument in arguments):
                return True
    return False


def began_as_ctrl_c(error: BaseException | None) -> bool:
    """Whether an error is a `KeyboardInterrupt`, or was raised while one was being handled."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
