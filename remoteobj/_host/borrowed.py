"""What a worker has in place of a value that its caller has lent: see `_workers/loans.py`."""

from __future__ import annotations

import copy
import io
import operator
import sys
from collections.abc import Callable
from types import CodeType, CoroutineType, FunctionType
from typing import Any, NamedTuple

from remoteobj._host.caller import CallerLine
from remoteobj._host.changes import Originals, changeable_objects
from remoteobj._host.copy_rule import CONTAINERS, ENTER, replace_parts
from remoteobj._host.host import Cancelled
from remoteobj._host.live import Itself, Placeholder
from remoteobj._host.operations import leave
from remoteobj._host.running import running
from remoteobj._wire.exceptions import RaisingFailure
from remoteobj._wire.serialize import are_atoms

CONSOLE = 0  # The number of a loan that every command has.
# An answer is one of these kinds, a value, and the changes to the arguments of a `WatchedCall`.
VALUE, AWAITED_VALUE, LOAN, ERROR, INTERRUPT = range(5)


lent_here: Callable[[int], Any] | None = None  # Set by `loans.py`, for objects in the caller.


def borrow(number: int, kind: str) -> Any:
    """What a loan unpickles as."""
    if (host := running.host) is None or host.logs is None:
        assert lent_here is not None
        return lent_here(number)
    if host.caller is None:
        raise TypeError(
            "nothing can be lent to a worker on Ray: send a copy, and return the result"
        )
    return _KINDS[kind](host.caller, host.caller.begin_term(), number)


def ask(caller: CallerLine, term: object, *question: Any) -> Any:
    """A question is a loan's number, a function of its value (`None` calls it), and arguments."""
    kind, value, _ = caller.ask(question, term)
    return _open_answer(caller, term, kind, value)


def _open_answer(caller: CallerLine, term: object, kind: int, value: Any) -> Any:
    if kind == VALUE:
        return value
    if kind == LOAN:
        number, kind = value
        part = _KINDS[kind](caller, term, number)
        caller.report_when_dropped(part, number)
        return part
    if kind == AWAITED_VALUE:
        asyncio = sys.modules.get("asyncio")
        return _ready(value) if asyncio and asyncio._get_running_loop() else value
    raise value.error if kind == ERROR else Cancelled


async def _ready(value: Any) -> Any:
    return value


class WatchedCall(NamedTuple):
    """A question that calls a lent function with arguments that it may change."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    objects: list[Any]  # See `changes.py`.
    kinds: list[str]

    def with_placeholders(self, value: Any) -> Any:
        """In the caller: `value`, in which each copied argument refers to the worker's original."""
        index_of = {id(each): index for index, each in enumerate(self.objects)}

        def refer_to_original(part: Any) -> Any:
            if id(part) in index_of:
                return Placeholder("argument", index_of[id(part)])
            return ENTER if type(part) in CONTAINERS else part

        return replace_parts(value, refer_to_original, {})


def _write_back(value: Any, changes: list[tuple[int, Any]], originals: Originals) -> Any:
    """Repeat what a `WatchedCall` has changed, and return the `value` of its answer."""

    def fill_in(part: Any) -> Any:
        if type(part) is Placeholder:
            return originals.objects[part.position]
        return ENTER if type(part) in CONTAINERS else part

    result, changes = replace_parts((value, changes), fill_in, {})
    refusals = originals.write_back(changes)
    if refusals:
        raise TypeError(
            f"a lent callback ran, and changed {refusals[0]}. Pass the callback without lend(), so "
            "that it runs in the worker"
        )
    return result


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Borrowed, /, *args: Any, **kwargs: Any) -> Any:
        result = ask(*self._remoteobj_loan, function, args, kwargs)
        return self if result is Itself else result

    return method


def call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: _call_method(self, name, *args, **kwargs)


_call_method, _getattr = _forward(call_method), _forward(getattr)


class Borrowed:
    """Its own name is long, so that it hides none of the value's."""

    _remoteobj_loan: tuple[CallerLine, object, int]

    def __init__(self, caller: CallerLine, term: object, number: int) -> None:
        vars(self)["_remoteobj_loan"] = caller, term, number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would take an address in the caller for ours.
            raise AttributeError(name)
        if type(value := _getattr(self, name)) is _Method:
            vars(self)[name] = value
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a lent value cannot be copied or returned")

    def __deepcopy__(self, memo: Any) -> Any:
        return _forward(copy.deepcopy)(self)

    def __repr__(self) -> str:
        return "<a value that the caller has lent>"

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> Any:
        return _forward(leave)(self, error and RaisingFailure(error))

    __copy__, __hash__ = _forward(copy.copy), _forward(hash)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __enter__ = _method("__enter__")
    __setattr__, __delattr__ = _forward(setattr), _forward(delattr)
    __getitem__, __setitem__ = _forward(operator.getitem), _forward(operator.setitem)
    __delitem__, __contains__ = _forward(operator.delitem), _forward(operator.contains)
    __iter__, __next__, __len__ = _forward(iter), _forward(next), _forward(len)
    __bool__, __str__ = _forward(bool), _forward(str)


class _Unique(Borrowed):
    """Libraries keep these in lists and sets, also after the command."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


def _describe_routine(value: Any) -> Any:
    from remoteobj._host.describing import describe_routine  # Importing `inspect` is slow.

    return describe_routine(value)


class _Callable(_Unique):
    """Libraries choose how to call a function by its signature, so this has the lent one's."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = [] if are_atoms((args, kwargs)) else changeable_objects([*args, *kwargs.values()])
        if not found:
            result = ask(*self._remoteobj_loan, None, args, kwargs)
            return self if result is Itself else result
        originals = Originals([each for each, _ in found], [kind for _, kind in found])
        watched = WatchedCall(args, kwargs, originals.objects, originals.kinds)
        caller, term, number = self._remoteobj_loan
        kind, value, changes = caller.ask((number, watched, (), {}), term)
        result = _open_answer(caller, term, kind, _write_back(value, changes, originals))
        return self if result is Itself else result

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # `__signature__` has looked through it already.
            raise AttributeError(name)
        if name == "__signature__":
            return _forward(_describe_routine)(self).signature()
        return super().__getattr__(name)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__doc__", "__module__"):  # This class's own would hide them.
            return _getattr(self, name)
        if name == "__annotations__":
            from remoteobj._host.describing import annotations_of

            return annotations_of(self.__signature__)
        return object.__getattribute__(self, name)


class _Method(_Callable):
    """It will be the same next time."""


class _AsyncCallable(_Callable):
    """To `inspect`, this is an `async def` function.

    Code that has not asked that, and has no event loop running, gets the result itself. So a plain
    method can take an async callback.
    """

    __class__ = FunctionType  # type: ignore[assignment]

    @property
    def __code__(self) -> CodeType:
        vars(self)["_remoteobj_was_inspected"] = True
        return _ready.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        expects_coroutine = "_remoteobj_was_inspected" in vars(self)
        return _ready(result) if expects_coroutine and type(result) is not CoroutineType else result


class _File(_Unique):
    """Libraries ask whether it is an `io` class, whose own methods must not answer for it."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("a lent file has no descriptor in the worker")

    def write(self, data: Any) -> Any:
        return _call_method(
            self, "write", data if isinstance(data, str) else bytes(memoryview(data))
        )

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    @property
    def closed(self) -> bool:
        caller, term, _ = self._remoteobj_loan
        return term is not caller.term or _getattr(self, "closed")

    def __del__(self) -> None:
        """The caller's file stays open."""

    read, readline, readlines = map(_method, ("read", "readline", "readlines"))
    seek, tell, truncate, flush, close = map(
        _method, ("seek", "tell", "truncate", "flush", "close")
    )
    readable, writable, seekable = map(_method, ("readable", "writable", "seekable"))
    isatty = _method("isatty")


class _BinaryFile(_File, io.BufferedIOBase):
    read1 = _File.read  # Which `readinto` and `readinto1` use too.


class _TextFile(_File, io.TextIOBase):
    encoding = property(lambda self: _getattr(self, "encoding"))


_KINDS: dict[str, type[Borrowed]] = {
    "value": Borrowed,
    "callable": _Callable,
    "method": _Method,
    "async": _AsyncCallable,
    "binary": _BinaryFile,
    "text": _TextFile,
}
