"""`lend`: arguments that stay in the caller, while the worker uses them from afar.

1. `lend(value)` wraps the value in a `Loan`, which has a number.
2. When the arguments of a call are pickled, each loan among them is pickled as its number, and is
   *granted* to that call. The worker unpickles it as a stand-in: see `_host/borrowed.py`.
3. Each use of the stand-in sends a question. `_workers/questions.py` picks a thread or task to
   answer, which runs `answer_question`.
4. When the call is done, its loans end.
"""

import asyncio
import inspect
import io
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CoroutineType, MethodType
from typing import Any, ClassVar, TypeVar, cast

from remoteobj._errors import ClosedError
from remoteobj._host import borrowed
from remoteobj._host.borrowed import AWAITED_VALUE, CONSOLE, ERROR, LOAN, VALUE, WatchedCall
from remoteobj._host.caller import LOAN_IS_OVER
from remoteobj._host.changes import Copies
from remoteobj._host.copy_rule import cannot_change
from remoteobj._host.live import Itself
from remoteobj._host.protocol import Question
from remoteobj._host.refs import is_async
from remoteobj._host.running import running
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import (
    ATOMS,
    PICKLING_ERRORS,
    Pickled,
    Sealed,
    dumps,
    dumps_atoms,
    seal,
    serialization_error,
    unseal,
)
from remoteobj._workers.call import BaseCall

T = TypeVar("T")

_READS = getattr, iter, operator.getitem  # What these give is also lent, if it can change.
_new_number = itertools.count(1).__next__


def lend(value: T) -> T:
    """Mark an argument of a command as one that stays in this process.

    The worker gets a stand-in. Until the command ends, each use of the stand-in runs here, in the
    thread or task that waits for the command.

    Args:
        value: Any object, such as a callback or an open file. It need not be picklable.

    Examples:
        >>> from remoteobj import ChildProxy
        >>> seen = []
        >>> with ChildProxy(lambda: [3, 1]) as numbers:
        ...     numbers.live.sort(key=lend(lambda number: seen.append(number) or number))
        >>> seen
        [3, 1]
    """
    if type(value) is Loan:
        return value
    return cast(T, Loan(value))


class Loan:
    """A value that has been passed to `lend`."""

    # All loans that exist, by number. While this is empty, nobody need search arguments for loans.
    living: ClassVar = borrowed.living_loans

    def __init__(self, value: Any) -> None:
        self.value = value
        self.number = _new_number()
        # Ctrl-C: the callback runs no Python code, so it cannot swallow a KeyboardInterrupt.
        forget = partial(self.living.pop, self.number)
        self.living[self.number] = weakref.ref(self, forget)

    def kind(self) -> str:
        """Return which class of stand-in the worker is to make."""
        value = self.value
        if is_file(value):
            is_text = hasattr(value, "encoding") and isinstance(value.encoding, str | None)
            return "text" if is_text else "binary"
        if not callable(value):
            return "value"
        if inspect.iscoroutinefunction(value) or is_async(type(value).__call__):
            return "async"
        if type(value) in (MethodType, BuiltinMethodType):
            return "method"
        return "callable"

    def __reduce__(self) -> tuple[Any, ...]:
        if _collecting.loans is not None:
            _collecting.loans[self.number] = self
        elif not _is_arriving_here():
            raise TypeError(
                "lend() works in the arguments of a command such as call(). A factory, an action "
                "and the options of reset() outlast their command, and must be copies"
            )
        return borrowed.borrow, (self.number, self.kind())

    def __deepcopy__(self, memo: Any = None) -> Any:
        """A `SyncBatch` copies arguments as they are sent, and again as they arrive."""
        return self.value if _is_arriving_here() else self

    # For an object in this process, the arguments are searched and each loan is replaced by its
    # value. A loan that lies too deep to be found must itself behave like the value.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


def is_file(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, io.IOBase) or kind.__name__ == "_TemporaryFileWrapper"


# Granting loans to a call.


class _Collecting(threading.local):
    loans: dict[int, Loan] | None = None  # Set inside `collecting_loans`.


_collecting = _Collecting()


@contextmanager
def collecting_loans() -> Iterator[dict[int, Loan]]:
    """Allow loans to be pickled in the block, and give a dict that collects them by number."""
    outer = _collecting.loans
    loans: dict[int, Loan] = {}
    try:
        _collecting.loans = loans
        yield loans
    finally:
        _collecting.loans = outer


def _is_arriving_here() -> bool:
    """Return whether a command for an object in this process is reading its arguments."""
    host = running.host
    return _collecting.loans is None and host is not None and host.in_caller


@dataclass
class _GrantedLoans:
    """The `loans` of one call."""

    by_number: dict[int, Loan]
    thread: int


def grant(call: BaseCall, loans: dict[int, Loan]) -> None:
    """Let the call's command use `loans` until the call is done."""
    if loans:
        call.loans = _GrantedLoans(loans.copy(), threading.get_ident())


def pickle_now(call: BaseCall) -> bool:
    """Replace the call's arguments by a pickled copy, and grant it the loans among them.

    Return whether the call is still to be sent. If pickling fails, so does the call.
    """
    try:
        if type(call.arguments) is not Pickled:
            with collecting_loans() as loans:
                call.arguments = Pickled(call.arguments)
            grant(call, loans)
    except PICKLING_ERRORS as error:
        call.fail(serialization_error(f"pickle the arguments of {call}", error))
    return not call.done


# Answering questions. `_host/borrowed.py` describes the contents of questions and answers.


class _CallersFailure(Failure):
    """An error that a callback has raised, on its way to the worker."""

    place = "caller"
    owns_error = False  # It may have been raised from one that the caller is still handling.


async def answer_question(question: Question, call: BaseCall, is_blocking: bool) -> Sealed:
    """Do to a lent value what the worker asks, and return the content of the answer."""
    granted = call.loans
    loans = granted.by_number if isinstance(granted, _GrantedLoans) else {}
    for dropped in question.dropped_loans:
        loans.pop(dropped, None)
    try:
        number, function, args, kwargs = _open_question(question)
        value = _lent_value(number, loans)
        is_watched = type(function) is WatchedCall
        if is_watched:
            copies = Copies(function.objects, function.kinds)
            result = value(*function.args, **function.kwargs)
        elif function is None:
            result = value(*args, **kwargs)
        else:
            result = function(value, *args, **kwargs)

        kind = VALUE
        if type(result) is CoroutineType:
            kind = AWAITED_VALUE
            result = _run_coroutine(result) if is_blocking else await result
        changes: list[tuple[int, Any]] = []
        if is_watched:
            result, changes = function.with_placeholders((result, copies.take_changes()))

        if result is value:
            return seal(dumps((VALUE, Itself, changes)))
        if not is_watched and function in _READS and not cannot_change(result):
            return _answer_with_loan(result, changes, loans)  # So that changes to it arrive here.
        return _answer_with_copy(kind, result, changes, loans)
    except Exception as error:
        return seal(dumps((ERROR, _CallersFailure(error), [])))


def _open_question(question: Question) -> Any:
    try:
        return unseal(question.content)
    except PICKLING_ERRORS as error:
        raise serialization_error("unpickle the arguments of a callback", error) from error


def _lent_value(number: int, loans: dict[int, Loan]) -> Any:
    if number == CONSOLE:
        return _prompt_for_debugger
    if number not in loans:
        raise ClosedError(LOAN_IS_OVER)
    return loans[number].value


def _answer_with_copy(
    kind: int, result: Any, changes: list[tuple[int, Any]], loans: dict[int, Loan]
) -> Sealed:
    """Answer with a copy of the result. If the result cannot be pickled, lend it instead."""
    if type(result) in ATOMS and not changes:
        return seal(dumps_atoms((kind, result, changes)))
    with suppress(*PICKLING_ERRORS):
        return seal(dumps((kind, result, changes)))
    return _answer_with_loan(result, changes, loans)


def _answer_with_loan(
    result: Any, changes: list[tuple[int, Any]], loans: dict[int, Loan]
) -> Sealed:
    loan = Loan(result)
    loans[loan.number] = loan
    return seal(dumps((LOAN, (loan.number, loan.kind()), changes)))


def _run_coroutine(coroutine: Any) -> Any:
    """Run an async callback for a waiter that is blocking."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    coroutine.close()
    raise RuntimeError(
        "an async callback needs its command to be awaited, because a blocking wait stops the "
        "event loop that would run the callback"
    )


def _prompt_for_debugger(text: str) -> str:
    """Show the output of a worker's debugger, which ends with its prompt, and read a line.

    An empty string means the end of input.
    """
    output, newline, prompt = text.rpartition("\n")
    sys.stdout.write(output + newline)
    is_notebook = type(input) is not BuiltinMethodType  # A notebook replaces `input`.
    if not (is_notebook or (sys.stdin and sys.stdin.isatty())):
        return ""  # Nobody would ever answer, and time limits stand still for a debugger.
    try:
        return input(prompt) + "\n"
    except (EOFError, OSError):
        return ""
