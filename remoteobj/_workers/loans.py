"""`lend`: values that stay in the caller, and the questions that a worker asks of them.

Whoever reads a question only notes it. It is answered outside every lock, by whoever waits for its
command. If nobody does, somebody who waits behind that command must, or both would wait for ever.
"""

import asyncio
import inspect
import io
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic
from types import BuiltinMethodType, CoroutineType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from remoteobj._errors import CallCancelled, ClosedError
from remoteobj._host import borrowed
from remoteobj._host.borrowed import (
    AWAITED_VALUE,
    CONSOLE,
    ERROR,
    INTERRUPT,
    LOAN,
    VALUE,
    WatchedCall,
)
from remoteobj._host.caller import LOAN_IS_OVER
from remoteobj._host.changes import Copies
from remoteobj._host.copy_rule import cannot_change
from remoteobj._host.live import Itself
from remoteobj._host.refs import is_async
from remoteobj._host.running import running
from remoteobj._wire.exceptions import Failure
from remoteobj._wire.serialize import (
    ATOMS,
    PICKLING_ERRORS,
    Sealed,
    dumps,
    dumps_atoms,
    seal,
    serialization_error,
    unseal,
)
from remoteobj._workers.call import CANCELLED, Call, quiet

if TYPE_CHECKING:
    from remoteobj._workers.remote import RemoteConnection
    from remoteobj._workers.worker import Worker

T = TypeVar("T")

_PATIENCE_SECONDS = 1.0  # For so long, a question is left to the thread that sent its command.
_READS = getattr, iter, operator.getitem  # What these give is lent in turn, if it can change.
_new_number = itertools.count(1).__next__
_answering: ContextVar[tuple["Question", ...]] = ContextVar("answering", default=())


class _Collecting(threading.local):
    loans: dict[int, "Loan"] | None = None


_collecting = _Collecting()


def lend(value: T) -> T:
    """Mark `value`, an argument of a command, as one that stays in this process.

    The worker gets a stand-in. Until the command ends, each use of that runs here, in the thread or
    task that waits for the command.

    Examples:
        >>> from remoteobj import ChildProxy
        >>> seen = []
        >>> with ChildProxy(lambda: [3, 1]) as numbers:
        ...     numbers.live.sort(key=lend(lambda number: seen.append(number) or number))
        >>> seen
        [3, 1]
    """
    return value if type(value) is Loan else cast(T, Loan(value))


class Loan:
    living: ClassVar = borrowed.living_loans  # While it is empty, nobody need look for loans.

    def __init__(self, value: Any) -> None:
        self.value, self.number = value, (number := _new_number())
        self.living[number] = weakref.ref(self, partial(self.living.pop, number))

    def kind(self) -> str:
        if is_file(value := self.value):
            is_text = isinstance(getattr(value, "encoding", 0), str | None)
            return "text" if is_text else "binary"
        if callable(value) and _is_async(value):
            return "async"
        if type(value) in (MethodType, BuiltinMethodType):
            return "method"
        return "callable" if callable(value) else "value"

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

    # Where nothing is pickled, a loan that lies too deep to be found must do for its value.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


def _is_arriving_here() -> bool:
    """Whether a command for an object in this process is reading its arguments."""
    return _collecting.loans is None and (host := running.host) is not None and host.in_caller


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or is_async(type(function).__call__)


def is_file(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, io.IOBase) or kind.__name__ == "_TemporaryFileWrapper"


@contextmanager
def collecting_loans() -> Iterator[dict[int, Loan]]:
    """Those that are pickled meanwhile."""
    outer, loans = _collecting.loans, dict[int, Loan]()
    try:
        _collecting.loans = loans
        yield loans
    finally:
        _collecting.loans = outer


def grant(call: Call, loans: dict[int, Loan]) -> None:
    if loans:
        call.loans, call.thread = loans.copy(), threading.get_ident()


def is_in_callback(workers: "Sequence[Worker]") -> bool:
    """Whether the running code was called back by one of `workers`."""
    connections = [worker.connection for worker in workers]
    return any(each.is_running and each.connection in connections for each in _answering.get())


def check_not_in_callback(workers: "Sequence[Worker]") -> None:
    if _answering.get() and is_in_callback(workers):
        raise RuntimeError(
            "a callback cannot use the proxy, pool or batch that called it, for that is "
            "waiting for the callback. Pass it what it needs, or act after the command"
        )


class _CallersFailure(Failure):
    place = "caller"
    owns_error = False  # It may have been raised from one that the caller is still handling.


class Question:
    def __init__(
        self, connection: "RemoteConnection", number: int, sealed: Sealed, dropped: list[int]
    ) -> None:
        self.connection, self.number, self._sealed = connection, number, sealed
        self._dropped = dropped  # Loans of parts, which the worker no longer refers to.
        self.is_running = self._has_run = False
        self._asked_at = monotonic()
        self._answer: Sealed | None = None

    def call(self) -> Call | None:
        pending = self.connection.pending
        return pending[0] if pending else None

    def is_for(self, calls: Sequence[Call], is_blocking: bool) -> bool:
        """Whether it is up to this waiter."""
        if self.is_running or (call := self.call()) is None:
            return False
        if call in calls or not call.loans:
            return True
        if call.thread == threading.get_ident():
            return is_blocking or not call.wakers
        return not call.wakers and monotonic() > self._asked_at + _PATIENCE_SECONDS

    async def answer(self, worker: "Worker", calls: Sequence[Call], is_blocking: bool) -> None:
        """If that is up to this waiter. One that `is_blocking` is never suspended."""
        call, outer = None, _answering.get()
        try:
            with worker.mutex.lock:
                if self.connection.question is not self or not self.is_for(calls, is_blocking):
                    return
                call, self.is_running = self.connection.pending[0], True
            if not self._has_run:  # Or an interrupt has kept its answer from being sent.
                self._has_run = True
                _answering.set((*outer, self))
                self._answer = await self._run(call, is_blocking)
        finally:
            if call:
                self.is_running = False
                _answering.set(outer)
                if self._answer is None and not call.done:
                    error = CallCancelled(f"{call} was interrupted in the middle of a callback")
                    worker.exclusively(quiet(call).fail, error, CANCELLED)
                answer = self._answer or seal(dumps((INTERRUPT, None, [])))
                worker.exclusively(self.connection.send_answer, self, answer)

    async def _run(self, call: Call, is_blocking: bool) -> Sealed:
        loans = call.loans or {}
        for dropped in self._dropped:
            loans.pop(dropped, None)
        changes: list[tuple[int, Any]] = []
        kind = VALUE
        try:
            try:
                number, function, args, kwargs = unseal(self._sealed)
            except PICKLING_ERRORS as error:
                raise serialization_error("unpickle the arguments of a callback", error) from error
            if number != CONSOLE and number not in loans:
                raise ClosedError(LOAN_IS_OVER)
            value = _converse if number == CONSOLE else loans[number].value
            watched = function if type(function) is WatchedCall else None
            if watched:
                copies = Copies(watched.objects, watched.kinds)
                result = value(*watched.args, **watched.kwargs)
            elif function is None:
                result = value(*args, **kwargs)
            else:
                result = function(value, *args, **kwargs)
            if type(result) is CoroutineType:
                result = _run_here(result) if is_blocking else await result
                kind = AWAITED_VALUE
            if watched:
                result, changes = watched.with_placeholders((result, copies.take_changes()))
            is_part = not watched and function in _READS and not cannot_change(result)
            if result is value:
                return seal(dumps((VALUE, Itself, changes)))
            return _sealed_answer(kind, result, changes, loans, is_part)
        except Exception as error:
            return seal(dumps((ERROR, _CallersFailure(error), [])))


def _sealed_answer(
    kind: int, result: Any, changes: list[tuple[int, Any]], loans: dict[int, Loan], is_part: bool
) -> Sealed:
    """A changeable part of a lent value is lent in turn, and so is what cannot be pickled."""
    if type(result) in ATOMS and not changes:
        return seal(dumps_atoms((kind, result, changes)))
    if not is_part:
        with suppress(*PICKLING_ERRORS):
            return seal(dumps((kind, result, changes)))
    loan = Loan(result)
    loans[loan.number] = loan
    return seal(dumps((LOAN, (loan.number, loan.kind()), changes)))


def answer_blocking(worker: "Worker", calls: Sequence[Call]) -> bool:
    """Return whether the worker had a question that was up to this waiter."""
    if not ((question := worker.connection.question) and question.is_for(calls, is_blocking=True)):
        return False
    for _ in question.answer(worker, calls, is_blocking=True).__await__():
        pass
    return True


def _run_here(coroutine: Any) -> Any:
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    coroutine.close()
    raise RuntimeError("an async callback needs its command to be awaited, not waited for")


def _converse(text: str) -> str:
    """For a debugger: show what it has said, which ends with its prompt, and read a line."""
    said, newline, prompt = text.rpartition("\n")
    sys.stdout.write(said + newline)
    is_notebook = type(input) is not BuiltinMethodType  # It has put its own function there.
    if not (is_notebook or (sys.stdin and sys.stdin.isatty())):
        return ""  # Nobody would ever answer, and time limits wait for a debugger.
    try:
        return input(prompt) + "\n"
    except (EOFError, OSError):
        return ""
