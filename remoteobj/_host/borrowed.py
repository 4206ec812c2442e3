"""The stand-ins that a worker has for values which its caller has lent.

A lent value stays in the caller: see `_proxy/loans.py`. Each use of its stand-in sends a
`Question`, and waits for the `Answer` (see `protocol.py`). Their contents are these tuples:

    question: (the loan's number, function, args, kwargs)
    answer:   (kind, value, changes)

The caller runs `function(lent_value, *args, **kwargs)`. If `function` is `None`, it calls the lent
value itself, and if it is a `WatchedCall`, it also finds the `changes` to that call's arguments.
"""

from __future__ import annotations

import copy
import io
import operator
import sys
import weakref
from collections.abc import Callable
from types import CodeType, CoroutineType, FunctionType
from typing import Any, NamedTuple

from remoteobj._host.caller import CallerLine
from remoteobj._host.changes import Originals, changeable_objects
from remoteobj._host.code_runner import Cancelled
from remoteobj._host.copy_rule import CONTAINERS, ENTER, replace_parts
from remoteobj._host.host import Host
from remoteobj._host.live import Itself, Placeholder
from remoteobj._host.operations import leave
from remoteobj._host.running import running
from remoteobj._wire.exceptions import RaisingFailure
from remoteobj._wire.serialize import are_atoms

CONSOLE = 0  # The number of a loan that every command has: the caller's terminal, for a debugger.

# The kinds of answer, and what the answer's value is for each.
VALUE = 0  # A copy of the result.
AWAITED_VALUE = 1  # The same, but the result was a coroutine, which the caller has awaited.
LOAN = 2  # The number and kind of a new loan, because the result stays in the caller too.
ERROR = 3  # A `Failure`.
INTERRUPT = 4  # Nothing. The caller was interrupted in the callback, which cancels the command.

# The loans that this process has made and that are still alive, by number. Each `Loan` adds itself,
# so that `borrow` can find it when the object that borrows it is in the same process.
living_loans: dict[int, weakref.ref[Any]] = {}


def borrow(number: int, kind: str) -> Any:
    """Return what the object gets for a loan. A loan unpickles as a call of this.

    `kind` is a key of `_STAND_IN_CLASSES`.
    """
    host = running.host
    if not isinstance(host, Host) or host.in_caller:
        # The loan has not left its process, so pickling it must do the same as a deep copy.
        return copy.deepcopy(living_loans[number]())
    if host.caller is None:
        raise TypeError(
            "nothing can be lent to a worker on Ray: send a copy, and return the result"
        )
    handle = LoanHandle(host.caller, host.caller.open_loan_scope(), number)
    return _STAND_IN_CLASSES[kind](handle)


class LoanHandle:
    """All that is needed to ask the caller about one lent value."""

    def __init__(self, caller: CallerLine, scope: object, number: int) -> None:
        self._caller = caller
        self._scope = scope
        self._number = number

    def is_over(self) -> bool:
        """Return whether the command that got the loan has ended."""
        return self._scope is not self._caller.loan_scope

    def ask(self, function: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        """Return `function(value, *args, **kwargs)`, run in the caller. `None` calls the value."""
        kind, value, _ = self._caller.ask(self._scope, self._number, function, args, kwargs)
        return self._open_answer(kind, value)

    def call_and_write_back(self, args: Any, kwargs: Any, originals: Originals) -> Any:
        """Call the lent value, and repeat on `originals` what it does to its copies of them."""
        call = WatchedCall(args, kwargs, originals.objects, originals.kinds)
        kind, value, changes = self._caller.ask(self._scope, self._number, call, (), {})
        value = _write_back(value, changes, originals)
        return self._open_answer(kind, value)

    def _open_answer(self, kind: int, value: Any) -> Any:
        if kind == VALUE:
            return value
        if kind == LOAN:
            number, loan_kind = value
            handle = LoanHandle(self._caller, self._scope, number)
            stand_in = _STAND_IN_CLASSES[loan_kind](handle)
            self._caller.report_when_dropped(stand_in, number)
            return stand_in
        if kind == AWAITED_VALUE:
            if _is_in_event_loop():  # The code that asked will await the result.
                return _as_coroutine(value)
            return value
        if kind == ERROR:
            raise value.error
        raise Cancelled


def _is_in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


async def _as_coroutine(value: Any) -> Any:
    return value


class WatchedCall(NamedTuple):
    """A call of a lent function, with arguments that the function may change."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    objects: list[Any]  # The changeable objects in the arguments: see `changes.py`.
    kinds: list[str]  # The name of each object's kind.

    def with_placeholders(self, value: Any) -> Any:
        """In the caller: return `value`, with a placeholder for each of `objects` in it.

        The worker puts its originals in those places, so that they keep their identity.
        """
        index_of = {id(each): index for index, each in enumerate(self.objects)}

        def refer_to_original(part: Any) -> Any:
            if id(part) in index_of:
                return Placeholder("argument", index_of[id(part)])
            if type(part) in CONTAINERS:
                return ENTER
            return part

        return replace_parts(value, refer_to_original, {})


def _write_back(value: Any, changes: list[tuple[int, Any]], originals: Originals) -> Any:
    """Repeat what a `WatchedCall` has changed, and return `value` without its placeholders."""

    def fill_in(part: Any) -> Any:
        if type(part) is Placeholder:
            return originals.objects[part.position]
        if type(part) in CONTAINERS:
            return ENTER
        return part

    result, changes = replace_parts((value, changes), fill_in, {})
    refusals = originals.write_back(changes)
    if refusals:
        raise TypeError(
            f"a lent callback ran, and changed {refusals[0]}. Pass the callback without lend(), so "
            "that it runs in the worker"
        )
    return result


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method for a stand-in, which has the caller apply `function` to the lent value."""

    def method(self: LentValue, /, *args: Any, **kwargs: Any) -> Any:
        result = self._remoteobj_loan.ask(function, args, kwargs)
        return self if result is Itself else result

    return method


def _forward_method(name: str) -> Callable[..., Any]:
    """Return a method for a stand-in, which has the caller call the lent value's method `name`."""

    def method(self: LentValue, /, *args: Any, **kwargs: Any) -> Any:
        return _call_method_in_caller(self, name, *args, **kwargs)

    return method


def call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs in the caller."""
    return getattr(value, name)(*args, **kwargs)


def _describe_routine(value: Any) -> Any:
    """Runs in the caller."""
    from remoteobj._host.describing import describe_routine  # Importing `inspect` is slow.

    return describe_routine(value)


_call_method_in_caller = _forward(call_method)
_getattr_in_caller = _forward(getattr)
_deepcopy_in_caller = _forward(copy.deepcopy)
_leave_in_caller = _forward(leave)
_describe_in_caller = _forward(_describe_routine)


class LentValue:
    """The stand-in for a lent value. It forwards attributes and operators to the caller."""

    _remoteobj_loan: LoanHandle  # The name is long, so that it hides no attribute of the value.

    def __init__(self, handle: LoanHandle) -> None:
        vars(self)["_remoteobj_loan"] = handle  # An assignment would be forwarded.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would use an address in the caller as if it is here.
            raise AttributeError(name)
        value = _getattr_in_caller(self, name)
        if type(value) is _LentMethod:
            vars(self)[name] = value
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a lent value cannot be copied or returned")

    def __deepcopy__(self, memo: Any) -> Any:
        return _deepcopy_in_caller(self)

    def __repr__(self) -> str:
        return "<a value that the caller has lent>"

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> Any:
        failure = None if error is None else RaisingFailure(error)
        return _leave_in_caller(self, failure)

    __enter__ = _forward_method("__enter__")
    __copy__ = _forward(copy.copy)
    __hash__ = _forward(hash)
    __eq__ = _forward(operator.eq)
    __ne__ = _forward(operator.ne)
    __lt__ = _forward(operator.lt)
    __le__ = _forward(operator.le)
    __gt__ = _forward(operator.gt)
    __ge__ = _forward(operator.ge)
    __setattr__ = _forward(setattr)
    __delattr__ = _forward(delattr)
    __getitem__ = _forward(operator.getitem)
    __setitem__ = _forward(operator.setitem)
    __delitem__ = _forward(operator.delitem)
    __contains__ = _forward(operator.contains)
    __iter__ = _forward(iter)
    __next__ = _forward(next)
    __len__ = _forward(len)
    __bool__ = _forward(bool)
    __str__ = _forward(str)


class _ComparedByIdentity(LentValue):
    """A stand-in that can be compared and hashed without asking the caller.

    Libraries keep callbacks and files in lists and sets, even after the loan is over.
    """

    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__


class _LentCallable(_ComparedByIdentity):
    """It has the lent function's signature, by which libraries choose how to call a function."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        changeable = []
        if not are_atoms((args, kwargs)):
            changeable = changeable_objects([*args, *kwargs.values()])
        if changeable:
            objects = [each for each, _ in changeable]
            kinds = [kind for _, kind in changeable]
            originals = Originals(objects, kinds)
            result = self._remoteobj_loan.call_and_write_back(args, kwargs, originals)
        else:
            result = self._remoteobj_loan.ask(None, args, kwargs)
        return self if result is Itself else result

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # `__signature__` has looked through the wrappers already.
            raise AttributeError(name)
        if name == "__signature__":
            return _describe_in_caller(self).signature()
        return super().__getattr__(name)

    def __getattribute__(self, name: str) -> Any:
        # This class has these names itself, so they would never reach `__getattr__`.
        if name in ("__doc__", "__module__"):
            return _getattr_in_caller(self, name)
        if name == "__annotations__":
            from remoteobj._host.describing import annotations_of  # Importing `inspect` is slow.

            return annotations_of(self.__signature__)
        return object.__getattribute__(self, name)


class _LentMethod(_LentCallable):
    """A bound method. Its owner's stand-in remembers it, which saves a question for each call."""


class _LentAsyncCallable(_LentCallable):
    """To `inspect`, this is an `async def` function.

    Code that has not inspected it, and has no event loop running, gets the result itself in place
    of a coroutine. So a plain method can take an async callback.
    """

    __class__ = FunctionType  # type: ignore[assignment]

    @property
    def __code__(self) -> CodeType:
        vars(self)["_remoteobj_was_inspected"] = True
        return _as_coroutine.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        expects_coroutine = "_remoteobj_was_inspected" in vars(self)
        if expects_coroutine and type(result) is not CoroutineType:
            return _as_coroutine(result)
        return result


class _LentFile(_ComparedByIdentity):
    """The base of the two stand-ins for files.

    Those inherit from `io` classes too, because libraries check for that. So each method of an `io`
    class must be overridden here, or it would answer in place of the caller's file.
    """

    def fileno(self) -> int:
        raise io.UnsupportedOperation("a lent file has no descriptor in the worker")

    def write(self, data: Any) -> Any:
        if not isinstance(data, str):
            data = bytes(memoryview(data))
        return _call_method_in_caller(self, "write", data)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    @property
    def closed(self) -> bool:
        return self._remoteobj_loan.is_over() or _getattr_in_caller(self, "closed")

    def __del__(self) -> None:
        """Leave the caller's file open, where an `io` class would close it."""

    read = _forward_method("read")
    readline = _forward_method("readline")
    readlines = _forward_method("readlines")
    seek = _forward_method("seek")
    tell = _forward_method("tell")
    truncate = _forward_method("truncate")
    flush = _forward_method("flush")
    close = _forward_method("close")
    readable = _forward_method("readable")
    writable = _forward_method("writable")
    seekable = _forward_method("seekable")
    isatty = _forward_method("isatty")


class _LentBinaryFile(_LentFile, io.BufferedIOBase):
    read1 = _LentFile.read  # The inherited `readinto` and `readinto1` use these two.


class _LentTextFile(_LentFile, io.TextIOBase):
    encoding = property(lambda self: _getattr_in_caller(self, "encoding"))


# By the name that `Loan.kind` gives in the caller.
_STAND_IN_CLASSES: dict[str, type[LentValue]] = {
    "value": LentValue,
    "callable": _LentCallable,
    "method": _LentMethod,
    "async": _LentAsyncCallable,
    "binary": _LentBinaryFile,
    "text": _LentTextFile,
}
